"""Streams samples through a backend's aggregators."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Never

from tqdm import tqdm

from quantkit.calibration.collectors import MomentsCollector, TensorCollector
from quantkit.calibration.padding import padding_marks, real_tokens, without_padding
from quantkit.calibration.request import StatsRequest
from quantkit.calibration.stages import Walk, cut_into_stages
from quantkit.calibration.stats import Stats
from quantkit.calibration.summary import TensorStats
from quantkit.data.spool import count_calls
from quantkit.data.trials import opened_if_needed
from quantkit.memory import LARGE_MODEL, Shelf
from quantkit.model.backend import Backend
from quantkit.model.graph import Graph
from quantkit.model.signature import Sample
from quantkit.model.workload import Outputs, Run

_CALLS_AT_ONCE = 32  # whose activations between two stages are on disk
_WEIGHTS_IN_A_STAGE = 1 << 23


def gather(backend: Backend, samples: Sequence[Sample], request: StatsRequest, progress: bool) -> Stats:
    count, hidden = count_calls(samples), None if progress else True
    if not (request.tensors or request.moments):
        return Stats(digest=backend.digest, samples=count)
    whole = set(request.whole)
    tensors = {
        name: TensorCollector(detail, request.channel_axes[name], whole=name in whole)
        for name, detail in request.tensors.items()
    }
    moments = {
        patching: MomentsCollector(patching, block, request.patches) for patching, block in request.moments.items()
    }
    marks = padding_marks(backend, samples) if whole else {}
    bar = tqdm(desc="Calibrating", total=count, unit="sample", leave=False, disable=hidden)
    with (
        bar,
        opened_if_needed(backend.original) as run,
        closing(_observed(backend, request, samples, run, bar)) as parts,
    ):
        for sample, part in parts:
            seen = {name: values for name, values in part.items() if values.size}
            mask = real_tokens(sample, marks)
            real = {name: without_padding(values, mask) if name in whole else values for name, values in seen.items()}
            for name in seen.keys() & tensors.keys():
                tensors[name].add(seen[name], real[name], sample.seed)
            for patching, collector in moments.items():
                if patching.tensor in seen:
                    collector.add((seen if patching.window else real)[patching.tensor], sample.seed)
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
    backend: Backend, request: StatsRequest, episodes: Sequence[Sample], run: Run, bar: "tqdm[Never]"
) -> Generator[tuple[Sample, Outputs], None, None]:
    """Each call with its tensors. Those of a large model come a stage at a time, for several calls in turn."""
    calls = _calls(episodes, run)
    wanted = _by_stage(backend.graph, {*request.whole, *request.extremes})
    stages = cut_into_stages(backend, wanted) if backend.original.size > LARGE_MODEL else None
    if stages is None:
        with backend.observe(request.whole, request.extremes) as observe:
            for call, is_counted in calls:
                yield call, observe(call)
                bar.update(is_counted)
        return
    while batch := list(islice(calls, _CALLS_AT_ONCE)):
        own, counted, start = [call for call, _ in batch], sum(is_counted for _, is_counted in batch), bar.n
        with closing(Walk(stages)) as walk:
            for number, names in enumerate(wanted):
                for call, given in zip(own, walk.through(number, own, None), strict=True):
                    yield call, {name: given[name] for name in names if name in given}
                bar.update(start + counted * (number + 1) // len(wanted) - bar.n)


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
