"""Takes the float and the quantized network through the same stages, on the same calls."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from quantkit.calibration.padding import padding_marks, real_tokens
from quantkit.calibration.stages import Walk, WholeModel, cut_into_stages
from quantkit.data.trials import opened_if_needed
from quantkit.memory import LARGE_MODEL
from quantkit.model.arithmetic import Array
from quantkit.model.backend import Backend
from quantkit.model.plan import Plan
from quantkit.model.signature import Sample, spread
from quantkit.model.workload import Outputs

_MOST_EPISODES, _MOST_CALLS = 256, 1024
_MOST_TOKENS = 1 << 16
_MOST_FED_BYTES = 1 << 27  # the calls stay in memory
MOST_HELD_BYTES = 1 << 31  # for both networks; past it, the last calls are dropped
_MOST_BYTES_IN_MEMORY = 1 << 28  # of those; a file for each would take as long as the stages do


@dataclass(frozen=True, kw_only=True, eq=False)
class Seen:
    """One call's tensors in one stage."""

    seed: int
    expected: Outputs  # in the float network
    actual: Outputs  # as the quantized one holds them
    real: Array | None  # [batch, length]: the tokens that are no padding


class SideBySide:
    def __init__(self, backend: Backend, samples: Sequence[Sample], wanted: Sequence[Collection[str]]) -> None:
        """`wanted` has the tensors of each stage."""
        self._backend, self._samples = backend, samples
        cut = cut_into_stages(backend, wanted)
        self.is_cut = cut is not None  # or else each stage runs the whole model
        self._stages = cut or [WholeModel(backend, names) for names in wanted]
        room = _MOST_BYTES_IN_MEMORY // 2 if backend.original.size <= LARGE_MODEL else 0
        self._walks = Walk(self._stages, room), Walk(self._stages, room)
        self._marks = padding_marks(backend, samples)

    @cached_property
    def calls(self) -> list[Sample]:
        calls, fed, tokens = list[Sample](), 0, 0
        with opened_if_needed(self._backend.original) as run:
            for episode in _in_turns(spread(self._samples, _MOST_EPISODES)):
                for call in episode.workload.calls(episode, run):
                    calls.append(call)
                    fed += sum(values.nbytes for values in call.feeds.values())
                    if len(calls) == _MOST_CALLS or fed > _MOST_FED_BYTES:
                        return calls
                tokens += _tokens(episode)
                if tokens >= _MOST_TOKENS:
                    break
        return calls

    def stage(self, number: int, plan: Plan) -> Iterator[Seen]:
        """Stages must come in their order. What the quantized one computes is not computed again for a later plan."""
        calls, (floats, rounded) = self.calls, self._walks
        both = zip(calls, floats.through(number, calls, None), rounded.through(number, calls, plan), strict=True)
        for count, (call, expected, actual) in enumerate(both, 1):
            yield Seen(seed=call.seed, expected=expected, actual=actual, real=real_tokens(call, self._marks))
            while floats.bytes + rounded.bytes > MOST_HELD_BYTES and len(calls) > count:
                calls.pop()
                for walk in self._walks:
                    walk.forget(len(calls))

    def close(self) -> None:
        for walk in self._walks:
            walk.close()


def _in_turns(samples: Sequence[Sample]) -> list[Sample]:
    """The signatures take turns, so that each keeps its share where only the first calls are taken."""
    counts: dict[str, int] = {}
    turns = []
    for sample in samples:
        counts[sample.signature] = counts.get(sample.signature, 0) + 1
        turns.append(counts[sample.signature])
    return [samples[index] for index in sorted(range(len(samples)), key=turns.__getitem__)]


def _tokens(episode: Sample) -> int:
    return max((values.size for values in episode.feeds.values() if values.dtype.kind == "i"), default=0)
