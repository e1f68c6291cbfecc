"""Runs a flatbuffer in the stock runtime, in a process of its own: LiteRT aborts on some models."""

import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from quantkit.backends.tflite.load.model_file import ModelFile
from quantkit.backends.tflite.native.program import Entry, Program, Value
from quantkit.backends.tflite.runtimes import litert
from quantkit.backends.worker import Worker
from quantkit.errors import RuntimeRefusal
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Sample

MAX_SECONDS = 600  # for one call of a model

_worker = Worker("LiteRT", MAX_SECONDS)
_keys = itertools.count()


class Session:
    """The `Runner` of this backend. `taps` name outputs of the signatures' bodies."""

    def __init__(self, file: ModelFile, setup: litert.Setup, taps: Collection[str]) -> None:
        self._program, self._setup = file.program, setup
        self._taps = set(taps)

    def run(self, sample: Sample) -> Mapping[str, Array]:
        entry = self._entry(sample)
        outputs = self._program.bodies[entry.body].outputs
        ports = sorted(entry.outputs, key=entry.outputs.__getitem__)
        return dict(zip(ports, self.fetch(sample, [outputs[entry.outputs[name]] for name in ports]), strict=True))

    def tap(self, sample: Sample) -> Mapping[str, Array]:
        tapped = [value for value in self.exposed(sample) if value.name in self._taps]
        return {value.name: values for value, values in zip(tapped, self.fetch(sample, tapped), strict=True)}

    def time(self, sample: Sample) -> float:
        with _naming_custom_ops():
            return _worker.call(litert.seconds, self._setup, self._entry(sample).body, self._feeds(sample))

    def exposed(self, sample: Sample) -> list[Value]:
        """The tensors that can be fetched after a call."""
        body = self._program.bodies[self._entry(sample).body]
        return list(dict.fromkeys(body.inputs + body.outputs))

    def fetch(self, sample: Sample, values: Sequence[Value]) -> list[Array]:
        stored = zip(values, self.fetch_stored(sample, values), strict=True)
        return [value.qparams.dequantize(array) if value.qparams else array for value, array in stored]

    def fetch_stored(self, sample: Sample, whole: Sequence[Value], extremes: Sequence[Value] = ()) -> list[Array]:
        places = ([value.native.index for value in values] for values in (whole, extremes))
        with _naming_custom_ops():
            return _worker.call(litert.run, self._setup, self._entry(sample).body, self._feeds(sample), *places)

    def partitions(self, sample: Sample | None) -> list[tuple[list[int], list[int]]]:
        feeds = self._feeds(sample) if sample and self._entry(sample).body == 0 else {}
        with _naming_custom_ops():
            return _worker.call(litert.partitions, self._setup, feeds)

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
        if len(names) != len(sample.feeds):
            raise RuntimeRefusal(f"The TFLite model takes {names}, not {list(sample.feeds)}. Is it the right file?")
        # Another tool may have renamed the inputs.
        fed = [sample.feeds[name] for name in names] if set(names) == set(sample.feeds) else sample.feeds.values()
        ports = (inputs[entry.inputs[name]] for name in names)
        return {port.native.index: _as_input(port, values) for port, values in zip(ports, fed, strict=True)}


def _as_input(port: Value, values: Array) -> Array:
    if port.qparams and values.dtype.kind == "f":
        return port.qparams.quantize(values)
    return np.char.encode(values.astype(str)) if values.dtype.kind in "UT" else values


@contextmanager
def open_session(
    file: ModelFile, *, threads: int | None = None, plain: bool = False, taps: Collection[str] = ()
) -> Iterator[Session]:
    setup = litert.Setup(
        key=next(_keys),
        path=str(file.path),
        threads=threads or os.cpu_count() or 1,
        plain=plain,
        stateful=_has_state(file.program),
    )
    _worker.call(litert.load, setup)
    try:
        yield Session(file, setup, taps)
    finally:
        _worker.call(litert.close, setup)


def _has_state(program: Program) -> bool:
    return any(node.op == "VAR_HANDLE" or any(value.is_variable for value in node.operands) for node in program.nodes())


@contextmanager
def _naming_custom_ops() -> Iterator[None]:
    try:
        yield
    except RuntimeRefusal as refusal:
        if found := re.search(r"unresolved custom op: (\S+?)\.|\((Flex\w+)\)", str(refusal)):
            raise RuntimeRefusal(
                f"Stock LiteRT lacks the custom operator {found[1] or found[2]}, so the model cannot be run. Export it "
                "with builtin operators, or cut it before that one: quantkit.load(path, outputs=), or --outputs."
            ) from refusal
        raise
