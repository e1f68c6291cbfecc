"""Writes a PAD of few channels as one of long rows. XNNPACK copies each last axis by a call of its own."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantkit.backends.tflite.program import Node, Value

_SHORT_ROW = 8  # channels; with more, the calls take less time than the copying


def with_long_rows(nodes: Sequence[Node]) -> Iterator[Node]:
    """A PAD before a convolution stays, since XNNPACK merges the two."""
    convolved = {node.inputs[0] for node in nodes if node.op in ("CONV_2D", "DEPTHWISE_CONV_2D")}
    for node in nodes:
        is_slow = node.op == "PAD" and node.outputs[0] not in convolved and _has_short_rows(node)
        yield from _along_rows(node) if is_slow else [node]


def _has_short_rows(pad: Node) -> bool:
    source, amounts = pad.operands
    sizes = source.sizes or ()
    if amounts.data is None or len(sizes) < 3 or not all(sizes[1:]) or source.type not in ("FLOAT32", "INT8"):
        return False
    return source.dims[-1] <= _SHORT_ROW and not amounts.data[-1].any()


def _along_rows(pad: Node) -> list[Node]:
    """The last two axes become one."""
    (source, amounts), (result,) = pad.operands, pad.outputs
    assert amounts.data is not None
    widened = amounts.data[:-1].copy()
    widened[-1] *= source.dims[-1]
    rows, padded = _merged(source, f"{result.name};rows"), _merged(result, f"{result.name};padded_rows")
    along = Node(op="PAD", inputs=[rows, Value.constant(amounts.name, widened)], outputs=[padded], version=pad.version)
    return [_reshape(source, rows), along, _reshape(padded, result)]


def _merged(value: Value, name: str) -> Value:
    merged = value.with_qparams(name, value.qparams)
    merged.dims = (*value.dims[:-2], value.dims[-2] * value.dims[-1])
    merged.shape = ((value.shape or value.dims)[0], *merged.dims[1:])
    return merged


def _reshape(source: Value, result: Value) -> Node:
    shape = Value.constant(f"{result.name};shape", np.array([-1, *result.dims[1:]], np.int32))
    return Node(op="RESHAPE", inputs=[source, shape], outputs=[result])
