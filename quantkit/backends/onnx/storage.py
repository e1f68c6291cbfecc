"""Keeps weights on disk: tensors that are read on demand, and writers that stream one tensor at a time."""

import hashlib
import io
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.backends.onnx import wire
from quantkit.errors import ModelError
from quantkit.files import weights_name
from quantkit.model.arithmetic import Array

LARGE_BYTES = 4096  # smaller tensors, such as shapes and scales, stay inside the graph
MOST_FILE_BYTES = 2**31 - 2**20  # a protobuf's limit, less some room
MAP_OUTPUTS = "map_outputs"  # in a graph's `meta`: the declared types, by name, that onnx_ir cannot hold
TRAINED_SCALES = "trained_scales"  # in the `meta` of weights from QAT: a like tensor, with the scale of each weight
ALIGNMENT = 64
_MOST_CHANGES = 8
_CHUNK_BYTES = 1 << 22

Place = tuple[str, int]  # of a tensor: its file, from the graph's folder, and its offset there


class DataFile:
    """A file of weights. It stays open, so that they can still be read after it is moved, replaced or deleted."""

    def __init__(self, file: BinaryIO, label: str) -> None:
        self._file = file
        self._label = label
        self._lock = threading.Lock()
        self._stamp = self._current_stamp()
        weakref.finalize(self, file.close)

    def read(self, offset: int, length: int) -> Array:
        """A copy, not a mapping: it is aligned, and its memory goes back as soon as the caller drops it."""
        data = np.empty(length, np.uint8)
        with self._lock:
            self._file.seek(offset)
            count = self._file.readinto(data)  # type: ignore[attr-defined]
        if count != length or self._current_stamp() != self._stamp:
            raise ModelError(f"{self._label} was overwritten while quantkit was using it. Run again.")
        return data

    def _current_stamp(self) -> tuple[int, int] | None:
        if isinstance(self._file, io.BytesIO):
            return None
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


class StoredTensor(ir.LazyTensor):
    """A tensor in a `DataFile`."""

    def __init__(self, file: DataFile, offset: int, dtype: ir.DataType, shape: ir.Shape) -> None:
        length = -(-dtype.bitwidth * int(np.prod(shape.numpy(), dtype=object)) // 8)

        def read() -> ir.TensorProtocol:
            data = file.read(offset, length)
            if dtype.bitwidth < 8:
                return ir.PackedTensor(data, dtype, shape=shape)
            return ir.Tensor(data.view(dtype.numpy()).reshape(shape.numpy()), dtype)

        super().__init__(read, dtype, shape)
        self._file = file
        self._offset = offset

    def chunks(self) -> Iterator[memoryview]:
        for start in range(0, self.nbytes, _CHUNK_BYTES):
            yield self._file.read(self._offset + start, min(_CHUNK_BYTES, self.nbytes - start)).data


def computed(compute: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int]) -> ir.TensorProtocol:
    """A tensor derived from others. A large one is computed whenever it is read, so that no copy is held."""

    def read() -> ir.TensorProtocol:
        return ir.Tensor(np.asarray(compute(), dtype.numpy()), dtype)

    lazy = ir.LazyTensor(read, dtype, ir.Shape(shape))
    return lazy if is_large(lazy) else read()


def derived(
    source: ir.TensorProtocol, change: Callable[[Array], Array], dtype: ir.DataType, shape: Sequence[int]
) -> ir.TensorProtocol:
    """`computed` from one tensor, which may be derived itself. A long chain of changes is cut short by a copy."""
    tensor = computed(lambda: change(source.numpy()), dtype, shape)
    changes = source.meta.get("changes", 0) + 1
    if changes > _MOST_CHANGES:
        tensor, changes = ir.Tensor(tensor.numpy(), dtype), 0
    tensor.meta["changes"] = changes
    if TRAINED_SCALES in source.meta:
        tensor.meta[TRAINED_SCALES] = derived(source.meta[TRAINED_SCALES], change, dtype, shape)
    return tensor


def is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= LARGE_BYTES


def chunks(tensor: ir.TensorProtocol) -> Iterator[bytes | memoryview]:
    """The tensor's raw data, with as little copying as its kind allows."""
    if isinstance(tensor, StoredTensor):
        yield from tensor.chunks()
    elif tensor.dtype.bitwidth < 8:
        yield tensor.tobytes()
    else:
        yield np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def digest_of(tensor: ir.TensorProtocol) -> object:
    """Of its raw data."""
    if "digest" not in tensor.meta:  # a search emits many plans
        digest = hashlib.sha256()
        for chunk in chunks(tensor):
            digest.update(chunk)
        tensor.meta["digest"] = digest.digest()
    return tensor.meta["digest"]


def root_cause(error: BaseException) -> str:
    """onnx_ir wraps an error once for each level of the model."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition("\n")[0][:300].rstrip(".")


def graphs_of(model: ir.Model) -> list[ir.Graph]:
    """The main graph and all bodies in it, outer ones first."""
    return [model.graph, *model.graph.subgraphs()]


def graph_protos(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [*model.functions, model.graph]
    while pending:
        graph = pending.pop()
        yield graph
        for node in graph.node:
            for attribute in node.attribute:
                pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """The inputs, the initializers and the nodes' outputs of one graph, without those of its bodies."""
    values = [*graph.inputs, *graph.initializers.values()]
    for node in graph:
        values += node.outputs
    return values


