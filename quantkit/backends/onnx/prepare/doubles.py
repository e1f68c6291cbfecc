"""Rules that make the layers of a float64 model compute in float32, which the integer kernels read and write.

Once a layer has rounded to 8 bits, the other digits mean nothing. What comes before the first layer keeps them, and so
does any function that could overflow or underflow, since a model may be float64 for just that.
"""

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.prepare.editor import Editor, Rule, made_by

_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
_WEIGHTS_AT = {"MatMul": 1, "Gemm": 1, "Gather": 0}
_LEAST_WEIGHTS = 64  # fewer are a transform of coordinates, and no layer
_LEAST_COLUMNS = 8  # of an embedding table
_LARGEST_OPERAND = 1e3  # a larger offset would swallow the digits of a float32 sum
_BETWEEN_LAYERS = frozenset(
    {"Add", "Sub", "Mul", "Sum", "Relu", "LeakyRelu", "PRelu", "Clip", "Tanh", "Gelu", "Concat"}
    | {"BatchNormalization", "LayerNormalization", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
)


def _narrow_layer(editor: Editor, node: ir.Node) -> bool:
    weights = node.inputs[_WEIGHTS_AT[node.op_type]]
    tensor = weights.const_value if weights else None
    if tensor is None or tensor.dtype != _DOUBLE or len(tensor.shape) != 2:
        return False
    if node.op_type == "Gather" and tensor.shape.numpy()[1] < _LEAST_COLUMNS:
        return False
    if tensor.size < _LEAST_WEIGHTS and _narrow_form(node.inputs[0]) is None:
        return False
    return _peak(tensor) <= float(np.finfo(np.float32).max) and _narrow(editor, node)


def _narrow_after_layer(editor: Editor, node: ir.Node) -> bool:
    doubles = [value for value in node.inputs if value and value.dtype == _DOUBLE]
    computed = [value for value in doubles if value.const_value is None]
    if len(node.outputs) > 1 or not computed or not all(map(_narrow_form, computed)):
        return False
    peaks = [_peak(value.const_value) for value in doubles if value.const_value is not None]
    return max(peaks, default=0) <= _LARGEST_OPERAND and _narrow(editor, node)


def _peak(tensor: ir.TensorProtocol) -> float:
    return float(np.abs(tensor.numpy()).max(initial=0))


def _narrow_form(value: ir.Value | None) -> ir.Value | None:
    """The float32 tensor that these rules widened into `value`."""
    cast = made_by(value, "Cast")
    return cast.inputs[0] if cast and cast.meta.get("follows_layer") else None


def _narrow(editor: Editor, node: ir.Node) -> bool:
    operands = []
    for value in node.inputs:
        # Where inference knows no type, a product's operand has that of its weights.
        is_double = value and (value.dtype == _DOUBLE or (value.dtype is None and node.op_type in ("MatMul", "Gemm")))
        operands.append(_narrow_form(value) or editor.add("Cast", value, to=_FLOAT) if is_double else value)
    cast = editor.add_node("Cast", [editor.copy(node, *operands)], {"to": _DOUBLE})
    cast.meta["follows_layer"] = True
    return editor.replace(node.outputs[0], cast.outputs[0])


RULES = (Rule(_WEIGHTS_AT.keys(), _narrow_layer), Rule(_BETWEEN_LAYERS, _narrow_after_layer))
