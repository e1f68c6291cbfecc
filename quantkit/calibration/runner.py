"""Streams samples through a backend's aggregators."""

import math
import operator
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, Never

from tqdm import tqdm

from quantkit.calibration.collectors import Drawn, MomentsCollector, TensorCollector
from quantkit.calibration.padding import padding_marks, real_tokens, without_padding
from quantkit.calibration.patches import Patching
from quantkit.calibration.request import StatsRequest
from quantkit.calibration.stages import Walk, cut_into_stages
from quantkit.calibration.stats import Stats
from quantkit.calibration.summary import TensorStats
from quantkit.data.spool import count_calls
from quantkit.data.trials import opened_if_needed
from quantkit.memory import LARGE_MODEL, Shelf
from quantkit.model.arithmetic import Array
from quantkit.model.backend import Backend
from quantkit.model.graph import Graph
from quantkit.model.lanes import is_reentrant, lanes_for_calls
from quantkit.model.signature import Sample
from quantkit.model.workload import Outputs, Run
from quantkit.threads import for_each, in_order, sharing_cores

_CALLS_AT_ONCE = 32  # whose activations between two stages are on disk
_WEIGHTS_IN_A_STAGE = 1 << 23


class _Kept(NamedTuple):
    """Of one call."""

    tensors: Mapping[str, Drawn]
    patches: Mapping[Patching, Array]


class _Collectors:
    def __init__(self, backend: Backend, samples: Sequence[Sample], request: StatsRequest) -> None:
        self._whole, self._meets_padding = set(request.whole), request.meets_padding
        self._marks = padding_marks(backend, samples) if self._whole else {}
        self.tensors = {
            name: TensorCollector(detail, request.channel_axes[name], whole=name in self._whole)
            for name, detail in request.tensors.items()
        }
        self.moments = {
            patching: MomentsCollector(patching, block, request.patches) for patching, block in request.moments.items()
        }

    def draw(self, call: Sample, observed: Outputs) -> _Kept:
        """It changes nothing, so it can run in any thread."""
        seen = {name: values for name, values in observed.items() if values.size}
        mask = real_tokens(call, self._marks)
        real = {name: without_padding(values, mask) if name in self._whole else values for name, values in seen.items()}
        met = seen if self._meets_padding else real
        wanted = seen.keys() & self.tensors.keys()
        return _Kept(
            {name: self.tensors[name].draw(seen[name], real[name], met[name], call.seed) for name in wanted},
            {
                patching: collector.draw((seen if patching.window else real)[patching.tensor], call.seed)
                for patching, collector in self.moments.items()
                if patching.tensor in seen
            },
        )

    def add(self, kept: _Kept, lanes: int) -> None:
        due = [self.moments[key].flush for key, patches in kept.patches.items() if self.moments[key].add(patches)]
        due += [self.tensors[name].flush for name, drawn in kept.tensors.items() if self.tensors[name].add(drawn)]
        for_each(operator.call, due, min(lanes, len(due)))


def gather(backend: Backend, samples: Sequence[Sample], request: StatsRequest, progress: bool) -> Stats:
    count, hidden = count_calls(samples), None if progress else True
    if not (request.tensors or request.moments):
        return Stats(digest=backend.digest, samples=count)
    collectors = _Collectors(backend, samples, request)
    tensors, moments, lanes = collectors.tensors, collectors.moments, lanes_for_calls(backend, samples)
    bar = tqdm(desc="Calibrating", total=count, unit="sample", leave=False, disable=hidden)
    with bar, opened_if_needed(backend.original) as run:
        calls = _calls(samples, run)
        with closing(_observed(backend, request, calls, collectors.draw, lanes, bar)) as parts:
            for kept in parts:
                collectors.add(kept, lanes)
    for_each(MomentsCollector.flush, moments.values(), lanes)
    shelf = Shelf(backend.original.size)
    tensor_stats = {name: _on(shelf, tensors.pop(name).finish()) for name in request.tensors}
    shelf.make_room()
    moment_stats = {patching.key: collector.finish() for patching, collector in moments.items()}
    return Stats(
        digest=backend.digest,
        samples=count,
        tensors={name: found for name, found in tensor_stats.items() if found},
        moments={key: found for key, found in moment_stats.items() if found},
    )


def _on(shelf: Shelf, found: TensorStats | None) -> TensorStats | None:
    if not (found and found.histogram):
        return found
    return replace(found, histogram=replace(found.histogram, counts=shelf.kept(found.histogram.counts)))


def _observed(
    backend: Backend,
    request: StatsRequest,
    calls: Iterator[tuple[Sample, bool]],
    draw: Callable[[Sample, Outputs], _Kept],
    lanes: int,
    bar: "tqdm[Never]",
) -> Generator[_Kept, None, None]:
    """What is drawn from each call. A large model's tensors come a stage at a time, for several calls in turn."""
    wanted = _by_stage(backend.graph, {*request.whole, *request.extremes})
    stages = cut_into_stages(backend, wanted) if backend.original.size > LARGE_MODEL else None
    if stages is None:
        yield from _of_whole_model(backend, request, _counted(calls, bar), draw, lanes)
        return
    while batch := list(islice(calls, _CALLS_AT_ONCE)):
        own, counted, start = [call for call, _ in batch], sum(is_counted for _, is_counted in batch), bar.n
        with closing(Walk(stages)) as walk:
            for number, names in enumerate(wanted):
                for call, given in zip(own, walk.through(number, own, None), strict=True):
                    yield draw(call, {name: given[name] for name in names if name in given})
                bar.update(start + counted * (number + 1) // len(wanted) - bar.n)


def _of_whole_model(
    backend: Backend,
    request: StatsRequest,
    calls: Iterator[Sample],
    draw: Callable[[Sample, Outputs], _Kept],
    lanes: int,
) -> Iterator[_Kept]:
    """Two calls on a core each are quicker than one after the other on both, where the runtime can take them so."""
    at_once = lanes if is_reentrant(backend.original) else 1
    with ExitStack() as stack:
        with sharing_cores(at_once):
            observe = stack.enter_context(backend.observe(request.whole, request.extremes))
        if at_once > 1:
            yield from in_order(lambda call: draw(call, observe(call)), calls, lanes)
        else:
            yield from in_order(lambda seen: draw(*seen), ((call, observe(call)) for call in calls), lanes)


def _counted(calls: Iterator[tuple[Sample, bool]], bar: "tqdm[Never]") -> Iterator[Sample]:
    for call, is_counted in calls:
        yield call
        bar.update(is_counted)


def _calls(episodes: Sequence[Sample], run: Run) -> Iterator[tuple[Sample, bool]]:
    """Each with whether the data gives it. A decoder adds its own."""
    for episode in episodes:
        for number, call in enumerate(episode.workload.calls(episode, run)):
            yield call, number <= len(episode.later)


def _by_stage(graph: Graph, names: set[str]) -> list[set[str]]:
    """In running order."""
    wanted, weights = [names - graph.producers.keys()], 0
    for unit in graph.units:
        if weights > _WEIGHTS_IN_A_STAGE:
            wanted, weights = [*wanted, set()], 0
        wanted[-1].update(names.intersection(unit.outputs))
        weights += math.prod(unit.weights.shape) if unit.weights else 0
    return list(filter(None, wanted))
