"""Folds the Add that centres a layer's input into the norm before it, which saves a pass over the tensor."""

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.ops import SHAPE_READERS, constant
from quantkit.backends.onnx.prepare.editor import Editor, made_by, remove_dead_code
from quantkit.model.arithmetic import Array

CENTRES = "quantkit.centres"  # in the meta of such an Add


def with_folded_centres(model: ir.Model) -> ir.Model:
    """A copy, or the model itself if none folds. A tensor that then holds other values gets another name."""
    if not any(CENTRES in node.meta for node in model.graph):
        return model
    folded = model.clone()
    editor = Editor(folded)
    if not [node for node in list(folded.graph) if CENTRES in node.meta and _fold(editor, node)]:
        return model
    remove_dead_code(folded)
    return folded


def _fold(editor: Editor, add: ir.Node) -> bool:
    """Behind the norm may lie a Mul by channel scales. A residual sum that also reads it takes the shift back."""
    source, shift = add.inputs[0], constant(add, 1)
    assert source and shift is not None
    first, scaling = add, made_by(source, "Mul")
    scales = constant(scaling, 1) if scaling else None
    if scaling and scales is not None and scales.shape == shift.shape and _readers(source) == [add]:
        first, shift = scaling, shift / scales
    norm = made_by(first.inputs[0], "LayerNormalization")
    if norm is None or norm.attributes.get_int("axis", -1) != -1 or norm.outputs[0].is_graph_output():
        return False
    bias = constant(norm, 2) if len(norm.inputs) > 2 and norm.inputs[2] else np.zeros_like(shift)
    others = [_bias_beside(reader, norm.outputs[0]) for reader in _readers(norm.outputs[0]) if reader is not first]
    if bias is None or not all(others):
        return False
    _shifted(editor, norm, 2, bias + shift)
    for other, own in filter(None, others):
        _shifted(editor, other, 1, own - shift)
    add.outputs[0].replace_all_uses_with(source)
    Editor.prune(add)
    return True


def _readers(value: ir.Value) -> list[ir.Node]:
    return [use.node for use in value.uses() if use.node.op_type not in SHAPE_READERS]


def _bias_beside(reader: ir.Node, summand: ir.Value) -> tuple[ir.Node, Array] | None:
    """The Add that ends the other summand, with its bias, if `reader` is a sum and all that reads that one."""
    others = [value for value in reader.inputs if value is not summand]
    if reader.op_type not in ("Add", "Sum") or len(reader.inputs) != 2 or len(others) != 1:
        return None
    add = made_by(others[0], "Add")
    if add is None or add.outputs[0].is_graph_output() or _readers(add.outputs[0]) != [reader]:
        return None
    bias = constant(add, 1)
    return (add, bias) if bias is not None and bias.ndim == 1 and CENTRES not in add.meta else None


def _shifted(editor: Editor, node: ir.Node, position: int, bias: Array) -> None:
    editor.visit(node)
    editor.set_input(node, position, editor.constant(bias.astype(np.float32)))
    node.outputs[0].name = editor.names.for_value(f"{node.outputs[0].name}/shifted")