class Layout:
    """A model as a small protobuf without inner type annotations, and its large tensors. It writes either form."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model.clone()
        self._large: list[tuple[ir.Value, ir.TensorProtocol]] = []
        for graph in graphs_of(self._model):
            for value in values_of(graph):
                if not (value.is_graph_input() or value.is_graph_output()):
                    value.type = value.shape = None
            for value in graph.initializers.values():
                tensor = value.const_value
                assert tensor is not None
                if is_large(tensor):
                    self._large.append((value, tensor))
                elif isinstance(tensor, ir.ExternalTensor):  # its place would mean nothing beside the new file
                    (value.const_value,) = ir.external_data.convert_tensors_from_external([tensor])
                elif tensor.name != value.name:  # serializing would rename the tensor, which others share
                    value.const_value = ir.serde.deserialize_tensor(ir.serde.serialize_tensor(tensor))

    @property
    def tensors(self) -> list[ir.TensorProtocol]:
        return [tensor for _, tensor in self._large]

    def skeleton(self, location: str) -> onnx.ModelProto:
        """The model with its large tensors as external data in the file `location`."""
        return self.placed([(location, offset) for offset in self._offsets()])

    def placed(self, places: Sequence[Place]) -> onnx.ModelProto:
        """The model with each of its `tensors` as external data at its place."""
        for (value, tensor), (location, offset) in zip(self._large, places, strict=False):
            value.const_value = ir.ExternalTensor(
                location,
                offset,
                tensor.nbytes,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=value.name or "",
            )
        return self._serialize()

    def _write_split(self, path: Path) -> None:
        """Writes the graph to `path`, and the large tensors beside it, under a name that tells their content."""
        data_path = path.with_name(path.name + ".data")
        with data_path.open("wb") as file:
            for tensor, offset in zip(self.tensors, self._offsets(), strict=False):
                file.write(bytes(offset - file.tell()))
                file.writelines(chunks(tensor))
        with data_path.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        data_path = data_path.rename(path.with_name(weights_name(path, digest)))
        path.write_bytes(self.skeleton(data_path.name).SerializeToString(deterministic=True))

    def write(self, path: Path) -> None:
        """Writes one file if the model fits into one."""
        pieces = self._pieces()
        if pieces is None:
            self._write_split(path)
            return
        with path.open("wb") as file:
            for piece in pieces:
                file.writelines([piece] if isinstance(piece, bytes) else chunks(piece))

    def size(self) -> int:
        pieces = self._pieces()
        if pieces is None:
            return int(self.skeleton("model.onnx.data").ByteSize()) + self._offsets()[-1]
        return _length(pieces)

    def to_proto(self) -> onnx.ModelProto:
        for value, tensor in self._large:
            value.const_value = _alias(tensor)
        return self._serialize()

    def _serialize(self) -> onnx.ModelProto:
        try:
            proto = ir.serde.serialize_model(self._model)
        except ir.serde.SerdeError as error:
            raise ModelError(f"The model cannot be written: {root_cause(error)}") from error
        declared = self._model.graph.meta.get(MAP_OUTPUTS, {})
        for output in proto.graph.output:
            if output.name in declared:
                output.type.CopyFrom(declared[output.name])
        return proto

    def _offsets(self) -> list[int]:
        """Where each large tensor starts, and where the last one ends."""
        offsets = []
        end = 0
        for tensor in self.tensors:
            offsets.append(end + -end % ALIGNMENT)
            end = offsets[-1] + tensor.nbytes
        return [*offsets, end]

    def _pieces(self) -> list[bytes | ir.TensorProtocol] | None:
        """The single file as protobuf framing with the main graph's large tensors in between; None if too long."""
        if self._offsets()[-1] > MOST_FILE_BYTES:
            return None
        streamed: dict[str | None, ir.TensorProtocol] = {}
        for value, tensor in self._large:
            if value.graph is self._model.graph:
                streamed[value.name] = tensor
                value.const_value = ir.tensor([0])
            else:
                value.const_value = _alias(tensor)
        proto = self._serialize()
        weights: list[bytes | ir.TensorProtocol] = []
        for initializer in proto.graph.initializer:
            large = streamed.get(initializer.name)
            if large is None:
                body = initializer.SerializeToString()
                weights.append(wire.header(wire.INITIALIZER, len(body)) + body)
            else:
                head = onnx.TensorProto(name=initializer.name, data_type=large.dtype, dims=large.shape.numpy())
                body = head.SerializeToString() + wire.header(wire.RAW_DATA, large.nbytes)
                weights += [wire.header(wire.INITIALIZER, len(body) + large.nbytes) + body, large]
        proto.graph.ClearField("initializer")
        graph = [proto.graph.SerializeToString(deterministic=True), *weights]
        proto.ClearField("graph")
        pieces = [proto.SerializeToString(deterministic=True), wire.header(wire.GRAPH, _length(graph)), *graph]
        return pieces if _length(pieces) <= MOST_FILE_BYTES else None


def _alias(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The same values under a name of their own."""
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()))


def _length(pieces: Sequence[bytes | ir.TensorProtocol]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)
