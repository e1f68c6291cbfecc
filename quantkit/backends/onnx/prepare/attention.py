"""Rules that turn softmax(Q K' * scale + mask) V into the Attention operator, which keeps each head in the cache."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.prepare.editor import Editor, Rule, both_orders, made_by, made_only_for, scaling_orders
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
    query, query_order, query_scale = _unwrap(scores.inputs[0])
    key, key_order, key_scale = _unwrap(scores.inputs[1])
    scale *= query_scale * key_scale
    if not 0 < scale < 1e9 or not reach_fused_opset(editor.model):
        return False
    query = editor.add("Transpose", query, perm=query_order)
    key = editor.add("Transpose", key, perm=[*key_order[:-2], key_order[-1], key_order[-2]])
    mask = _build_mask(editor, masks, query, key)
    inputs = [query, key, node.inputs[1]]
    heads_are_in_batch = len(queries) == 3
    if heads_are_in_batch:
        inputs = [editor.add("Unsqueeze", value, editor.ints([0])) for value in inputs]
    if mask is not None:
        inputs.append(mask)
    result = editor.add("Attention", *inputs, name=node.name, scale=scale)
    if heads_are_in_batch:
        result = editor.add("Squeeze", result, editor.ints([0]))
    return editor.replace(node.outputs[0], result)


def _softmax_before(node: ir.Node) -> ir.Node | None:
    """Looks past PyTorch's guard, which zeroes the rows that are masked with -inf throughout. So does the kernel."""
    softmax = made_only_for(node, node.inputs[0], "Softmax")
    guard = made_only_for(node, node.inputs[0], "Where")
    test = made_only_for(guard, guard.inputs[0], "IsNaN") if guard else None
    if guard and test and scalar(guard.inputs[1]) == 0:
        weights = guard.inputs[2]
        if weights is None or weights is not test.inputs[0] or len(weights.uses()) != 2 or weights.is_graph_output():
            return None
        softmax = made_by(weights, "Softmax")
    last_axes = (-1, (rank(node.inputs[0]) or 0) - 1)
    return softmax if softmax and softmax.attributes.get_int("axis", -1) in last_axes else None


def _scores(reader: ir.Node, value: ir.Value | None, most_masks: int) -> tuple[ir.Node, float, list[_Mask]] | None:
    """The product of queries and keys behind `value`, its scale, and the masks in between."""
    node = made_only_for(reader, value, "MatMul", "Mul", "Div", "Add", "Where")
    if node is None:
        return None
    if node.op_type == "MatMul":
        return node, 1.0, []
    scaled = _scaling(node)
    if scaled is not None:
        source, scale = scaled
        matmul = made_only_for(node, source, "MatMul")
        return (matmul, scale, []) if matmul else None
    if most_masks == 0:
        return None
    for scores, mask in _maskings(node):
        found = _scores(node, scores, most_masks - 1)
        if found is not None:
            matmul, scale, masks = found
            return matmul, scale, [*masks, mask]
    return None


def _maskings(node: ir.Node) -> list[tuple[ir.Value | None, _Mask]]:
    """Each way to read `node` as scores with a mask on them."""
    if node.op_type == "Add":
        return [(scores, _Mask(term)) for scores, term in both_orders(node)]
    condition = node.inputs[0]
    if node.op_type != "Where" or condition is None:
        return []
    _, if_true, if_false = node.inputs
    options: list[tuple[ir.Value | None, _Mask]] = []
    fill = scalar(if_false)
    if fill is not None and fill <= _SWALLOWS_SCORES:
        options.append((if_true, _Mask(condition, (0.0, fill))))
    fill = scalar(if_true)
    if fill is not None and fill <= _SWALLOWS_SCORES:
        options.append((if_false, _Mask(condition, (fill, 0.0))))
    return options


