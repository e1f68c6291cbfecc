"""Runs a flatbuffer in the stock runtime, in a process of its own: LiteRT aborts on some models."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from quantkit.backends.tflite.load.model_file import ModelFile
from quantkit.backends.tflite.ports import port_changes
from quantkit.backends.tflite.program import Entry, Program, Value
from quantkit.backends.tflite.runtimes import litert
from quantkit.backends.tflite.runtimes.seeding import is_seeded
from quantkit.backends.worker import Worker
from quantkit.errors import RuntimeRefusal
from quantkit.model.arithmetic import Array
from quantkit.model.ports import PortQParams, dequantize_outputs, quantize_inputs
from quantkit.model.randomness import Seeds
from quantkit.model.signature import Sample
from quantkit.model.work import Dims
from quantkit.threads import cores

MAX_SECONDS = 600  # for one call of a model

worker = Worker("LiteRT", MAX_SECONDS)
_keys = itertools.count()


class Calls(ABC):
    """A `Runner`, short of the runtime. `taps` name outputs of the signatures' bodies."""

    def __init__(self, program: Program, taps: Collection[str]) -> None:
        self._program = program
        self._taps = set(taps)
        self._changes = {entry.name: port_changes(program, entry) for entry in program.entries}

    def run(self, sample: Sample) -> Mapping[str, Array]:
        entry = self._entry(sample)
        outputs = self._program.bodies[entry.body].outputs
        names = sorted(entry.outputs, key=entry.outputs.__getitem__)
        return self._changes[entry.name].join(
            self._fetch(sample, {name: outputs[entry.outputs[name]] for name in names})
        )

    def tap(self, sample: Sample) -> Mapping[str, Array]:
        return self._fetch(sample, {value.name: value for value in self.exposed(sample) if value.name in self._taps})

    def exposed(self, sample: Sample) -> list[Value]:
        """The tensors that can be fetched after a call."""
        body = self._program.bodies[self._entry(sample).body]
        return list(dict.fromkeys(body.inputs + body.outputs))

    @abstractmethod
    def fetch_stored(self, sample: Sample, whole: Sequence[Value], extremes: Sequence[Value] = ()) -> list[Array]: ...

    def _fetch(self, sample: Sample, ports: Mapping[str, Value]) -> dict[str, Array]:
        stored = self.fetch_stored(sample, list(ports.values()))
        return dequantize_outputs(dict(zip(ports, stored, strict=True)), _qparams_of(ports))

    def _entry(self, sample: Sample) -> Entry:
        entries = self._program.entries
        for entry in entries:
            if entry.name == sample.signature or len(entries) == 1:
                return entry
        raise RuntimeRefusal(f"The TFLite model has no signature {sample.signature!r}. Is it the right file?")

    def _feeds(self, sample: Sample) -> dict[int, Array]:
        entry = self._entry(sample)
        inputs = self._program.bodies[entry.body].inputs
        names = sorted(entry.inputs, key=entry.inputs.__getitem__)
        if set(names) != set(sample.feeds):
            raise RuntimeRefusal(f"The TFLite model takes {names}, not {list(sample.feeds)}. Is it the right file?")
        ports = {name: inputs[entry.inputs[name]] for name in names}
        feeds = quantize_inputs(self._changes[entry.name].as_pixels(sample.feeds), _qparams_of(ports))
        return {port.native.index: _text_as_bytes(feeds[name]) for name, port in ports.items()}


