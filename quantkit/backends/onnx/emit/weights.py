"""Stores integer weights and biases, and the nodes that turn them back into float."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.emit.builder import Builder, Operand
from quantkit.model.arithmetic import Array, IntType, QuantizedWeights, half_precision_unit
from quantkit.model.plan import UnitPlan

_LEAST_DERIVED = 32  # channels; fewer take less room than the nodes that would work them out
_LEAST_HALVED = 64  # scales; fewer save less than the nodes that widen them take
_THIN = 4  # weights for each channel, which take no more bytes than one scale


def stored_codes(builder: Builder, weights: QuantizedWeights, laid_out: Array, layout: str) -> ir.Value:
    """Units that share `weights` and a layout share the initializer."""
    values = laid_out.astype(ml_dtypes.int4) if weights.type is IntType.I4 else laid_out
    return builder.constant(values, key=(weights, layout))


def channel_qparams(weights: QuantizedWeights) -> tuple[Array, Array]:
    """The scales and zero points as vectors over the outputs, or as scalars."""
    scale, zero_point = weights.scale.ravel(), weights.zero_point.ravel().astype(weights.type.dtype)
    return (scale, zero_point) if weights.per_channel and scale.size > 1 else (scale[0], zero_point[0])


def block_scales(builder: Builder, weights: QuantizedWeights, *, by_rows: bool) -> ir.Value:
    """Stored as float16 where that loses nothing. The runtime widens them once, as it loads."""
    scale, key = weights.scale[0] if by_rows else weights.scale[0].T, (weights, "block scales", by_rows)
    for unit in (np.float32(1), half_precision_unit(scale)) if scale.size >= _LEAST_HALVED else ():
        with np.errstate(over="ignore"):
            halves = (scale / unit).astype(np.float16)
        if np.array_equal(halves.astype(np.float32) * unit, scale):
            (widened,) = builder.shared_op("Cast", builder.constant(halves, key), to=ir.DataType.FLOAT)
            return widened if unit == 1 else builder.shared_op("Mul", widened, unit)[0]
    return builder.constant(scale, key)


def block_qparams(builder: Builder, weights: QuantizedWeights, *, by_rows: bool) -> tuple[ir.Value, ir.Value | None]:
    scales = block_scales(builder, weights, by_rows=by_rows)
    zero_point = weights.zero_point[0] if by_rows else weights.zero_point[0].T
    if not zero_point.any():
        return scales, None
    return scales, builder.constant(zero_point.astype(ml_dtypes.int4), key=(weights, "block zero points", by_rows))


def dequantized_rows(builder: Builder, weights: QuantizedWeights, codes: ir.Value, axis: int) -> ir.Value:
    scale, zero_point = channel_qparams(weights)
    scales = builder.constant(scale, key=(weights, "scales"))
    return builder.op("DequantizeLinear", codes, scales, zero_point, axis=axis if scale.ndim else None)


def folded_at_load(
    builder: Builder, codes: ir.Value, scale: Array | ir.Value, zero_point: Array | ir.Value | None
) -> ir.Value:
    """Plain arithmetic, which the runtime folds into float weights once. A DequantizeLinear would run on each call."""
    values = builder.op("Cast", codes, to=ir.DataType.FLOAT)
    return builder.op("Mul", values if zero_point is None else builder.op("Sub", values, zero_point), scale)


def offsets(zero_point: Array) -> Array | None:
    return zero_point.astype(np.float32) if zero_point.any() else None


def static_bias(builder: Builder, plan: UnitPlan) -> ir.Value | None:
    """int32 behind a DequantizeLinear for ONNX Runtime. Other runtimes want it in float."""
    if plan.bias_codes is None or not builder.for_onnxruntime:
        return None if plan.bias is None else builder.constant(plan.bias)
    assert plan.weights
    codes, scale = bias_operands(builder, plan)
    return builder.op("DequantizeLinear", codes, scale, axis=0 if channel_qparams(plan.weights)[0].ndim else None)


def bias_operands(builder: Builder, plan: UnitPlan) -> tuple[Operand, Operand]:
    """The codes and their scale. Both follow the input's scale, so each step of an unrolled layer has its own.

    After the first step, they are worked out from the one float bias as the model loads. So is a thin layer's scale.
    """
    assert plan.weights
    input_scale, weight_scale = np.float32(plan.inputs[0].scale), channel_qparams(plan.weights)[0]
    bias = plan.bias
    if bias is None or bias.size < _LEAST_DERIVED:
        return plan.bias_codes, input_scale * weight_scale
    is_repeat = builder.is_repeat((plan.weights, bias.tobytes()))
    if not is_repeat and plan.weights.codes.shape[2] > _THIN:
        return plan.bias_codes, input_scale * weight_scale
    scale = builder.op("Mul", input_scale, builder.constant(weight_scale, key=(plan.weights, "scales")))
    if not is_repeat:
        return plan.bias_codes, scale
    steps = builder.op("Round", builder.op("Div", bias.astype(np.float32), scale))
    return builder.op("Cast", steps, to=ir.DataType.INT32), scale
