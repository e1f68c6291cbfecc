"""Writes down a convolution whose width the plan folded into its channels."""

import numpy as np

from quantkit.backends.tflite.program import Node, Value
from quantkit.backends.tflite.schema import schema
from quantkit.model.graph import same_pads
from quantkit.model.plan import Relayout


def with_folded_width(conv: Node, relayout: Relayout) -> list[Node]:
    """The nodes for a convolution whose weights read several neighbouring cells as one. In NHWC that moves no data."""
    source = conv.operands[0]
    result = conv.outputs[0]
    window = relayout.window
    assert window.pads
    cells, folded = _folded(source, relayout.input_cells), _folded(result, relayout.output_cells)
    left = window.pads[1][0]
    right = folded.dims[2] + window.size[1] - 1 - cells.dims[2] - left
    pads = (window.pads[0], (left, right))
    nodes = [_reshape(source, cells)]
    is_same = pads == tuple(map(same_pads, cells.dims[1:3], window.size, window.strides, window.dilations))
    if not is_same and np.any(pads):
        amounts = np.array([(0, 0), *pads, (0, 0)], np.int32)
        padded = _resized(cells, tuple((amounts.sum(1) + cells.dims).tolist()), "padded")
        nodes.append(Node(op="PAD", inputs=[cells, Value.constant(padded.name, amounts)], outputs=[padded], version=2))
    conv.inputs[0] = nodes[-1].outputs[0]
    conv.set_options(strideW=1, padding=schema.Padding.SAME if is_same else schema.Padding.VALID)
    if relayout.output_cells == 1:
        return [*nodes, conv]
    conv.outputs = [folded]
    return [*nodes, conv, _reshape(folded, result)]


def _folded(value: Value, cells: int) -> Value:
    batch, height, width, channels = value.dims
    return _resized(value, (batch, height, width // cells, channels * cells), "folded")


def _resized(value: Value, dims: tuple[int, ...], suffix: str) -> Value:
    new = value.with_qparams(f"{value.name};{suffix}", value.qparams)
    new.dims = dims
    # A dynamic axis stays dynamic.
    new.shape = tuple(size if old else old for old, size in zip(value.shape or dims, dims, strict=True))
    return new


def _reshape(source: Value, result: Value) -> Node:
    """The batch, or else the height, may be of any size."""
    batch, height = (-1, result.dims[1]) if result.shape and result.shape[1] else (result.dims[0], -1)
    sizes = Value.constant(f"{result.name};shape", np.array([batch, height, *result.dims[2:]], np.int32))
    return Node(op="RESHAPE", inputs=[source, sizes], outputs=[result])
