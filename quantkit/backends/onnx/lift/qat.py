"""Reads the quantizers that quantization-aware training (QAT) or another tool left in a model. Their qparams stay."""

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.ops import constant
from quantkit.model.arithmetic import Array, IntType, QParams

QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear"})
INT_TYPES = {np.dtype("uint8"): IntType.U8, np.dtype("int8"): IntType.I8, np.dtype("int16"): IntType.I16}
_INTEGER_WORDS = ("Quantize", "QLinear", "Integer", "QGemm", "QAttention", "NBits")


def qparams_of(node: ir.Node | None) -> QParams | None:
    """The qparams of a quantizer with one constant scale."""
    if node is None or node.op_type not in QUANTIZERS:
        return None
    scale, zero_point = constant(node, 1), zero_point_of(node)
    if scale is None or zero_point is None or scale.size != 1 or zero_point.dtype not in INT_TYPES:
        return None
    return QParams(type=INT_TYPES[zero_point.dtype], scale=float(scale.item()), zero_point=int(zero_point.item()))


def zero_point_of(node: ir.Node) -> Array | None:
    """One that is left out is a zero of the codes' type."""
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        return constant(node, 2)
    codes = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    return np.zeros((), codes.dtype.numpy()) if codes and codes.dtype else None


def qparams_of_readers(value: ir.Value) -> QParams | None:
    """The qparams with which every reader of `value` quantizes it, if they agree."""
    distinct = {qparams_of(node) if node.op_type == "QuantizeLinear" else None for node in value.consumers()}
    return distinct.pop() if len(distinct) == 1 and not value.is_graph_output() else None


def holds_integers(model: ir.Model) -> bool:
    return any(is_integer_operator(node) or _reads_codes(node) for node in model.graph.all_nodes())


def is_integer_operator(node: ir.Node) -> bool:
    return any(word in node.op_type for word in _INTEGER_WORDS)


def is_dequantized_constant(value: ir.Value | None) -> bool:
    producer = value.producer() if value else None
    if producer is None or producer.op_type != "DequantizeLinear" or producer.inputs[0] is None:
        return False
    return producer.inputs[0].const_value is not None


def _reads_codes(node: ir.Node) -> bool:
    """Weights stored as 8-bit integers behind a Cast or a lookup."""
    table = node.inputs[0].const_value if node.op_type in ("Cast", "Gather") and node.inputs[0] else None
    return table is not None and table.dtype in (ir.DataType.INT8, ir.DataType.UINT8) and len(table.shape) > 1
