"""The rule for a detector that gives each distance as the mean of a softmax over bins (Li et al., 2020).

Exporters write that as a Softmax and a convolution with one output. In integers both are slow, and round the boxes.
"""

import math

import numpy as np
import onnx_ir as ir

from quantkit.backends.constants import LEAST_VALUES
from quantkit.backends.onnx.folded import note_folded
from quantkit.backends.onnx.prepare.affine import as_layer
from quantkit.backends.onnx.prepare.editor import Editor, Rule, made_only_for

_BINS_BEFORE_ROWS = [0, 2, 1, 3]  # its own inverse


def _fuse_expectation(editor: Editor, node: ir.Node) -> bool:
    """One product gives the weighted and the plain sum of the powers, so only the means are divided."""
    softmax, layer = made_only_for(node, node.inputs[0], "Softmax"), as_layer(node)
    if softmax is None or layer is None or len(layer.shape) != 4 or layer.bias is not None:
        return False
    bins = layer.shape[1]
    keeps_cells = not any(node.attributes.get_ints("pads", ())) and max(node.attributes.get_ints("strides", [1])) == 1
    only_weighs = keeps_cells and math.prod(layer.shape) == bins
    is_over_bins = softmax.attributes.get_int("axis", -1) in (1, -3)
    if not (only_weighs and is_over_bins and 1 < bins < LEAST_VALUES / 2):  # more would be stored in 8 bits
        return False
    note_folded(editor.model, [softmax])
    logits = editor.add("Transpose", softmax.inputs[0], perm=_BINS_BEFORE_ROWS)
    shifted = editor.add("Sub", logits, editor.add("ReduceMax", logits, editor.ints([2])))
    powers = editor.add("Exp", shifted, name=softmax.name)
    factors = editor.constant(
        np.stack([np.asarray(layer.weights.const_value).ravel(), np.ones(bins)]).astype(np.float32)
    )
    sums = editor.add("MatMul", factors, powers, name=node.name)
    weighted, plain = editor.add_node("Split", [sums, editor.ints([1, 1])], {"axis": 2}, outputs=2).outputs
    means = editor.add("Div", weighted, plain)
    return editor.replace(node.outputs[0], editor.add("Transpose", means, perm=_BINS_BEFORE_ROWS))


RULE = Rule({"Conv"}, _fuse_expectation)
