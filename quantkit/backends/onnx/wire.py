"""Just enough of the protobuf wire format to read and write a model's weights without holding them in memory."""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER

Content = mmap.mmap | bytes

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MOST_FIELDS = 4_000_000  # in one message; bounds the time spent on a file that is no model


class Span(NamedTuple):
    offset: int
    length: int


class _Field(NamedTuple):
    number: int
    start: int
    payload: int | None  # where the bytes of a length-delimited field start
    end: int


def header(number: int, length: int) -> bytes:
    """What precedes the `length` bytes of a length-delimited field."""
    return _encode(number << 3 | _DELIMITED) + _encode(length)


def split_weights(file: Content, least_bytes: int) -> tuple[onnx.ModelProto, dict[int, Span]]:
    """The model without the raw data of its large initializers, and where that lies, by the initializer's position."""
    model = onnx.ModelProto()
    spans: dict[int, Span] = {}
    for field in _fields(file, 0, len(file)):
        if field.number != GRAPH or field.payload is None:
            model.MergeFromString(file[field.start : field.end])
            continue
        model.graph.SetInParent()
        for part in _fields(file, field.payload, field.end):
            if part.number != INITIALIZER or part.payload is None or part.end - part.payload < least_bytes:
                model.graph.MergeFromString(file[part.start : part.end])
                continue
            span = _split_tensor(file, part.payload, part.end, model.graph.initializer.add())
            if span is not None:
                spans[len(model.graph.initializer) - 1] = span
    return model, spans


def _split_tensor(file: Content, start: int, end: int, tensor: onnx.TensorProto) -> Span | None:
    for count, field in enumerate(_fields(file, start, end)):
        if field.number == RAW_DATA and field.payload is not None:
            tensor.MergeFromString(file[start : field.start] + file[field.end : end])
            return Span(field.payload, field.end - field.payload)
        if count > 100:  # the values are fields of their own, as strings are
            break
    tensor.MergeFromString(file[start:end])
    return None


def _fields(file: Content, position: int, end: int) -> Iterator[_Field]:
    for _ in range(_MOST_FIELDS):
        if position == end:
            return
        start = position
        payload = None
        tag, position = _decode(file, position, end)
        if tag & 7 == _VARINT:
            _, position = _decode(file, position, end)
        elif tag & 7 == _DELIMITED:
            length, payload = _decode(file, position, end)
            position = payload + length
        elif tag & 7 in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[tag & 7]
        else:
            raise DecodeError("unknown kind of field")
        if position > end:
            raise DecodeError("it ends in the middle of a field")
        yield _Field(tag >> 3, start, payload, position)
    raise DecodeError(f"more than {_MOST_FIELDS:,} entries")


def _decode(file: Content, position: int, end: int) -> tuple[int, int]:
    number = 0
    for index, byte in enumerate(file[position : min(position + 10, end)]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise DecodeError("it ends in the middle of a number")


def _encode(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
