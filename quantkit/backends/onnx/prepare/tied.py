"""A rule that ties a language model's output layer to its table again, where the export stored the weights twice."""

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.prepare.editor import Editor, Rule
from quantkit.backends.onnx.prepare.sizes import array, sizes
from quantkit.backends.onnx.storage import TRAINED_SCALES, is_large


def _tie_to_table(editor: Editor, node: ir.Node) -> bool:
    """The product gets a Transpose of the table, which must not be folded afterwards."""
    weights = node.inputs[1]
    if weights is None or not _is_plain_matrix(weights):
        return False
    for table in editor.model.graph.initializers.values():
        if sizes(table) != (sizes(weights) or ())[::-1] or not _is_plain_matrix(table):
            continue
        is_looked_up = any(use.node.op_type == "Gather" and use.idx == 0 for use in table.uses())
        if is_looked_up and np.array_equal(np.asarray(array(table)).T, np.asarray(array(weights))):
            return editor.set_input(node, 1, editor.add("Transpose", table, perm=[1, 0]))
    return False


def _is_plain_matrix(value: ir.Value) -> bool:
    tensor = value.const_value
    if tensor is None or TRAINED_SCALES in tensor.meta:
        return False
    return tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 2 and is_large(tensor)


RULES = (Rule({"MatMul"}, _tie_to_table),)
