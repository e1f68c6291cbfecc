"""Runs models in a child process, which has its own thread pools and oneDNN switch, and can abort alone."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from quantkit.backends.tensorflow.emit.units import TAP
from quantkit.backends.tensorflow.native.library import require
from quantkit.backends.tensorflow.runtimes import serving
from quantkit.backends.worker import Worker
from quantkit.model.arithmetic import Array, QParams
from quantkit.model.signature import Sample

PortQParams = Mapping[tuple[str, str, str], QParams]  # by signature, "inputs" or "outputs", and port
_MAX_SECONDS = 1800  # for one call, XLA's compilation included
_keys = itertools.count()


@dataclass(frozen=True, kw_only=True)
class Process:
    """What a model needs of the process that runs it."""

    onednn: bool = False
    libraries: tuple[Path, ...] = ()

    def worker(self, threads: int | None) -> Worker:
        switches_on = self.onednn and not require("tensorflow.python.util._pywrap_util_port").IsMklEnabled()
        worker = _worker(replace(self, onednn=switches_on), threads)
        worker.call(serving.configure, threads, self.onednn, self.libraries)  # again each time, as it may have died
        return worker


@cache
def _worker(process: Process, threads: int | None) -> Worker:
    return Worker("TensorFlow", _MAX_SECONDS)


@dataclass(frozen=True, kw_only=True)
class ChildRunner:
    worker: Worker
    key: int
    all_qparams: PortQParams
    taps: Sequence[str]

    def run(self, sample: Sample) -> Mapping[str, Array]:
        outputs = {name: values for name, values in self._call(sample, True)[0].items() if not name.startswith(TAP)}
        for name, values in outputs.items():
            if qparams := self.all_qparams.get((sample.signature, "outputs", name)):
                outputs[name] = qparams.dequantize(values)
            elif values.dtype.name == "bfloat16":  # NumPy does not count it among its floats
                outputs[name] = values.astype(np.float32)
        return outputs

    def tap(self, sample: Sample) -> Mapping[str, Array]:
        outputs = self._call(sample, True)[0]
        return {name: outputs[f"{TAP}{index}"] for index, name in enumerate(self.taps) if f"{TAP}{index}" in outputs}

    def time(self, sample: Sample) -> float:
        return self._call(sample, False)[1]

    def _call(self, sample: Sample, outputs: bool) -> tuple[dict[str, Array], float]:
        feeds = {
            name: qparams.quantize(values)
            if (qparams := self.all_qparams.get((sample.signature, "inputs", name)))
            else values
            for name, values in sample.feeds.items()
        }
        return self.worker.call(serving.run, self.key, sample.signature, feeds, outputs)


@contextmanager
def running(
    worker: Worker, key: int, load: Callable[[], None], all_qparams: PortQParams, taps: Sequence[str]
) -> Iterator[ChildRunner]:
    if not worker.call(serving.reopen, key):
        load()
    try:
        yield ChildRunner(worker=worker, key=key, all_qparams=all_qparams, taps=taps)
    finally:
        worker.call(serving.close, key)


def new_key() -> int:
    """The name of one model in the child process."""
    return next(_keys)


def port_notes(all_qparams: PortQParams) -> list[str]:
    return [
        f"The {side[:-1]} {port!r} of {signature!r} is {qparams.type.dtype}: "
        f"value = {qparams.scale:.9g} * (code - {qparams.zero_point})."
        for (signature, side, port), qparams in all_qparams.items()
    ]
