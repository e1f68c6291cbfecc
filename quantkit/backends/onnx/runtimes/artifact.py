"""An ONNX model as a file for the stock runtime."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.backends.onnx.native.storage import Layout
from quantkit.backends.onnx.runtimes.inspection import inspect_model
from quantkit.backends.onnx.runtimes.session import RUNTIME, Session, open_session, session_options
from quantkit.backends.onnx.runtimes.taps import port_qparams, with_taps
from quantkit.model.arithmetic import Array
from quantkit.model.backend import Inspection, Runner
from quantkit.model.graph import Graph
from quantkit.model.signature import Sample


class OnnxArtifact:
    """It keeps `model` and never changes it. `size` is given for a model that already has files."""

    runtime = RUNTIME

    def __init__(
        self, model: ir.Model, *, custom_ops: Sequence[Path] = (), notes: Sequence[str] = (), size: int | None = None
    ) -> None:
        self.model = model
        self.notes = tuple(notes)
        self._custom_ops = tuple(custom_ops)
        self._stored_size = size

    @cached_property
    def size(self) -> int:
        return self._stored_size or Layout(self.model).size()

    def native(self) -> onnx.ModelProto:
        return Layout(self.model).to_proto()

    def write(self, path: Path) -> None:
        """Over 2 GB, the weights go to a second file, named as `path` with ".data" appended."""
        Layout(self.model).write(path)

    @contextmanager
    def open(self, *, threads: int | None = None, taps: Collection[str] = (), plain: bool = False) -> Iterator[Runner]:
        model, outputs_by_tap = with_taps(self.model, taps) if taps else (self.model, {})
        with open_session(model, session_options(threads, plain=plain), self._custom_ops) as session:
            yield _OnnxRunner(session, self.model.graph, outputs_by_tap)

    def inspect(self, graph: Graph, sample: Sample | None) -> Inspection:
        return inspect_model(self.model, graph, sample and _coded(sample, self.model.graph), self._custom_ops)


class _OnnxRunner:
    def __init__(self, session: Session, graph: ir.Graph, outputs_by_tap: Mapping[str, str]) -> None:
        self._session = session
        self._graph = graph
        self._outputs = {value.name or "": port_qparams(value) for value in graph.outputs}
        self._outputs_by_tap = outputs_by_tap

    def run(self, sample: Sample) -> Mapping[str, Array]:
        arrays = self._session.fetch(_coded(sample, self._graph), list(self._outputs))
        return {
            name: qparams.dequantize(arrays[name]) if qparams else arrays[name]
            for name, qparams in self._outputs.items()
        }

    def tap(self, sample: Sample) -> Mapping[str, Array]:
        arrays = self._session.fetch(_coded(sample, self._graph), list(dict.fromkeys(self._outputs_by_tap.values())))
        return {tap: np.asarray(arrays[output], np.float32) for tap, output in self._outputs_by_tap.items()}

    def time(self, sample: Sample) -> float:
        return self._session.time(_coded(sample, self._graph))


def _coded(sample: Sample, graph: ir.Graph) -> Sample:
    """The sample with its float values quantized for the inputs that take integers."""
    feeds = dict(sample.feeds)
    for value in graph.inputs:
        if value.name in feeds and feeds[value.name].dtype.kind == "f" and (qparams := port_qparams(value)):
            feeds[value.name] = qparams.quantize(feeds[value.name])
    return replace(sample, feeds=feeds)
