"""Writes convolutions."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.emit.builder import Builder
from quantkit.backends.onnx.emit.upsampling import spread_phases
from quantkit.backends.onnx.emit.weights import (
    bias_operands,
    channel_qparams,
    dequantized_rows,
    folded_at_load,
    offsets,
    static_bias,
    stored_codes,
)
from quantkit.backends.onnx.lift.weights import conv_layout, conv_transpose_layout
from quantkit.model.arithmetic import Array, QuantizedWeights
from quantkit.model.graph import Kind, Mode, Unit, Window
from quantkit.model.phases import crops, phase_weights, phase_window
from quantkit.model.plan import Relayout, UnitPlan


def write_conv(builder: Builder, unit: Unit, plan: UnitPlan, as_operator: bool) -> None:
    assert unit.window and plan.weights
    axes = len(unit.window.size)
    by_phases = unit.kind is Kind.CONV_TRANSPOSE and builder.for_onnxruntime
    as_operator &= unit.op == "Conv" or by_phases
    source = builder.scaled(builder.values[unit.inputs[0]], plan.input_channel_scales, axes)
    if plan.mode is Mode.WEIGHT_ONLY:
        result = builder.like_original(source, float_weights(builder, unit, plan.weights), plan.bias)[0]
        result = builder.clamped(result, unit.clamp)
    elif not plan.outputs:
        result = builder.clamped(_to_float(builder, unit, plan, source, as_operator), unit.clamp)
    else:
        codes = (_by_phases if by_phases else _to_codes)(builder, unit, plan, source, as_operator)
        if plan.output_channel_scales is None:
            builder.define_codes(unit.outputs[0], codes, plan.outputs[0])
            return
        result = builder.dequantized(codes, plan.outputs[0])
    builder.define(unit.outputs[0], builder.scaled(result, plan.output_channel_scales, axes))


def _stored(builder: Builder, unit: Unit, weights: QuantizedWeights, window: Window) -> ir.Value:
    layout = conv_transpose_layout if unit.kind is Kind.CONV_TRANSPOSE else conv_layout
    return stored_codes(builder, weights, layout(weights.codes, window.size), unit.op)


def float_weights(builder: Builder, unit: Unit, weights: QuantizedWeights) -> ir.Value:
    assert unit.window
    codes = _stored(builder, unit, weights, unit.window)
    groups, _, k = weights.codes.shape
    transposed = unit.kind is Kind.CONV_TRANSPOSE
    if not builder.for_onnxruntime and not (transposed and groups > 1):
        return dequantized_rows(builder, weights, codes, axis=_output_axis(unit))
    layout = conv_transpose_layout if transposed else conv_layout
    # The stored weights of a grouped ConvTranspose run over all input channels, so each needs its group's scales.
    repeats = k // int(np.prod(unit.window.size)) if transposed and groups > 1 else 1
    one_cell = (1,) * len(unit.window.size)
    scale = layout(np.repeat(weights.scale, repeats, -1), one_cell)
    zero_point = layout(np.repeat(weights.zero_point, repeats, -1), one_cell)
    return folded_at_load(builder, codes, scale, offsets(zero_point))


def _output_axis(unit: Unit) -> int:
    """The axis of the stored weights that runs over the output channels."""
    return 1 if unit.kind is Kind.CONV_TRANSPOSE else 0


def _float_kernel(builder: Builder, unit: Unit, plan: UnitPlan, codes: ir.Value, window: Window) -> ir.Value:
    """The float operator between DequantizeLinear nodes."""
    assert plan.weights
    stored = _stored(builder, unit, plan.weights, window)
    weights = dequantized_rows(builder, plan.weights, stored, axis=_output_axis(unit))
    source = builder.dequantized(codes, plan.inputs[0])
    return builder.like_original(source, weights, static_bias(builder, plan), **_geometry(plan))[0]


def _to_codes(builder: Builder, unit: Unit, plan: UnitPlan, source: ir.Value, as_operator: bool) -> ir.Value:
    assert unit.window and plan.weights
    reads, writes = plan.inputs[0], plan.outputs[0]
    relayout = plan.relayout or Relayout(window=unit.window)
    codes = builder.codes(source, reads)
    axes = len(unit.window.size)
    if relayout.extra_channels:
        pads = np.zeros((2, axes + 2), np.int64)
        pads[1, 1] = relayout.extra_channels
        _, zero_point = builder.scale_and_zero_point(reads)
        codes = builder.op("Pad", codes, pads.ravel(), zero_point)
    _, outputs, k = plan.weights.codes.shape
    if relayout.input_cells > 1:
        width = _width(builder, unit.inputs[0]) // relayout.input_cells
        codes = _recut(builder, codes, axes, width, k // int(np.prod(relayout.window.size)))
    if as_operator:
        weights = _stored(builder, unit, plan.weights, relayout.window)
        operands = (
            codes,
            *builder.scale_and_zero_point(reads),
            weights,
            *channel_qparams(plan.weights),
            *builder.scale_and_zero_point(writes),
        )
        bias, _ = bias_operands(builder, plan)
        codes = builder.like_original(*operands, bias, op="QLinearConv", **_geometry(plan))[0]
        codes = builder.clamped_codes(codes, writes, unit.clamp)
    else:
        codes = builder.rounded(_float_kernel(builder, unit, plan, codes, relayout.window), writes, unit.clamp)
    if relayout.output_cells == 1:
        return codes
    width = _width(builder, unit.inputs[0]) // unit.window.strides[-1]
    return _recut(builder, codes, axes, width, outputs // relayout.output_cells)


def _by_phases(builder: Builder, unit: Unit, plan: UnitPlan, source: ir.Value, as_operator: bool) -> ir.Value:
    """The runtime has no integer ConvTranspose, so a Conv of the same name takes its place."""
    window, weights = unit.window, plan.weights
    assert window and weights
    phases, plain = math.prod(window.strides), phase_window(window)

    def for_all_phases(by_channel: Array | None) -> Array | None:
        return None if by_channel is None else np.tile(by_channel, phases)

    weights = replace(
        weights,
        codes=phase_weights(weights.codes, window, weights.zero_point),
        scale=np.tile(weights.scale, (1, phases, 1)),
        zero_point=np.tile(weights.zero_point, (1, phases, 1)),
    )
    plan = replace(plan, weights=weights, bias=for_all_phases(plan.bias), bias_codes=for_all_phases(plan.bias_codes))
    builder.node.op_type = "Conv"
    builder.node.attributes.clear()
    builder.node.attributes.add(ir.AttrInt64s("pads", [taps - 1 for taps in plain.size] * 2))
    codes = _to_codes(builder, replace(unit, kind=Kind.CONV, window=plain), plan, source, as_operator)
    return spread_phases(builder, codes, window.strides, unit.output_channels, crops(window))


def _to_float(builder: Builder, unit: Unit, plan: UnitPlan, source: ir.Value, as_operator: bool) -> ir.Value:
    assert unit.window and plan.weights
    reads = plan.inputs[0]
    weights = plan.weights
    codes = builder.codes(source, reads)
    if not as_operator or np.ptp(weights.zero_point):  # ConvInteger takes one zero point for all weights
        return _float_kernel(builder, unit, plan, codes, unit.window)
    # ConvInteger pairs its products in another order than the plan bounds. u8 weights cannot saturate.
    shift = 128 if weights.type.dtype.kind == "i" else 0
    unsigned = (conv_layout(weights.codes, unit.window.size).astype(np.int16) + shift).astype(np.uint8)
    _, input_zero_point = builder.scale_and_zero_point(reads)
    weight_zero_point = np.uint8(weights.zero_point.flat[0] + shift)
    stored = stored_codes(builder, weights, unsigned, "unsigned")
    sums = builder.like_original(codes, stored, input_zero_point, weight_zero_point, op="ConvInteger")[0]
    per_channel = (-1,) + (1,) * len(unit.window.size)
    if plan.bias_codes is not None:
        sums = builder.op("Add", sums, plan.bias_codes.reshape(per_channel))
    return folded_at_load(builder, sums, (np.float32(reads.scale) * weights.scale).reshape(per_channel), None)


def _geometry(plan: UnitPlan) -> dict[str, Any]:
    """The attributes that a rewrite for the fast kernel changes."""
    assert plan.weights
    groups = plan.weights.codes.shape[0]
    attributes: dict[str, Any] = {"group": groups if groups > 1 else None}
    if plan.relayout is None or plan.relayout.input_cells <= 1:
        return attributes
    window = plan.relayout.window
    if window.pads:
        attributes |= {
            "kernel_shape": list(window.size),
            "strides": list(window.strides),
            "pads": [before for before, _ in window.pads] + [after for _, after in window.pads],
            "auto_pad": None,
        }
    return attributes


def _width(builder: Builder, tensor: str) -> int:
    """Cells are folded only where it is known."""
    shape = builder.values[tensor].shape
    width = shape[-1] if shape else None
    assert isinstance(width, int)
    return width


def _recut(builder: Builder, codes: ir.Value, axes: int, width: int, channels: int) -> ir.Value:
    """Cuts each line into `width` cells of `channels`. The runtime works channels-last and cancels the transposes.

    Both sizes are spelt out, since a -1 has no answer in a batch of zero.
    """
    last = builder.op("Transpose", codes, perm=[0, *range(2, axes + 2), 1])
    cut = builder.op("Reshape", last, np.array([0] * axes + [width, channels], np.int64))
    return builder.op("Transpose", cut, perm=[0, axes + 1, *range(1, axes + 1)])
