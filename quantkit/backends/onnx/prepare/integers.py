"""Rules that respell arithmetic for which the target has no integer kernel, or a poor one."""

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.ops import constant
from quantkit.backends.onnx.prepare import between_layers, expectations
from quantkit.backends.onnx.prepare.constants import FOLD_GROWING_FLOATS
from quantkit.backends.onnx.prepare.editor import Editor, Rule
from quantkit.model.graph import Kind
from quantkit.model.target import Target


def _divide_as_product(editor: Editor, node: ir.Node) -> bool:
    divisor = constant(node, 1)
    if divisor is None or divisor.dtype != np.float32 or not (np.abs(divisor) > np.finfo(np.float32).tiny).all():
        return False
    return editor.replace(node.outputs[0], editor.add("Mul", node.inputs[0], editor.constant(np.asarray(1 / divisor))))


def _subtract_as_sum(editor: Editor, node: ir.Node) -> bool:
    """The negation loses next to nothing, since its range is the mirror image of its input's."""
    if node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    known = constant(node, 1)
    if known is None:
        negated = editor.add("Mul", node.inputs[1], editor.constant(np.array(-1, np.float32)))
    else:
        negated = editor.constant(np.asarray(-known))
    return editor.replace(node.outputs[0], editor.add("Add", node.inputs[0], negated))


def integer_rules(target: Target) -> list[Rule]:
    rules = [between_layers.INTO_NEXT_LAYER]
    if target.scales_by_depthwise:
        rules.append(between_layers.AS_KERNEL)
    if not target.integer_only:
        return [*rules, expectations.RULE]
    rules.append(FOLD_GROWING_FLOATS)
    if Kind.MUL in target.kernels:
        rules.append(Rule({"Div"}, _divide_as_product))
        if Kind.SUB not in target.kernels:
            rules.append(Rule({"Sub"}, _subtract_as_sum))
    return rules
