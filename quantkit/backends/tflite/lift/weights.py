"""Moves weights between an operator's layout and the engine's [groups, out, k]."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np

from quantkit.backends.tflite.native.program import Node, Scales, Value
from quantkit.backends.tflite.ops import Layout, Row
from quantkit.model.arithmetic import Array
from quantkit.model.graph import Kind, Weights
from quantkit.model.plan import UnitPlan


def stored_weights(node: Node, layout: Layout) -> dict[int, Value]:
    return {position: value for position in layout.weights if (value := node.input(position))}


def view_of(node: Node, row: Row) -> Weights:
    """A recurrent kernel has one scale for each matrix, so each is shown as one row, padded with zeros."""
    layout = row.layout
    assert layout
    values = list(stored_weights(node, layout).values())
    arrays = [value.floats for value in values if value.floats is not None]
    qat_qparams = None
    if row.kind is Kind.RECURRENT:
        shape = (len(arrays), 1, max(array.size for array in arrays))

        def read() -> Array:
            return np.stack([np.pad(array.ravel(), (0, shape[2] - array.size)) for array in arrays])[:, None]
    else:
        groups, channels = _groups(node, row, values[0]), values[0].dims[layout.axis]
        shape = (groups, channels // groups, arrays[0].size // channels)
        scales = values[0].qat_scales
        if scales and (scales.scale.size == 1 or (scales.axis, scales.scale.size) == (layout.axis, channels)):
            qat_qparams = np.broadcast_to(scales.scale, channels).reshape(*shape[:2], 1)

        def read() -> Array:
            return np.moveaxis(arrays[0], layout.axis, 0).reshape(shape)

    # Each signature's subgraph has tensors of its own, so only the content tells that two units share weights.
    key = hashlib.sha256(repr((shape, layout.axis, qat_qparams is None)).encode())
    for array in arrays:
        key.update(np.ascontiguousarray(array).data)
    return Weights(key=key.hexdigest()[:24], shape=shape, read=read, qat_scale=qat_qparams)


def _groups(node: Node, row: Row, weights: Value) -> int:
    if row.kind is Kind.DEPTHWISE:
        multiplier = max(1, node.options.depthMultiplier)
        channels = node.operands[0].shape[-1] if node.operands[0].shape else None
        return channels or weights.dims[3] // multiplier
    if node.op == "CONV_2D" and node.operands[0].shape:
        return max(1, (node.operands[0].shape[-1] or 0) // weights.dims[3])
    return 1


def as_stored(node: Node, row: Row, plan: UnitPlan, name: str) -> Iterator[tuple[int, Value]]:
    """The int8 constants for the node's weight inputs, by position."""
    layout, weights = row.layout, plan.weights
    assert layout and weights
    for group, (position, old) in enumerate(stored_weights(node, layout).items()):
        if row.kind is Kind.RECURRENT:
            codes = weights.codes[group, 0, : math.prod(old.dims)].reshape(old.dims)
            scales = Scales.symmetric(weights.scale[group, 0])
        else:
            channels_first = (old.dims[layout.axis], *np.delete(old.dims, layout.axis))
            if plan.relayout:
                channels_first = (weights.codes.shape[1], *plan.relayout.window.size, -1)
            codes = np.moveaxis(weights.codes.reshape(channels_first), 0, layout.axis)
            scales = Scales.symmetric(weights.scale.ravel()[: None if weights.per_channel else 1], layout.axis)
        yield position, Value.constant(f"{name};w{group or ''}", codes, scales)
