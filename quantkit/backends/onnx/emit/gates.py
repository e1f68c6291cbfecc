"""Writes HardSigmoid, HardSwish and the Sigmoid of a rescaled input from operators that have integer kernels."""

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.emit.builder import Builder
from quantkit.model.arithmetic import QParams
from quantkit.model.graph import UNCLAMPED, Unit
from quantkit.model.plan import ChannelGate, ScalarGate, UnitPlan


def write_gate(builder: Builder, unit: Unit, plan: UnitPlan, spatial_axes: int) -> None:
    """A hard gate is an affine function that rounding cuts off at 0 and 1. HardSwish is its product with the input."""
    if not plan.gate:
        _write_in_float(builder, unit, plan, spatial_axes)
        return
    reads, writes = plan.inputs[0], plan.outputs[0]
    codes = builder.codes(builder.values[unit.inputs[0]], reads)
    is_gate_alone = unit.op == "HardSigmoid"
    if isinstance(plan.gate, ScalarGate):
        affine = _affine(builder, codes, plan.gate, unit.name if is_gate_alone else None)
    else:
        affine = _affine_per_channel(builder, codes, reads, plan.gate, spatial_axes)
    if unit.is_silu_gate:
        undivided = builder.dequantized(builder.rounded(affine, plan.gate.output, UNCLAMPED), plan.gate.output)
        result = builder.rounded(builder.like_original(undivided)[0], writes, UNCLAMPED)
    elif is_gate_alone:
        result = builder.rounded(affine, writes, (0, 1))
    else:
        gate = builder.dequantized(builder.rounded(affine, plan.gate.output, (0, 1)), plan.gate.output)
        product = builder.op("Mul", builder.dequantized(codes, reads), gate, name=unit.name)
        result = builder.rounded(product, writes, unit.clamp)
    builder.define_codes(unit.outputs[0], result, writes)


def _write_in_float(builder: Builder, unit: Unit, plan: UnitPlan, spatial_axes: int) -> None:
    """A HardSwish or a SiLU whose input is stored divided. Only its gate needs the true values."""
    assert plan.gate_channel_scales is not None
    source = builder.values[unit.inputs[0]]
    undivided = builder.scaled(source, plan.gate_channel_scales.astype(np.float32), spatial_axes)
    if not unit.hard_gate:
        builder.node.replace_input_with(0, undivided)
        return
    slope, shift = unit.hard_gate
    gate = builder.op("HardSigmoid", undivided, alpha=slope, beta=shift)
    builder.define(unit.outputs[0], builder.op("Mul", source, gate, name=unit.name))


def _affine(builder: Builder, codes: ir.Value, gate: ScalarGate, name: str | None) -> ir.Value:
    sloped = builder.dequantized(codes, gate.sloped)
    shift = builder.dequantized(builder.constant(gate.shift_code), gate.shift)
    return builder.op("Add", sloped, shift, name=name)


def _affine_per_channel(
    builder: Builder, codes: ir.Value, reads: QParams, gate: ChannelGate, spatial_axes: int
) -> ir.Value:
    channels = len(gate.weight_codes)
    kernel = gate.weight_codes.reshape(channels, 1, *[1] * spatial_axes)
    weights = builder.op("DequantizeLinear", kernel, gate.weight_scales, np.zeros(channels, np.int8), axis=0)
    bias = builder.op("DequantizeLinear", gate.bias_codes, gate.bias_scales, axis=0)
    return builder.op("Conv", builder.dequantized(codes, reads), weights, bias, group=channels)
