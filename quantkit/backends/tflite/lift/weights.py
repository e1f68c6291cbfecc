"""Shows an operator's weights as the engine's [groups, out, k]."""

import hashlib

import numpy as np

from quantkit.backends.tflite.ops import Layout, Row
from quantkit.backends.tflite.program import Node, Value
from quantkit.model.arithmetic import Array
from quantkit.model.graph import Kind, Weights


def stored_weights(node: Node, layout: Layout) -> dict[int, Value]:
    inputs = {position: node.input(position) for position in layout.weights}
    return {position: value for position, value in inputs.items() if value}


def view_of(node: Node, row: Row) -> Weights:
    """A recurrent kernel has one scale for each matrix, so each is shown as one row, padded with zeros."""
    layout = row.layout
    assert layout
    values = list(stored_weights(node, layout).values())
    arrays = [value.floats for value in values if value.floats is not None]
    qat_scale = None
    if row.kind is Kind.RECURRENT:
        shape = (len(arrays), 1, max(array.size for array in arrays))

        def read() -> Array:
            return np.stack([np.pad(array.ravel(), (0, shape[2] - array.size)) for array in arrays])[:, None]
    else:
        groups = _groups(node, row, values[0])
        channels = values[0].dims[layout.axis]
        shape = (groups, channels // groups, arrays[0].size // channels)
        scales = values[0].qat_scales
        if scales and (scales.scale.size == 1 or (scales.axis, scales.scale.size) == (layout.axis, channels)):
            qat_scale = np.broadcast_to(scales.scale, channels).reshape(*shape[:2], 1)

        def read() -> Array:
            return np.moveaxis(arrays[0], layout.axis, 0).reshape(shape)

    # Each signature's subgraph has tensors of its own, so only the content tells that two units share weights.
    key = hashlib.sha256(repr((shape, layout.axis, qat_scale is None)).encode())
    for array in arrays:
        key.update(np.ascontiguousarray(array).data)
    return Weights(key=key.hexdigest()[:24], shape=shape, read=read, qat_scale=qat_scale)


def _groups(node: Node, row: Row, weights: Value) -> int:
    if row.kind is Kind.DEPTHWISE:
        multiplier = max(1, node.options.depthMultiplier)
        channels = node.operands[0].shape[-1] if node.operands[0].shape else None
        return channels or weights.dims[3] // multiplier
    if node.op == "CONV_2D" and node.operands[0].shape:
        return max(1, (node.operands[0].shape[-1] or 0) // weights.dims[3])
    return 1