def _scaling(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    if node is None or node.op_type not in ("Mul", "Div"):
        return None
    for source, other in scaling_orders(node):
        number = scalar(other)
        if number and rank(source) == rank(node.outputs[0]):
            return source, number if node.op_type == "Mul" else 1 / number
    return None


def _unwrap(value: ir.Value | None) -> tuple[ir.Value | None, list[int], float]:
    """The tensor of which `value` is a permutation times a number."""
    order = list(range(rank(value) or 0))
    scale = 1.0
    while True:
        scaled = _scaling(made_by(value, "Mul", "Div"))
        transpose = made_by(value, "Transpose")
        earlier = permutation(transpose) if transpose else None
        if scaled:
            value, number = scaled
            scale *= number
        elif transpose and earlier:
            value = transpose.inputs[0]
            order = [earlier[axis] for axis in order]
        else:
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
            if_true = editor.constant(np.array(choices[0], np.float32))
            if_false = editor.constant(np.array(choices[1], np.float32))
            tensor = editor.add("Where", tensor, if_true, if_false)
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
    while True:
        expand = made_by(value, "Expand")
        if expand is None or expand.inputs[0] is None:
            return value
        value = expand.inputs[0]


def _uniform(value: ir.Value | None, depth: int = 8) -> float | None:
    """The one number that fills `value`, if there is one. Exporters build a mask even where nothing is masked."""
    values = array(value)
    if values is not None:
        return float(values.flat[0]) if values.size and values.min() == values.max() else None
    node = made_by(value, "Expand", "Where", "ConstantOfShape", *RESHAPES) if depth else None
    if node is None:
        return None
    if node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return 0.0 if fill is None else float(fill.numpy().item())
    first = _uniform(node.inputs[0], depth - 1)
    if node.op_type != "Where" or first is None:
        return first
    return _uniform(node.inputs[1 if first else 2], depth - 1)


def _is_plain(attention: ir.Node) -> bool:
    """One with heads as an axis, and without a cache of its own."""
    return rank(attention.inputs[0]) == 4 and len(attention.outputs) == 1 and not any(attention.inputs[4:])


def _share_heads(editor: Editor, node: ir.Node) -> bool:
    """Keys and values that are repeated for each group of query heads need not be."""
    originals = [_unrepeated(value) for value in node.inputs[1:3]]
    if not _is_plain(node) or not all(originals) or len({(sizes(value) or ())[1] for value in originals}) > 1:
        return False
    editor.set_input(node, 1, originals[0])
    return editor.set_input(node, 2, originals[1])


def _unrepeated(value: ir.Value | None) -> ir.Value | None:
    merge = made_by(value, "Reshape")
    repeat = made_by(merge.inputs[0], "Expand") if merge else None
    split = made_by(repeat.inputs[0], *RESHAPES) if repeat else None
    if repeat is None or split is None:
        return None
    before = sizes(split.inputs[0]) or ()
    wide = sizes(repeat.outputs[0]) or ()
    after = sizes(value) or ()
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
    heads = [shape[2:] for shape in map(sizes, sources) if shape]
    numbers = [(count, width) for count, width in heads if isinstance(count, int) and isinstance(width, int)]
    if not _is_plain(node) or len(numbers) < 3:
        return False
    flat = [
        editor.add("Reshape", source, editor.ints([0, 0, count * width]))
        for source, (count, width) in zip(sources, numbers, strict=True)
    ]
    (query_heads, _), (key_heads, _), (_, value_width) = numbers
    result = editor.copy(node, *flat, operand(node, 3), q_num_heads=query_heads, kv_num_heads=key_heads)
    split = editor.add("Reshape", result, editor.ints([0, 0, query_heads, value_width]))
    return editor.replace(node.outputs[0], editor.add("Transpose", split, perm=_HEADS_FIRST))


def _shape_of_operands(editor: Editor, node: ir.Node) -> bool:
    """A mask that is expanded to the shape of the scores would keep them alive."""
    source = node.inputs[0]
    scaled = _scaling(made_by(source, "Mul", "Div"))
    while scaled is not None:
        source = scaled[0]
        scaled = _scaling(made_by(source, "Mul", "Div"))
    matmul = made_by(source, "MatMul")
    if matmul is None or node.attributes.get_int("start") or "end" in node.attributes:
        return False
    left, right = (sizes(value) or () for value in matmul.inputs)
    if len(left) < 3 or left[:-2] != right[:-2]:
        return False
    rows = editor.add("Shape", matmul.inputs[0], end=-1)
    columns = editor.add("Shape", matmul.inputs[1], start=-1)
    return editor.replace(node.outputs[0], editor.add("Concat", rows, columns, axis=0))


RULES = (
    Rule({"Shape"}, _shape_of_operands),
    Rule({"MatMul"}, _fuse_attention),
    Rule({"Attention"}, _share_heads),
    Rule({"Attention"}, _skip_head_transposes),
)
