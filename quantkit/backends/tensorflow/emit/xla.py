"""Integer kernels for XLA and StableHLO: i8 x i8 into i32."""

import math
from dataclasses import replace

import numpy as np

from quantkit.backends.tensorflow.emit.arithmetic import (
    Kernels,
    Pads,
    Product,
    as_filter,
    clamped,
    known_pads,
    padded,
    rounded,
    row_sums,
    signed,
)
from quantkit.backends.tensorflow.flow import Builder, Operand, ints, tf
from quantkit.backends.tensorflow.library import require
from quantkit.model.arithmetic import MIN_SCALE, Array, IntType, QuantizedWeights
from quantkit.model.graph import Kind, Shape, Window
from quantkit.model.plan import UnitPlan

xla_data = require("tensorflow.compiler.xla.xla_data_pb2")


def dot(build: Builder, codes: str, rows: str, rank: int) -> str:
    """[..., k] times [n, k]."""
    axes = xla_data.DotDimensionNumbers(lhs_contracting_dimensions=[rank - 1], rhs_contracting_dimensions=[1])
    numbers = axes.SerializeToString()
    return build(
        "XlaDotV2", codes, rows, dimension_numbers=numbers, precision_config="", preferred_element_type=tf.int32
    )


def convolution(
    build: Builder,
    codes: str,
    filter: Operand,
    window: Window,
    groups: int,
    shape: Shape | None,
    pads: Pads | None = None,
) -> str:
    """Channels last. `shape` is the result's, which TensorFlow cannot work out for this operator."""
    rank = len(window.size)
    axes = xla_data.ConvolutionDimensionNumbers(
        input_spatial_dimensions=range(1, rank + 1),
        input_feature_dimension=rank + 1,
        kernel_spatial_dimensions=range(rank),
        kernel_input_feature_dimension=rank,
        kernel_output_feature_dimension=rank + 1,
        output_spatial_dimensions=range(1, rank + 1),
        output_feature_dimension=rank + 1,
    )
    geometry = window.strides, pads or [(0, 0)] * rank, [1] * rank, window.dilations, groups
    return build(
        "XlaConvV2",
        codes,
        filter,
        *map(ints, geometry),
        dimension_numbers=axes.SerializeToString(),
        precision_config="",
        preferred_element_type=tf.int32,
        _output_shapes=[tf.TensorShape(shape)],
    )


def spread_out(build: Builder, product: Product, fill: Operand) -> tuple[str, Window]:
    """A transposed convolution is a plain one with a mirrored filter, on an input with zeros between its cells."""
    window = product.unit.window
    source = product.input_shape
    result = product.output_shape
    assert window and source and result
    before, after = [], []
    for axis, (first, _) in enumerate(known_pads(window, result) or ()):
        reach = (window.size[axis] - 1) * window.dilations[axis]
        filled = ((source[axis + 1] or 1) - 1) * window.strides[axis] + 1
        before.append(reach - first)
        after.append((result[axis + 1] or 1) + first - filled)
    between = [stride - 1 for stride in window.strides]
    amounts = [ints([0, *values, 0]) for values in (before, after, between)]
    plain = replace(window, strides=(1,) * len(before), pads=((0, 0),) * len(before))
    return build("XlaPad", product.codes, fill, *amounts), plain


def mirrored(codes: Array, window: Window) -> Array:
    taps = math.prod(window.size)
    return np.ascontiguousarray(codes.reshape(*codes.shape[:2], taps, -1)[:, :, ::-1]).reshape(codes.shape)


class PlainKernels(Kernels):
    type = IntType.I8

    def product(self, build: Builder, product: Product) -> str:
        if product.unit.window:
            sums = self._convolve(build, product)
        else:
            sums = self._multiply(build, product.codes, product.weights, len(product.input_shape or (None, None)))
        sums = build.cast(build("AddV2", sums, product.corrected_bias.astype(np.int32)), tf.float32)
        if product.output:
            steps = build("Mul", sums, (product.scales / product.output.scale).astype(np.float32))
            return rounded(build, steps, product.output, product.clamp)
        return clamped(build, build("Mul", sums, product.scales.astype(np.float32)), product.clamp)

    def dynamic_product(self, build: Builder, values: str, plan: UnitPlan, shape: Shape) -> str:
        """Per-token scales: each row of the input has its own, so no entry of a batch depends on another."""
        assert plan.weights
        last = ints([len(shape) - 1])
        low = build("Min", values, last, keep_dims=True)
        high = build("Max", values, last, keep_dims=True)
        scale = build("Maximum", build("Mul", build("Sub", high, low), np.float32(1 / 255)), np.float32(MIN_SCALE))
        steps = build("Rint", build("Mul", build("Sub", values, low), build("Reciprocal", scale)))
        codes = build.cast(build("Sub", build("Minimum", steps, np.float32(255)), np.float32(128)), tf.int8)
        sums = self._multiply(build, codes, plan.weights, len(shape))
        sums = build("AddV2", sums, ints(128 * row_sums(plan.weights)))
        offsets = build("Mul", low, row_sums(plan.weights).astype(np.float32))
        total = build("AddV2", build("Mul", build.cast(sums, tf.float32), scale), offsets)
        result = build("Mul", total, plan.weights.scale.ravel())
        return result if plan.bias is None else build("AddV2", result, plan.bias)

    def _multiply(self, build: Builder, codes: str, weights: QuantizedWeights, rank: int) -> str:
        rows, zero_points = signed(weights)
        sums = dot(build, codes, self.stored(build, weights, "rows", rows.reshape(-1, rows.shape[-1])), rank)
        if not zero_points.any():
            return sums
        totals = build("Sum", build.cast(codes, tf.int32), ints([rank - 1]), keep_dims=True)
        return build("Sub", sums, build("Mul", totals, ints(zero_points)))

    def _convolve(self, build: Builder, product: Product) -> str:
        window = product.unit.window
        codes, zero_points = signed(product.weights)
        assert window
        fill = np.int8(product.plan.inputs[0].zero_point)
        form = "filter"
        if product.unit.kind is Kind.CONV_TRANSPOSE:
            cells, window = spread_out(build, product, fill)
            codes = mirrored(codes, window)
            form = "mirrored"
        else:
            cells = padded(build, product.codes, window, product.input_shape, fill)
        groups, out, k = codes.shape
        filter = self.stored(build, product.weights, form, as_filter(codes, window))
        sums = convolution(build, cells, filter, window, groups, product.output_shape)
        if not zero_points.any():
            return sums
        shape = (*product.output_shape[:-1], groups) if product.output_shape else None
        totals = convolution(build, cells, as_filter(np.ones((groups, 1, k), np.int8), window), window, groups, shape)
        if groups > 1:
            totals = build("GatherV2", totals, ints(np.arange(groups).repeat(out)), ints(len(window.size) + 1))
        return build("Sub", sums, build("Mul", totals, ints(zero_points)))
