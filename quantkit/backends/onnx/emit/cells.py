"""Reshapes codes in channels-last order. The runtime keeps them so, and cancels the transposes there and back."""

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.emit.builder import Builder
from quantkit.model.arithmetic import Array
from quantkit.model.graph import Window

Width = int | ir.Value  # of the last axis of an image: a number, or a vector of one that is computed at run time


def channels_last(builder: Builder, codes: ir.Value, axes: int) -> ir.Value:
    """`axes` counts those after the channels."""
    return builder.op("Transpose", codes, perm=[0, *range(2, axes + 2), 1])


def channels_first(builder: Builder, codes: ir.Value, axes: int) -> ir.Value:
    return builder.op("Transpose", codes, perm=[0, axes + 1, *range(1, axes + 1)])


def reshaped(builder: Builder, cells: ir.Value, shape: ir.Value, axes: int) -> ir.Value:
    """To a computed shape. A second Reshape shows the rank, or each convolution behind would transpose on its own."""
    return builder.op("Reshape", builder.op("Reshape", cells, shape), ints(0, *[0] * axes, 0))


def join_cells(
    builder: Builder, codes: ir.Value, axes: int, width: Width, count: int, channels: int, zero_point: ir.Value
) -> ir.Value:
    """Each `count` neighbours in a line become one cell. A line that they do not divide is padded."""
    cells = channels_last(builder, codes, axes)
    joined = _quotient(builder, width, count - 1, count)
    if not isinstance(width, int) or width % count:
        missing = -width % count if isinstance(width, int) else builder.op("Mod", builder.op("Neg", width), ints(count))
        cells = builder.op("Pad", cells, _vector(builder, *[0] * (2 * axes + 2), missing, 0), zero_point)
    return channels_first(builder, _with_lines(builder, cells, axes, joined, count * channels), axes)


def part_cells(builder: Builder, codes: ir.Value, axes: int, width: Width, count: int, channels: int) -> ir.Value:
    """Each cell becomes `count` neighbours, and the line ends after `width` of them."""
    if count == 1:
        return codes
    cells = channels_last(builder, codes, axes)
    steps = _quotient(builder, width, count - 1, count)
    whole = steps * count if isinstance(steps, int) else builder.op("Mul", steps, ints(count))
    cells = _with_lines(builder, cells, axes, whole, channels)
    if whole != width:
        cells = builder.op("Slice", cells, ints(0), ints(width) if isinstance(width, int) else width, ints(axes))
    return channels_first(builder, cells, axes)


def width_of(builder: Builder, source: ir.Value, codes: ir.Value) -> Width:
    """Of a float tensor, which has these `codes`."""
    width = source.shape[-1] if source.shape else None
    return width if isinstance(width, int) else builder.op("Gather", builder.op("Shape", codes), ints(-1))


def width_after(builder: Builder, width: Width, window: Window) -> Width:
    assert window.pads
    stride = window.strides[-1]
    return _quotient(builder, width, sum(window.pads[-1]) - window.size[-1] + stride, stride)


def ints(*numbers: int) -> Array:
    return np.array(numbers, np.int64)


def _quotient(builder: Builder, width: Width, more: int, divisor: int) -> Width:
    """(width + more) // divisor"""
    if isinstance(width, int):
        return (width + more) // divisor
    total = builder.op("Add", width, ints(more)) if more else width
    return builder.op("Div", total, ints(divisor)) if divisor > 1 else total


def _vector(builder: Builder, *entries: Width) -> Array | ir.Value:
    """At most one is computed. In a Concat, the runtime would put a -1 in its place."""
    numbers = ints(*(entry if isinstance(entry, int) else 0 for entry in entries))
    for entry in entries:
        if isinstance(entry, ir.Value):
            return builder.op("Add", builder.op("Mul", entry, ints(*(other is entry for other in entries))), numbers)
    return numbers


def _with_lines(builder: Builder, cells: ir.Value, axes: int, width: Width, channels: int) -> ir.Value:
    """Both sizes are spelt out, since a -1 has no answer in a batch of zero."""
    shape = _vector(builder, *[0] * axes, width, channels)
    return reshaped(builder, cells, shape, axes) if isinstance(shape, ir.Value) else builder.op("Reshape", cells, shape)
