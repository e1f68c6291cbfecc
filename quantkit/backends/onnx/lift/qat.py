"""Reads the quantizers that quantization-aware training (QAT) or another tool left in a model. Their qparams stay."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.ops import SHAPE_READERS, constant, op_of
from quantkit.backends.onnx.storage import TRAINED_SCALES
from quantkit.model.arithmetic import Array, IntType, QParams
from quantkit.model.graph import Kind, Weights

QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear"})
INT_TYPES = {np.dtype("uint8"): IntType.U8, np.dtype("int8"): IntType.I8, np.dtype("int16"): IntType.I16}
_INTEGER_WORDS = ("Quantize", "QLinear", "Integer", "QGemm", "QAttention", "NBits")
_MOST_PICKS = 6  # in a row, between a tensor and its quantizer
_WHOLE = 1e-3  # of a step: what float32 loses as gains are folded in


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


def trained_qparams(value: ir.Value) -> QParams | None:
    """Those of the quantizer that `value` comes out of or goes into, also through operators that only pick values."""
    producer = value.producer()
    for _ in range(_MOST_PICKS):
        if producer is not None and _picks(producer) and producer.inputs[0]:
            producer = producer.inputs[0].producer()
    return qparams_of(producer) or _qparams_ahead(value, _MOST_PICKS)


def _qparams_ahead(value: ir.Value, most_picks: int) -> QParams | None:
    distinct = set()
    for reader in value.consumers():
        if most_picks and _picks(reader):
            distinct |= {_qparams_ahead(output, most_picks - 1) for output in reader.outputs}
        elif reader.op_type not in SHAPE_READERS:
            distinct.add(qparams_of(reader) if reader.op_type == "QuantizeLinear" else None)
    return distinct.pop() if len(distinct) == 1 and not value.is_graph_output() else None


def _picks(node: ir.Node) -> bool:
    return op_of(node).kind in (Kind.MOVE, Kind.MAX_POOL) and not op_of(node).obstacle(node)


def with_trained_scales(node: ir.Node, weights: Weights) -> Weights:
    """Weights keep their scales if each output has one, and all their codes fit 8 bits with one zero point."""
    value = node.inputs[0 if node.op_type == "Gather" else 1]
    transpose = value.producer() if value else None
    value = transpose.inputs[0] if transpose else value
    if value is None or value.const_value is None or TRAINED_SCALES not in value.const_value.meta:
        return weights
    scales = np.abs(value.const_value.meta[TRAINED_SCALES].numpy())
    groups, out, _ = weights.shape
    for axis in range(scales.ndim):
        along = scales.max(tuple(other for other in range(scales.ndim) if other != axis))
        if along.size != groups * out or not along.any():
            continue
        scale = np.where(along > 0, along, along.max()).reshape(groups, out, 1)  # a gain of zero leaves no scale
        zero_point = _zero_point(weights.read() / scale)
        if zero_point is not None:
            return replace(weights, qat_scale=scale, qat_zero_point=zero_point)
    return weights


def _zero_point(steps: Array) -> int | None:
    """The zero point that makes int8 codes of these, if they are whole numbers."""
    whole = np.rint(steps)
    if not np.abs(steps - whole).max() < _WHOLE:
        return None
    low, high = int(whole.min(initial=0)), int(whole.max(initial=0))
    if low >= IntType.I8.low and high <= -IntType.I8.low:  # a negative gain turns -128 into 128, which loses one step
        return 0
    return IntType.I8.low - low if high - low <= IntType.U8.high else None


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
