"""Writes HardSigmoid and HardSwish, which have no integer kernels, from operators that do."""

import dataclasses

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.emit.builder import Builder
from quantkit.model.arithmetic import Array, QParams
from quantkit.model.graph import Unit
from quantkit.model.plan import UnitPlan

_SWISH_SLOPE, _SWISH_SHIFT = 1 / 6, 0.5
_WEIGHT_CODE = 64  # any would do; a large one makes the bias's step fine


def write_hard_function(builder: Builder, unit: Unit, plan: UnitPlan, spatial_axes: int) -> None:
    """The gate is an affine function that its grid cuts off at 0 and 1. HardSwish is its product with the input."""
    source = builder.values[unit.inputs[0]]
    if not plan.inputs:
        assert plan.gate_channel_scales is not None
        undivided = builder.scaled(source, plan.gate_channel_scales.astype(np.float32), spatial_axes)
        gate = builder.op("HardSigmoid", undivided, alpha=_SWISH_SLOPE, beta=_SWISH_SHIFT)
        builder.define(unit.outputs[0], builder.op("Mul", source, gate, name=unit.name))
        return
    (reads,), (writes,), attributes = plan.inputs, plan.outputs, builder.node.attributes
    codes = builder.codes(source, reads)
    if unit.op == "HardSigmoid":
        slope, shift = attributes.get_float("alpha", 0.2), attributes.get_float("beta", 0.5)
        result = builder.rounded(_affine(builder, codes, reads, slope, shift, unit.name), writes, (0, 1))
    else:
        if plan.gate_channel_scales is None:
            gate = _affine(builder, codes, reads, _SWISH_SLOPE, _SWISH_SHIFT, None)
        else:
            gate = _affine_per_channel(builder, codes, reads, plan.gate_channel_scales * _SWISH_SLOPE, spatial_axes)
        gate_qparams = QParams.spanning(0, 1, reads.type)
        gate = builder.dequantized(builder.rounded(gate, gate_qparams, (0, 1)), gate_qparams)
        result = builder.rounded(
            builder.op("Mul", builder.dequantized(codes, reads), gate, name=unit.name), writes, unit.clamp
        )
    builder.define_codes(unit.outputs[0], result, writes)


def _affine(
    builder: Builder, codes: ir.Value, qparams: QParams, slope: float, shift: float, name: str | None
) -> ir.Value:
    sloped = builder.dequantized(codes, dataclasses.replace(qparams, scale=float(np.float32(qparams.scale * slope))))
    shift_qparams = QParams.spanning(shift, shift, qparams.type)
    lift = builder.dequantized(builder.constant(shift_qparams.quantize(np.array(shift))), shift_qparams)
    return builder.op("Add", sloped, lift, name=name)


def _affine_per_channel(
    builder: Builder, codes: ir.Value, qparams: QParams, slopes: Array, spatial_axes: int
) -> ir.Value:
    """A depthwise convolution of one cell, which is far quicker than a broadcast integer Mul."""
    channels, scales = len(slopes), (slopes / _WEIGHT_CODE).astype(np.float32)
    ones = np.full((channels, 1, *[1] * spatial_axes), _WEIGHT_CODE, np.int8)
    weights = builder.op("DequantizeLinear", ones, scales, np.zeros(channels, np.int8), axis=0)
    steps = scales * np.float32(qparams.scale)
    shifts = np.minimum(np.rint(_SWISH_SHIFT / steps), 2**30).astype(np.int32)
    bias = builder.op("DequantizeLinear", shifts, steps, axis=0)
    return builder.op("Conv", builder.dequantized(codes, qparams), weights, bias, group=channels)
