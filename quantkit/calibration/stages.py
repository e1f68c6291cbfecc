"""Runs a model a few layers at a time. What a later stage reads is held for it, on disk where it is much."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit.model.arithmetic import Array
from quantkit.model.backend import Backend, Stage, Staged, StageRun
from quantkit.model.plan import Plan
from quantkit.model.signature import Sample
from quantkit.model.workload import Outputs
from quantkit.scratch import Scratch


def cut_into_stages(backend: Backend, wanted: Sequence[Collection[str]]) -> Sequence[Stage] | None:
    """One stage for each set of tensors, or None where the backend cannot cut this graph."""
    return backend.stages(wanted) if isinstance(backend, Staged) else None


@dataclass(frozen=True, eq=False)
class WholeModel:
    """The stage that any backend has: it runs all of the model, with taps."""

    backend: Backend
    wanted: Collection[str]
    reads: frozenset[str] = frozenset()

    @contextmanager
    def open(self, plan: Plan | None) -> Iterator[StageRun]:
        if plan is None:
            with self.backend.observe(self.wanted, ()) as observe:
                yield lambda call, held: observe(call)
        else:
            with self.backend.emit(plan).open(taps=self.wanted) as runner:
                yield lambda call, held: runner.tap(call)


class Walk:
    """One network's way through the stages, in their order."""

    def __init__(self, stages: Sequence[Stage], room: int = 0) -> None:
        """It keeps up to `room` bytes in memory."""
        self._stages, self._scratch, self._room = stages, Scratch(), room
        self._last_read = {name: number for number, stage in enumerate(stages) for name in stage.reads}
        self._numbers = {name: number for number, name in enumerate(self._last_read)}  # names are the user's text
        self._held: dict[tuple[int, str], int] = {}  # the bytes, by call and tensor
        self._in_memory: dict[tuple[int, str], Array] = {}
        self.bytes = 0  # of all that it holds

    def through(self, number: int, calls: Sequence[Sample], plan: Plan | None) -> Iterator[Outputs]:
        """What the stage gives for each call. The last `calls` may go meanwhile, once they are forgotten."""
        stage = self._stages[number]
        with stage.open(plan) as run:
            for index, call in enumerate(calls):
                held = {name: self._read(index, name) for name in stage.reads if (index, name) in self._held}
                given = run(call, held)
                for name in held:
                    if self._last_read[name] == number:
                        self._drop(index, name)
                for name, values in given.items():
                    if self._last_read.get(name, 0) > number and name not in held:
                        self._hold(index, name, values)
                yield given

    def forget(self, call: int) -> None:
        for name in [name for index, name in self._held if index == call]:
            self._drop(call, name)

    def close(self) -> None:
        self._in_memory.clear()
        self._scratch.remove()

    def _path(self, call: int, name: str) -> Path:
        return self._scratch.path / f"{call}-{self._numbers[name]}.npy"

    def _hold(self, call: int, name: str, values: Array) -> None:
        if values.nbytes <= self._room:
            self._in_memory[call, name] = values.copy()  # the runtime's own array would keep all its session's memory
            self._room -= values.nbytes
        else:
            np.save(self._path(call, name), values)
        self._held[call, name] = values.nbytes
        self.bytes += values.nbytes

    def _read(self, call: int, name: str) -> Array:
        kept = self._in_memory.get((call, name))
        return np.load(self._path(call, name)) if kept is None else kept

    def _drop(self, call: int, name: str) -> None:
        size = self._held.pop((call, name))
        self.bytes -= size
        if self._in_memory.pop((call, name), None) is None:
            self._path(call, name).unlink()
        else:
            self._room += size
