"""Rules that turn softmax(Q K' * scale + mask) V into the Attention operator, which keeps each head in the cache."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.prepare.editor import Editor, Rule, both_orders, made_by, made_only_for
from quantkit.backends.onnx.prepare.layout import RESHAPES, permutation
from quantkit.backends.onnx.prepare.opset import reach_fused_opset
from quantkit.backends.onnx.prepare.shape_arithmetic import operand
from quantkit.backends.onnx.prepare.sizes import Size, Symbolic, array, product, rank, scalar, sizes

_MOST_MASKS = 3
_HEADS_FIRST = [0, 2, 1, 3]
_SWALLOWS_SCORES = -1e9  # adding a score to a number this low leaves it as it is
# The kernel gives zeros for a row that is all at the lowest float, where a Softmax gives equal weights. This factor
# lifts that one number by a step, and leaves 0 and -inf alone.
_OFF_THE_FLOOR = np.nextafter(np.float32(1), np.float32(0))


class _Mask(NamedTuple):
    """A term that is added to the scores: `tensor` itself, or one of `choices` by whether `tensor` holds."""

    tensor: ir.Value
    choices: tuple[float, float] | None = None


def _fuse_attention(editor: Editor, node: ir.Node) -> bool:
    softmax = _softmax_before(node)
    found = _scores(softmax, softmax.inputs[0], _MOST_MASKS) if softmax else None
    if found is None or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    scores, scale, masks = found
    operands = [*scores.inputs, node.inputs[1]]
    queries, keys, values = (sizes(value) or () for value in operands)
    if len(queries) not in (3, 4) or not queries[:-2] == keys[:-2] == values[:-2]:
        return False
    if any(value is None or value.const_value is not None for value in operands):  # that is a layer with weights
        return False
    if not all(_fits(sizes(mask.tensor), (*queries[:-1], keys[-1])) for mask in masks):
        return False
    (query, query_order, query_scale), (key, key_order, key_scale) = map(_unwrap, scores.inputs)
    scale *= query_scale * key_scale
    if not 0 < scale < 1e9 or not reach_fused_opset(editor.model):
        return False
    query = editor.add("Transpose", query, perm=query_order)
    key = editor.add("Transpose", key, perm=[*key_order[:-2], key_order[-1], key_order[-2]])
    inputs, mask = [query, key, node.inputs[1]], _build_mask(editor, masks, query, key)
    if len(queries) == 3:  # the heads are part of the batch
        inputs = [editor.add("Unsqueeze", value, editor.ints([0])) for value in inputs]
    result = editor.add("Attention", *inputs, *([mask] if mask else []), name=node.name, scale=scale)
    return editor.replace(
        node.outputs[0], editor.add("Squeeze", result, editor.ints([0])) if len(queries) == 3 else result
    )


def _softmax_before(node: ir.Node) -> ir.Node | None:
    """Looks past PyTorch's guard, which zeroes the rows that are masked with -inf throughout. So does the kernel."""
    softmax = made_only_for(node, node.inputs[0], "Softmax")
    guard = made_only_for(node, node.inputs[0], "Where")
    if guard and (test := made_only_for(guard, guard.inputs[0], "IsNaN")) and scalar(guard.inputs[1]) == 0:
        weights = guard.inputs[2]
        guarded = weights and weights is test.inputs[0] and len(weights.uses()) == 2 and not weights.is_graph_output()
        softmax = made_by(weights, "Softmax") if guarded else None
    last_axes = (-1, (rank(node.inputs[0]) or 0) - 1)
    return softmax if softmax and softmax.attributes.get_int("axis", -1) in last_axes else None


