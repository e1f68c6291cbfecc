"""Looks at the inner tensors of both models, one model at a time, and keeps a bounded part of each."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.model.arithmetic import Array
from quantkit.model.backend import Artifact, Backend
from quantkit.model.fidelity import decibels
from quantkit.model.graph import Graph
from quantkit.model.signature import Sample

_MOST_TAPPED = 48_000_000  # values that one call hands out
_MOST_KEPT = 2_000_000  # values over all tensors and samples
_FEWEST_PICKS = 256
_SENTINEL = 1e30  # masks hold such values in place of infinity
_STRIDE = 2_654_435_761  # a prime, so that the picks meet all channels and positions


@dataclass(frozen=True, kw_only=True, eq=False)
class Probe:
    """Values of one tensor, in the float model's units."""

    size: int  # of the whole tensor, on the first sample
    expected: Array
    actual: Array | None  # None where the quantized model does not show it
    divisors: Array  # by which the quantized model divides each of these values
    extremes: Array  # [2, channels]: the least and the greatest of all its values, after that division

    @property
    def sqnr_db(self) -> float | None:
        if self.actual is None or not self.expected.any():
            return None
        error = self.expected.astype(np.float64) - np.nan_to_num(self.actual)
        return decibels(float(np.square(self.expected, dtype=np.float64).sum()), float(np.square(error).sum()))


@dataclass(frozen=True, eq=False)
class _Picks:
    """Some places in one tensor on one sample."""

    shape: tuple[int, ...]
    places: Array
    expected: Array
    divisors: Array
    extremes: Array


def probe(
    backend: Backend,
    quantized: Artifact,
    samples: Sequence[Sample],
    sizes: Mapping[str, int],
    divisors: Mapping[str, Array],
) -> dict[str, Probe]:
    graph = backend.graph
    names = _worth_tapping(graph, sizes)
    if not names or not samples:
        return {}
    count = max(_FEWEST_PICKS, _MOST_KEPT // (len(names) * len(samples)))
    with backend.observe(names, ()) as observe:
        picked = [dict(_pick_all(observe(sample), graph, divisors, count)) for sample in samples]
    # The model's inputs carry no noise: that of their own grid belongs to their readers.
    with quantized.open(taps=[name for name in names if name in graph.producers]) as runner:
        found = [_same_places(runner.tap(sample), picks) for sample, picks in zip(samples, picked, strict=True)]
    parts = defaultdict(list)
    for picks, actual in zip(picked, found, strict=True):
        for name, part in picks.items():
            parts[name].append((part, actual.get(name)))
    return {name: _joined(pairs) for name, pairs in parts.items()}


def _worth_tapping(graph: Graph, sizes: Mapping[str, int]) -> list[str]:
    """All that fit the budget. The outputs of units with weights come first, and small ones before large ones."""
    weighted = {name for unit in graph.units if unit.weights for name in unit.outputs}
    names = [name for name in (*graph.inputs, *graph.producers) if not graph.tensors[name].nested]
    chosen, total = [], 0
    for name in sorted(dict.fromkeys(names), key=lambda name: (name not in weighted, sizes[name])):
        if total + sizes[name] <= _MOST_TAPPED:
            chosen.append(name)
            total += sizes[name]
    return chosen


def _pick_all(
    tensors: Mapping[str, Array], graph: Graph, divisors: Mapping[str, Array], count: int
) -> Iterator[tuple[str, _Picks]]:
    for name, values in tensors.items():
        if not values.size:
            continue
        axis = graph.tensors[name].channel_axis % max(values.ndim, 1)
        channels, inner = math.prod(values.shape[axis : axis + 1]), math.prod(values.shape[axis + 1 :])
        places = np.arange(min(count, values.size)) * _STRIDE % values.size
        places = places[np.abs(np.take(values, places)) < _SENTINEL]
        per_channel = np.asarray(divisors.get(name, np.ones(channels)), np.float32)
        grouped = values.reshape(-1, channels, inner)
        extremes = np.stack([grouped.min((0, 2)), grouped.max((0, 2))]) / per_channel
        extremes[~(np.abs(extremes) < _SENTINEL)] = 0
        picked_divisors = per_channel[places // inner % channels] if name in divisors else np.ones(1, np.float32)
        yield name, _Picks(values.shape, places, np.take(values, places), picked_divisors, extremes)


def _same_places(tensors: Mapping[str, Array], picks: Mapping[str, _Picks]) -> dict[str, Array]:
    return {
        name: np.take(values, picks[name].places) * picks[name].divisors
        for name, values in tensors.items()
        if name in picks and values.shape == picks[name].shape
    }


def _joined(pairs: Sequence[tuple[_Picks, Array | None]]) -> Probe:
    parts = [part for part, _ in pairs]
    actual = [values for _, values in pairs if values is not None]
    extremes = np.concatenate([part.extremes for part in parts if part.extremes.shape == parts[0].extremes.shape])
    return Probe(
        size=math.prod(parts[0].shape),
        expected=np.concatenate([part.expected for part in parts]),
        actual=np.concatenate(actual) if len(actual) == len(parts) else None,
        divisors=np.concatenate([np.broadcast_to(part.divisors, part.expected.shape) for part in parts]),
        extremes=np.stack([extremes.min(0), extremes.max(0)]),
    )
