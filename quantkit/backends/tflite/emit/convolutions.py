"""Writes down a convolution with the padding and the reshapes that go with it."""

from collections.abc import Iterator

import numpy as np

from quantkit.backends.tflite.lift.units import Lifted
from quantkit.backends.tflite.program import Node, Pads, Value, options
from quantkit.backends.tflite.schema import schema
from quantkit.model.graph import same_pads
from quantkit.model.plan import Plan, Relayout


def with_own_pads(node: Node) -> list[Node]:
    """The nodes for any operator. XNNPACK merges a PAD into the convolution after it, so that costs no time."""
    return [*_padding(node, node.pads), node] if node.pads else [node]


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
    nodes = _reshape(source, cells)
    conv.inputs[0] = cells
    conv.set_options(strideW=1)
    is_same = pads == tuple(map(same_pads, cells.dims[1:3], window.size, window.strides, window.dilations))
    # With a stride, SAME pads another height otherwise, so it cannot stand for amounts that the source spelled out.
    if not is_same or conv.pads or conv.options.padding != schema.Padding.SAME:
        nodes += _padding(conv, pads)
    if relayout.output_cells == 1:
        return [*nodes, conv]
    conv.outputs = [folded]
    return [*nodes, conv, *_reshape(folded, result)]


def width_notes(lifted: Lifted, plan: Plan) -> Iterator[str]:
    for node, unit in lifted.units.items():
        relayout = plan.units[unit.name].relayout if unit.name in plan.units else None
        if relayout and 2 in node.operands[0].open_axes:
            yield (
                f"For speed, {unit.name!r} reads {relayout.input_cells} pixels as one. If you resize the input, LiteRT "
                f"refuses an image whose width there is no multiple of {relayout.input_cells}."
            )


def _padding(conv: Node, pads: Pads) -> list[Node]:
    """Takes the padding out of the convolution."""
    conv.set_options(padding=schema.Padding.VALID)
    if not np.any(pads):
        return []
    source = conv.operands[0]
    amounts = np.array([(0, 0), *pads, (0, 0)], np.int32)
    padded = _resized(source, tuple((amounts.sum(1) + source.dims).tolist()), "padded")
    conv.inputs[0] = padded
    version = {"INT8": 2, "INT16": 3}.get(source.type, 1)
    return [Node(op="PAD", inputs=[source, Value.constant(padded.name, amounts)], outputs=[padded], version=version)]


def _folded(value: Value, cells: int) -> Value:
    batch, height, width, channels = value.dims
    return _resized(value, (batch, height, width // cells, channels * cells), "folded")


def _resized(value: Value, dims: tuple[int, ...], suffix: str) -> Value:
    new = value.with_qparams(f"{value.name};{suffix}", value.qparams)
    new.dims = dims
    # A dynamic axis stays dynamic.
    new.shape = tuple(size if old else old for old, size in zip(value.shape or dims, dims, strict=True))
    return new


def _reshape(source: Value, result: Value) -> list[Node]:
    """Changes the width and the channels alone. A constant shape leaves one size open; more are read off the source."""
    name = f"{result.name};shape"
    sizes = [size or -1 for size in (result.sizes or result.dims)[:3]] + [result.dims[3]]
    if sizes.count(-1) < 2:
        return [Node(op="RESHAPE", inputs=[source, _integers(name, sizes)], outputs=[result])]
    old, leading, new = (
        Value(name=f"{name};{part}", type="INT32", dims=(length,), shape=(length,))
        for part, length in (("old", 4), ("leading", 2), ("new", 4))
    )
    bounds = (_integers(name, [bound]) for bound in (0, 2, 1))
    rest = _integers(name, [-1, sizes[3]])
    return [  # LiteRT computes these as it allocates, not in each call
        Node(op="SHAPE", inputs=[source], outputs=[old], options=options("Shape", outType=schema.TensorType.INT32)),
        Node(op="STRIDED_SLICE", inputs=[old, *bounds], outputs=[leading], options=options("StridedSlice")),
        Node(op="CONCATENATION", inputs=[leading, rest], outputs=[new], options=options("Concatenation")),
        Node(op="RESHAPE", inputs=[source, new], outputs=[result]),
    ]


def _integers(name: str, numbers: list[int]) -> Value:
    return Value.constant(name, np.array(numbers, np.int32))