def _scores(reader: ir.Node, value: ir.Value | None, most_masks: int) -> tuple[ir.Node, float, list[_Mask]] | None:
    """The product of queries and keys behind `value`, its scale, and the masks in between."""
    node = made_only_for(reader, value, "MatMul", "Mul", "Div", "Add", "Where")
    if node is None or node.op_type == "MatMul":
        return (node, 1.0, []) if node else None
    if scaled := _scaling(node):
        matmul = made_only_for(node, scaled[0], "MatMul")
        return (matmul, scaled[1], []) if matmul else None
    options: list[tuple[ir.Value | None, _Mask]] = []
    if node.op_type == "Add":
        options = [(scores, _Mask(term)) for scores, term in both_orders(node)]
    elif node.op_type == "Where" and (condition := node.inputs[0]):
        for side in (1, 2):
            fill = scalar(node.inputs[3 - side])
            if fill is not None and fill <= _SWALLOWS_SCORES:
                options.append((node.inputs[side], _Mask(condition, (0.0, fill) if side == 1 else (fill, 0.0))))
    for scores, mask in options if most_masks else ():
        if found := _scores(node, scores, most_masks - 1):
            return found[0], found[1], [*found[2], mask]
    return None


def _scaling(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    if node is None or node.op_type not in ("Mul", "Div"):
        return None
    for source, other in both_orders(node)[: 1 + (node.op_type == "Mul")]:
        if (number := scalar(other)) and rank(source) == rank(node.outputs[0]):
            return source, number if node.op_type == "Mul" else 1 / number
    return None


def _unwrap(value: ir.Value | None) -> tuple[ir.Value | None, list[int], float]:
    """The tensor of which `value` is a permutation times a number."""
    order, scale = list(range(rank(value) or 0)), 1.0
    while node := made_by(value, "Transpose", "Mul", "Div"):
        if scaled := _scaling(node):
            value, scale = scaled[0], scale * scaled[1]
        elif node.op_type == "Transpose" and (earlier := permutation(node)):
            value, order = node.inputs[0], [earlier[axis] for axis in order]
        else:
            break
    return value, order, scale


def _fits(mask: tuple[Size, ...] | None, scores: tuple[Size, ...]) -> bool:
    """Whether the mask is spread over the scores, and not the other way round."""
    if mask is None or len(mask) > len(scores):
        return False
    pairs = zip(reversed(mask), reversed(scores), strict=False)
    return all(own in (1, full) or (isinstance(own, Symbolic) and full != 1) for own, full in pairs)


def _build_mask(editor: Editor, masks: list[_Mask], query: ir.Value, key: ir.Value) -> ir.Value | None:
    """The kernel spreads a mask over batch and heads, but wants its rows and columns in full. Layers share it."""
    masks = [_Mask(_unexpanded(mask.tensor), mask.choices) for mask in masks]
    masks = [mask for mask in masks if (mask.choices or _uniform(mask.tensor) != 0)]
    if not masks:
        return None
    plane = ((sizes(query) or ())[-2], (sizes(key) or ())[-2])
    built: dict[object, ir.Value] = masks[0].tensor.meta.setdefault("attention_masks", {})
    shared = built.get((*masks, plane))
    if shared is not None and shared.graph is query.graph:
        return shared
    total = None
    for tensor, choices in masks:
        if choices:
            tensor = editor.add("Where", tensor, *(editor.constant(np.array(x, np.float32)) for x in choices))
        total = tensor if total is None else editor.add("Add", total, tensor)
    mask = editor.add("Mul", total, editor.constant(np.array(_OFF_THE_FLOOR)))
    if (sizes(mask) or ())[-2:] != plane:
        lengths = [_length(editor, query), _length(editor, key)]
        mask = editor.add("Expand", mask, editor.add("Concat", *lengths, axis=0))
    built[(*masks, plane)] = mask
    return mask


def _length(editor: Editor, value: ir.Value) -> ir.Value:
    """The number of tokens, read from a tensor that stays when the transposes and repeats go."""
    source, order, _ = _unwrap(value)
    if order == sorted(order):
        source = _unrepeated(source) or source
    return editor.add("Shape", source, start=order[-2], end=order[-2] + 1)


def _unexpanded(value: ir.Value) -> ir.Value:
    while (expand := made_by(value, "Expand")) and expand.inputs[0]:
        value = expand.inputs[0]
    return value


def _uniform(value: ir.Value | None, depth: int = 8) -> float | None:
    """The one number that fills `value`, if there is one. Exporters build a mask even where nothing is masked."""
    if (values := array(value)) is not None:
        return float(values.flat[0]) if values.size and values.min() == values.max() else None
    node = made_by(value, "Expand", "Where", "ConstantOfShape", *RESHAPES) if depth else None
    if node is None:
        return None
    if node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return 0.0 if fill is None else float(fill.numpy().item())
    first = _uniform(node.inputs[0], depth - 1)
    return first if node.op_type != "Where" or first is None else _uniform(node.inputs[1 if first else 2], depth - 1)


def _is_plain(attention: ir.Node) -> bool:
    """One with heads as an axis, and without a cache of its own."""
    return rank(attention.inputs[0]) == 4 and len(attention.outputs) == 1 and not any(attention.inputs[4:])


def _share_heads(editor: Editor, node: ir.Node) -> bool:
    """Keys and values that are repeated for each group of query heads need not be."""
    originals = [_unrepeated(value) for value in node.inputs[1:3]]
    if not _is_plain(node) or not all(originals) or len({(sizes(value) or ())[1] for value in originals}) > 1:
        return False
    return editor.set_input(node, 1, originals[0]) and editor.set_input(node, 2, originals[1])


def _unrepeated(value: ir.Value | None) -> ir.Value | None:
    merge = made_by(value, "Reshape")
    repeat = made_by(merge.inputs[0], "Expand") if merge else None
    split = made_by(repeat.inputs[0], *RESHAPES) if repeat else None
    if repeat is None or split is None:
        return None
    before, wide, after = (sizes(v) or () for v in (split.inputs[0], repeat.outputs[0], value))
    if len(before) != 4 or len(wide) != 5 or sizes(split.outputs[0]) != (*before[:2], 1, *before[2:]):
        return None
    # The lengths of the caches of two layers cannot be proved equal, and only a length of 1 could be expanded.
    repeats_heads = (wide[:2], wide[4]) == (before[:2], before[3]) and (wide[3] == before[2] or before[2] != 1)
    merges_them = after[:2] + after[3:] == (before[0], product(wide[1:3]), before[3])
    return split.inputs[0] if repeats_heads and merges_them else None


def _skip_head_transposes(editor: Editor, node: ir.Node) -> bool:
    """The kernel can read heads that lie side by side, as the projections write them, and write them so."""
    transposes = [made_by(value, "Transpose") for value in node.inputs[:3]]
    sources = [t.inputs[0] for t in transposes if t and permutation(t) == _HEADS_FIRST]
    heads = [shape[2:] for source in sources if (shape := sizes(source))]
    numbers = [(count, width) for count, width in heads if isinstance(count, int) and isinstance(width, int)]
    if not _is_plain(node) or len(numbers) < 3:
        return False
    flat = [
        editor.add("Reshape", source, editor.ints([0, 0, count * width]))
        for source, (count, width) in zip(sources, numbers, strict=True)
    ]
    result = editor.copy(node, *flat, operand(node, 3), q_num_heads=numbers[0][0], kv_num_heads=numbers[1][0])
    split = editor.add("Reshape", result, editor.ints([0, 0, numbers[0][0], numbers[2][1]]))
    return editor.replace(node.outputs[0], editor.add("Transpose", split, perm=_HEADS_FIRST))


def _shape_of_operands(editor: Editor, node: ir.Node) -> bool:
    """A mask that is expanded to the shape of the scores would keep them alive."""
    source = node.inputs[0]
    while scaled := _scaling(made_by(source, "Mul", "Div")):
        source = scaled[0]
    matmul = made_by(source, "MatMul")
    if matmul is None or node.attributes.get_int("start") or "end" in node.attributes:
        return False
    left, right = (sizes(value) or () for value in matmul.inputs)
    if len(left) < 3 or left[:-2] != right[:-2]:
        return False
    rows, columns = editor.add("Shape", matmul.inputs[0], end=-1), editor.add("Shape", matmul.inputs[1], start=-1)
    return editor.replace(node.outputs[0], editor.add("Concat", rows, columns, axis=0))


RULES = (
    Rule({"Shape"}, _shape_of_operands),
    Rule({"MatMul"}, _fuse_attention),
    Rule({"Attention"}, _share_heads),
    Rule({"Attention"}, _skip_head_transposes),
)
