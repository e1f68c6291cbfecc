"""Makes larger images of codes by copying whole runs of channels."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.emit.builder import Builder
from quantkit.backends.onnx.emit.cells import channels_first, channels_last, ints, reshaped
from quantkit.backends.onnx.ops import constant

_MOST_REPEATS = 32  # each is an operand of a Concat
_END = np.iinfo(np.int64).max


def repeats_of(node: ir.Node) -> list[int] | None:
    """How often a Resize repeats each cell along each axis after the channels, if it does nothing else."""
    attributes = node.attributes
    if node.op_type != "Resize" or attributes.get_string("mode", "nearest") != "nearest" or "axes" in attributes:
        return None
    factors = _factors(node)
    if len(factors) < 3 or factors[:2] != [1, 1] or max(factors) == 1:
        return None
    if not all(factor % 1 == 0 and 1 <= factor <= _MOST_REPEATS for factor in factors):
        return None
    coordinates = attributes.get_string("coordinate_transformation_mode", "half_pixel")
    rounding = attributes.get_string("nearest_mode", "round_prefer_floor")
    from_corners = coordinates == "asymmetric" and rounding == "floor"
    from_centres = coordinates in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    return [int(factor) for factor in factors[2:]] if from_corners or from_centres else None


def _factors(node: ir.Node) -> list[float]:
    scales, sizes, source = constant(node, 2), constant(node, 3), node.inputs[0]
    if scales is not None and scales.size:
        return [float(scale) for scale in scales]
    stretches = node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    if sizes is None or not (stretches and source and source.shape and source.shape.is_static()):
        return []
    return [int(new) / max(old, 1) for new, old in zip(sizes, source.shape.numpy(), strict=True)]


def repeat_cells(builder: Builder, codes: ir.Value, repeats: Sequence[int]) -> ir.Value:
    """Over ten times as fast as the runtime's Resize, which copies the channels of a cell one by one."""
    repeated = cells = channels_last(builder, codes, len(repeats))
    name = builder.node.name
    for axis in reversed(range(len(repeats))):
        if repeats[axis] > 1:  # copies that are joined along the next axis lie in memory as repeats along this one
            repeated, name = builder.op("Concat", *[repeated] * repeats[axis], axis=axis + 2, name=name), None
    shape = builder.op("Mul", builder.op("Shape", cells), ints(1, *repeats, 1))
    return channels_first(builder, reshaped(builder, repeated, shape, len(repeats)), len(repeats))


def spread_phases(
    builder: Builder, codes: ir.Value, strides: Sequence[int], channels: int, crops: Sequence[tuple[int, int]]
) -> ir.Value:
    """From the result of the convolution that `model/phases.py` describes to that of the transposed one."""
    axes = len(strides)
    spread = cells = channels_last(builder, codes, axes)
    if axes > 1:  # the phases of the last axis already lie in their places
        runs = builder.op("Reshape", cells, ints(*[0] * (axes + 1), *strides[:-1], strides[-1] * channels))
        in_turns = [axis for first in range(1, axes + 1) for axis in (first, first + axes)]
        spread = builder.op("Transpose", runs, perm=[0, *in_turns])
    sizes = builder.op("Mul", builder.op("Shape", cells), ints(1, *strides, 0))
    spread = reshaped(builder, spread, builder.op("Add", sizes, ints(*[0] * (axes + 1), channels)), axes)
    if np.any(crops):
        starts, ends = ints(*(before for before, _ in crops)), ints(*(-after or _END for _, after in crops))
        spread = builder.op("Slice", spread, starts, ends, ints(*range(1, axes + 1)))
    return channels_first(builder, spread, axes)
