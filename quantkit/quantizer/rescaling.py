"""Evens out the channels of activations by moving their sizes into weights: equalization and smoothing."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from quantkit.calibration.stats import Stats
from quantkit.model.arithmetic import Array
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.quantizer.channels import ChannelGroup, absorbs, closed_groups, input_channels, observed_channels
from quantkit.quantizer.job import Choices, Job
from quantkit.quantizer.noise import ChannelProfile, ReaderProfile, dynamic_step, per_row_step
from quantkit.quantizer.placement import ends_in_float, read_as_float

_WIDEST_SPREAD = 256  # between factors, so that a channel that calibration barely woke still has room
# How far the noise must fall to pay for a multiplication at run time. Beside a matrix product it costs less.
_GAIN_FOR_MATMUL, _GAIN_FOR_CONV = 1.15, 2.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Rescaling:
    """Divisors, one for each channel."""

    tensors: dict[str, Array] = field(default_factory=dict)  # stored divided; writers and readers take that in
    entries: dict[str, Array] = field(default_factory=dict)  # by unit: it divides its float input at run time
    exits: dict[str, Array] = field(default_factory=dict)  # by unit: it multiplies its output back at run time

    def of_input(self, unit: Unit, tensor: str) -> Array | None:
        return self.entries.get(unit.name, self.tensors.get(tensor))

    def of_output(self, unit: Unit, tensor: str) -> Array | None:
        return self.exits.get(unit.name, self.tensors.get(tensor))


class Rescaler:
    """Searches the divisors with the least predicted noise. It remembers them between the plans of one search."""

    def __init__(self, job: Job, stats: Stats) -> None:
        self._job, self._stats = job, stats
        self._tensors: dict[str, ChannelProfile] = {}
        self._readers: dict[str, ReaderProfile] = {}
        self._found: dict[Hashable, Array | None] = {}
        self.importance: dict[str, Array] = {}  # by tensor: what a squared error costs in each undivided channel

    def rescale(self, choices: Choices) -> Rescaling:
        job, result = self._job, Rescaling()
        closed = set[str]()
        for group in closed_groups(job, choices, self._stats):
            closed.update(group.channels)
            if (divisors := self._search(group, choices, least_gain=1.02, stored=True)) is not None:
                result.tensors.update({name: divisors[indices] for name, indices in group.channels.items()})
        if job.target.channel_factors and not job.recipe.integer_only:
            for tensor in job.graph.tensors:
                if tensor not in closed and observed_channels(self._stats, tensor) > 1:
                    result.entries.update(self._entries(tensor, choices))
                    result.exits.update(self._exit(tensor, choices))
        return result

    def noise(self, unit: Unit, choices: Choices, rescaling: Rescaling) -> float:
        """The predicted noise of rounding a unit's input and weights, relative to the power of its output."""
        tensor = unit.inputs[0]
        if observed_channels(self._stats, tensor) != input_channels(unit):
            return 0.0
        divisors, reader = rescaling.of_input(unit, tensor), self._reader(unit)
        divisors = np.ones(input_channels(unit)) if divisors is None else divisors
        cost = float((reader.importance * self._tensor(tensor).active) @ divisors**2)
        return self._step(tensor, unit, choices)(divisors) ** 2 / 12 * cost + reader.weight_noise(divisors)

    def _entries(self, tensor: str, choices: Choices) -> dict[str, Array]:
        """Readers of a float tensor can divide it just before they round it."""
        job, count = self._job, observed_channels(self._stats, tensor)
        writer = job.graph.producers.get(tensor)
        if writer and choices[writer.name].mode is Mode.STATIC and not ends_in_float(job, choices, writer):
            return {}
        if tensor in job.graph.inputs and job.recipe.io != "float":
            return {}
        readers = [
            unit
            for unit in job.graph.readers(tensor)
            if absorbs(job, choices, unit, tensor) and input_channels(unit) == count
        ]
        if not readers:
            return {}
        least_gain = _GAIN_FOR_MATMUL if all(unit.kind is Kind.MATMUL for unit in readers) else _GAIN_FOR_CONV
        group = ChannelGroup(channels={tensor: np.arange(count)}, readers=readers)
        divisors = self._search(group, choices, least_gain=least_gain, stored=False)
        return {} if divisors is None else {unit.name: divisors for unit in readers}

    def _exit(self, tensor: str, choices: Choices) -> dict[str, Array]:
        """A kernel that must round its output for float readers can round each channel on its own scale."""
        job = self._job
        writer = job.graph.producers.get(tensor)
        if not writer or choices[writer.name].mode is not Mode.STATIC or ends_in_float(job, choices, writer):
            return {}
        if not (read_as_float(job, choices, writer) and absorbs(job, choices, writer, tensor)):
            return {}
        profile = self._tensor(tensor)
        divisors = self._within_clamp(tensor, _bounded(profile.reach))
        before, after = (profile.static_step(d) ** 2 * (profile.active @ d**2) for d in (divisors**0, divisors))
        return {writer.name: divisors} if after * _GAIN_FOR_CONV < before else {}

    def _search(self, group: ChannelGroup, choices: Choices, *, least_gain: float, stored: bool) -> Array | None:
        """The best divisors, if they cut the noise by `least_gain`. `stored`: the tensors' writers divide."""
        graph = self._job.graph
        written = [
            name for name in group.channels if stored and choices[graph.producers[name].name].mode is Mode.STATIC
        ]
        key = (
            stored,
            *written,
            *((unit.name, choices[unit.name].mode, choices[unit.name].per_row) for unit in group.readers),
        )
        if key not in self._found:
            noise = self._noise_function(group, choices, written)
            may_clip = bool(written) or any(choices[unit.name].mode is Mode.STATIC for unit in group.readers)
            candidates = list(self._candidates(group, may_clip))
            for name, indices in group.channels.items() if stored else ():
                for divisors in candidates if observed_channels(self._stats, name) else ():
                    np.maximum.at(divisors, indices, self._within_clamp(name, divisors[indices]))
            best = min(candidates, key=noise)
            self._found[key] = best if noise(best) * least_gain < noise(np.ones(group.size)) else None
        return self._found[key]

    def _noise_function(
        self, group: ChannelGroup, choices: Choices, written: Sequence[str]
    ) -> Callable[[Array], float]:
        readers = [(self._reader(unit), group.channels[unit.inputs[0]]) for unit in group.readers]
        pooled = sum(np.bincount(indices, reader.importance, group.size) for reader, indices in readers) / len(readers)
        importance: dict[str, Array] = {}
        steps: dict[str, Callable[[Array], float]] = {name: self._tensor(name).static_step for name in written}
        for unit in group.readers:
            name = unit.inputs[0]
            importance[name] = importance.get(name, 0) + self._reader(unit).importance
            if choices[unit.name].mode is not Mode.WEIGHT_ONLY:
                steps.setdefault(name, self._step(name, unit, choices))
        roundings = []
        for name, step in steps.items():
            indices = group.channels[name]
            self.importance[name] = importance.get(name, np.asarray(pooled)[indices])
            roundings.append((step, indices, self.importance[name] * self._tensor(name).active / 12))

        def noise(divisors: Array) -> float:
            activations = sum(step(divisors[at]) ** 2 * (cost @ divisors[at] ** 2) for step, at, cost in roundings)
            return float(activations + sum(reader.weight_noise(divisors[at]) for reader, at in readers))

        return noise

    def _step(self, tensor: str, reader: Unit, choices: Choices) -> Callable[[Array], float]:
        choice, reservoir = choices[reader.name], self._stats.tensors[tensor].reservoir
        if choice.mode is Mode.DYNAMIC and reservoir:
            step = per_row_step if choice.per_row else dynamic_step
            return lambda divisors: step(reservoir, divisors)
        return self._tensor(tensor).static_step

    def _candidates(self, group: ChannelGroup, may_clip: bool) -> Iterator[Array]:
        peaks, weights, deviations = np.zeros((3, group.size))
        for name, indices in group.channels.items():
            if observed_channels(self._stats, name):
                profile = self._tensor(name)
                np.maximum.at(peaks, indices, profile.reach if may_clip else profile.peak)
                np.maximum.at(deviations, indices, np.sqrt(profile.variance))
        for unit in group.readers:
            np.maximum.at(weights, group.channels[unit.inputs[0]], _bounded(self._reader(unit).channel_peaks))
        peaks, weights, deviations = map(_bounded, (peaks, weights, deviations))
        for strength in (0.3, 0.5, 0.7, 0.85, 1.0):
            yield _bounded(peaks**strength)
            yield _bounded(peaks**strength / weights ** (1 - strength))
        # These leave ordinary channels alone and shrink only the outliers.
        for knee in np.percentile(peaks, [50, 90, 99]):
            for strength in (0.5, 0.75, 1.0):
                yield _bounded(np.maximum(peaks, knee) ** strength)
        # These protect the weights of busy channels, which is all that counts where activations stay float.
        for strength in (0.25, 0.5):
            yield _bounded((deviations / weights) ** strength)

    def _within_clamp(self, tensor: str, divisors: Array) -> Array:
        """A Relu6 still cuts at 6 after division, so divisors, which are at most 1, must keep the peaks under it."""
        profile = self._tensor(tensor)
        low, high = self._job.graph.producers[tensor].clamp
        if low > 0 or high < 0:
            return np.ones_like(divisors)
        limit = min(abs(limit) or np.inf for limit in (low, high))
        return np.asarray(np.maximum(divisors, np.minimum(profile.reach / limit, 1)))

    def _tensor(self, name: str) -> ChannelProfile:
        if name not in self._tensors:
            histogram = self._stats.tensors[name].histogram
            assert histogram
            self._tensors[name] = ChannelProfile.of(histogram)
        return self._tensors[name]

    def _reader(self, unit: Unit) -> ReaderProfile:
        if unit.name not in self._readers:
            self._readers[unit.name] = ReaderProfile.of(self._job, unit, self._tensor(unit.inputs[0]).variance)
        return self._readers[unit.name]


def _bounded(values: Array) -> Array:
    """Scaled so that the largest is 1, and none is too small."""
    return np.asarray(np.maximum(values / (values.max() or 1), 1 / _WIDEST_SPREAD))