class Session(Calls):
    """In LiteRT."""

    def __init__(self, file: ModelFile, setup: litert.Setup, taps: Collection[str]) -> None:
        super().__init__(file.program, taps)
        self._setup = setup
        self._seeds = Seeds()

    def time(self, sample: Sample) -> float:
        with _naming_custom_ops():
            return worker.call(litert.seconds, self._setup, self._entry(sample).body, self._feeds(sample))

    def fetch_stored(self, sample: Sample, whole: Sequence[Value], extremes: Sequence[Value] = ()) -> list[Array]:
        body = self._entry(sample).body
        feeds, seed = self._feeds(sample), None if sample.follows else self._seeds.of(sample)
        with _naming_custom_ops():
            return worker.call(litert.run, self._setup, body, feeds, _indices(whole), _indices(extremes), seed)

    def partitions(self, sample: Sample | None) -> list[tuple[list[int], list[int]]]:
        feeds = self._feeds(sample) if sample and self._entry(sample).body == 0 else {}
        with _naming_custom_ops():
            return worker.call(litert.partitions, self._setup, feeds)

    def dims_with(self, body: int, inputs: Mapping[Value, Dims], values: Sequence[Value]) -> dict[Value, Dims] | None:
        """The dimensions that these values get from inputs of these, or None if the runtime refuses them."""
        resized = {value.native.index: dims for value, dims in inputs.items()}
        try:
            found = worker.call(litert.dims_with, self._setup, body, resized, _indices(values))
        except RuntimeRefusal:
            worker.call(litert.close, self._setup)  # some of its tensors are resized already
            return None
        return dict(zip(values, found, strict=True))

    def dims_after(self, sample: Sample, wanted: Collection[Value]) -> dict[Value, Dims]:
        """The dimensions of these values in a call. XNNPACK keeps its own, so the session must be plain."""
        bodies = enumerate(self._program.bodies)
        places = {v: (index, v.native.index) for index, body in bodies for v in body.values() if v in wanted}
        found = self.dims_at(sample, list(places.values()))
        return {value: dims for value, dims in zip(places, found, strict=True) if len(dims) == len(value.dims)}

    def dims_at(self, sample: Sample, places: Sequence[tuple[int, int]]) -> list[tuple[int, ...]]:
        """The same for tensors that are given by their body and their index."""
        with _naming_custom_ops():
            return worker.call(litert.dims_after, self._setup, self._entry(sample).body, self._feeds(sample), places)

    def takes_as_stored(self, sample: Sample) -> bool:
        """Whether the sample has the dimensions that the file's inputs were allocated with."""
        feeds = self._feeds(sample)
        return all(feeds[v.native.index].shape == v.dims for v in self._program.bodies[self._entry(sample).body].inputs)


def _indices(values: Sequence[Value]) -> list[int]:
    return [value.native.index for value in values]


def _qparams_of(ports: Mapping[str, Value]) -> PortQParams:
    return {name: port.qparams for name, port in ports.items() if port.qparams}


def _text_as_bytes(values: Array) -> Array:
    return np.char.encode(values.astype(str)) if values.dtype.kind in "UT" else values


@contextmanager
def open_session(
    file: ModelFile, *, threads: int | None = None, plain: bool = False, taps: Collection[str] = ()
) -> Iterator[Session]:
    setup = litert.Setup(
        key=next(_keys),
        path=str(file.path),
        threads=threads or cores(),
        plain=plain,
        stateful=has_state(file.program),
        seeded=is_seeded(file.program),
    )
    worker.call(litert.load, setup)
    try:
        yield Session(file, setup, taps)
    finally:
        worker.call(litert.close, setup)


def has_state(program: Program) -> bool:
    return any(node.op == "VAR_HANDLE" or any(value.is_variable for value in node.operands) for node in program.nodes())


@contextmanager
def _naming_custom_ops() -> Iterator[None]:
    try:
        yield
    except RuntimeRefusal as refusal:
        found = re.search(r"unresolved custom op: (\S+?)\.|\((Flex\w+)\)", str(refusal))
        if found:
            raise RuntimeRefusal(
                f"Stock LiteRT lacks the custom operator {found[1] or found[2]}, so the model cannot be run. Export it "
                "with builtin operators, or cut it before that one: quantkit.load(path, outputs=), or --outputs."
            ) from refusal
        raise
