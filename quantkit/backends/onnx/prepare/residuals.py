"""Rules that keep ONNX Runtime's SkipLayerNormalization out: on x86 it takes six times as long as its two parts."""

import onnx_ir as ir

from quantkit.backends.onnx.prepare.editor import Editor, Rule, is_read, made_by
from quantkit.backends.onnx.prepare.inference import CONTRIB
from quantkit.backends.onnx.prepare.shape_arithmetic import operand
from quantkit.backends.onnx.prepare.sizes import rank

_DEFAULT_EPSILON = 1e-12


def _hide_residual(editor: Editor, node: ir.Node) -> bool:
    """The runtime fuses an Add into the LayerNormalization after it, but not a Sum, which is as fast."""
    add = made_by(node.inputs[0], "Add")
    if add is None or any(rank(value) in (0, 1) for value in add.inputs) or rank(node.inputs[0]) not in (3, None):
        return False
    add.op_type = "Sum"
    return True


def _split_skip_norm(editor: Editor, node: ir.Node) -> bool:
    if any(map(is_read, node.outputs[1:3])) or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    source, skip, gain = node.inputs[:3]
    if operand(node, 4):
        source = editor.add("Add", source, node.inputs[4])
    total = editor.add("Add", source, skip)
    epsilon = node.attributes.get_float("epsilon", _DEFAULT_EPSILON)
    result = editor.add("LayerNormalization", total, gain, operand(node, 3), name=node.name, epsilon=epsilon)
    for old, new in zip(node.outputs[::3], (result, total), strict=False):
        if is_read(old):
            editor.replace(old, new)
    return True


SPLIT_RULES = (Rule({f"{CONTRIB}.SkipLayerNormalization"}, _split_skip_norm),)
HIDE_RULES = (Rule({"LayerNormalization"}, _hide_residual),)
