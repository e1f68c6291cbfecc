"""Searches the divisors, one for each channel of a group, that give the least predicted noise."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.stats import Stats
from quantkit.calibration.summary import Reservoir
from quantkit.model.arithmetic import Array
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.quantizer.equalize.groups import ChannelGroup, observed_channels
from quantkit.quantizer.job import Choice, Choices, Job
from quantkit.quantizer.noise import ChannelProfile, ReaderProfile, dynamic_step, per_token_step

Step = Callable[[Array], float]  # from a tensor's divisors to the step that it is rounded with

_WIDEST_SPREAD = 256  # between divisors
_GAIN_FOR_CENTRING = 1.1  # how far the noise must fall to pay for an addition at run time


@dataclass(frozen=True, kw_only=True, eq=False)
class ChannelScaling:
    channel_scales: Array
    centred: bool  # the readers first subtract `ChannelScaleSearch.centre`
    gain: float  # the noise before, over the noise after


class ChannelScaleSearch:
    """It remembers what it found, for the many plans of one search."""

    def __init__(self, job: Job, stats: Stats) -> None:
        self._job, self._stats = job, stats
        self._tensors: dict[str, ChannelProfile] = {}
        self._readers: dict[str, ReaderProfile] = {}
        self._found: dict[Hashable, ChannelScaling] = {}
        self.importance: dict[str, Array] = {}  # by tensor: what a squared error costs in each undivided channel

    def for_group(self, group: ChannelGroup, choices: Choices, *, stored: bool) -> ChannelScaling:
        """`stored`: the tensors' writers divide, not their readers."""
        producers = self._job.graph.producers
        written = [name for name in group.channels if stored and choices[producers[name].name].mode is Mode.STATIC]
        modes = [(unit.name, choices[unit.name].mode, choices[unit.name].per_token) for unit in group.readers]
        key = (stored, *written, *modes)
        if key not in self._found:
            self._found[key] = self._search(group, choices, written, stored)
        return self._found[key]

    def for_float_readers(self, tensor: str) -> ChannelScaling:
        """Float readers feel an error in any channel alike, and have no weights that could suffer."""
        profile = self._tensor(tensor)
        channel_scales = self._within_clamp(tensor, _bounded(profile.reach))
        before, after = (
            profile.static_step(d) ** 2 * (profile.active @ d**2) for d in (channel_scales**0, channel_scales)
        )
        return ChannelScaling(channel_scales=channel_scales, centred=False, gain=before / after if after else 1)

    def centre(self, tensor: str) -> Array:
        """The middle of each channel's usual range."""
        reservoir = self._stats.tensors[tensor].reservoir
        assert reservoir
        return np.asarray((reservoir.low + reservoir.high).mean(0) / 2)

    def reservoir(self, tensor: str, centred: bool) -> Reservoir | None:
        kept = self._stats.tensors[tensor].reservoir
        if not (kept and centred):
            return kept
        centre = self.centre(tensor)
        return dataclasses.replace(kept, low=kept.low - centre, high=kept.high - centre, rows=kept.rows - centre)

    def noise(self, unit: Unit, choice: Choice, channel_scales: Array, centred: bool) -> float:
        """The predicted noise of rounding a unit's input and weights, relative to the power of its output."""
        reader, tensor = self._reader(unit), unit.inputs[0]
        cost = float((reader.importance * self._active(tensor, centred)) @ channel_scales**2)
        return self._step(tensor, choice, centred)(channel_scales) ** 2 / 12 * cost + reader.weight_noise(
            channel_scales
        )

    def _search(self, group: ChannelGroup, choices: Choices, written: Sequence[str], stored: bool) -> ChannelScaling:
        can_centre = not written and all(
            choices[unit.name].mode is Mode.DYNAMIC
            and self._job.kernel(unit).centring
            and self._stats.tensors[unit.inputs[0]].reservoir
            for unit in group.readers
        )
        results: list[tuple[float, Array, bool]] = []
        for centred in (False, True)[: 1 + can_centre]:
            noise = self._noise_function(group, choices, written, centred)
            candidates = [np.ones(group.size), *self._candidates(group, choices, bool(written), centred)]
            for name, indices in group.channels.items() if stored else ():
                for channel_scales in candidates if observed_channels(self._stats, name) else ():
                    np.maximum.at(channel_scales, indices, self._within_clamp(name, channel_scales[indices]))
            noises = [noise(channel_scales) * (_GAIN_FOR_CENTRING if centred else 1) for channel_scales in candidates]
            results += zip(noises, candidates, [centred] * len(noises), strict=True)
        least, channel_scales, centred = min(results, key=lambda result: result[0])
        return ChannelScaling(
            channel_scales=channel_scales, centred=centred, gain=results[0][0] / least if least else 1
        )

    def _noise_function(
        self, group: ChannelGroup, choices: Choices, written: Sequence[str], centred: bool
    ) -> Callable[[Array], float]:
        readers = [(self._reader(unit), group.channels[unit.inputs[0]]) for unit in group.readers]
        # A tensor that no weights read directly, such as a summand, reaches the group's readers all the same.
        pooled = np.mean([np.bincount(indices, reader.importance, group.size) for reader, indices in readers], 0)
        importance: dict[str, Array] = {}
        steps: dict[str, Step] = {name: self._tensor(name).static_step for name in written}
        for unit in group.readers:
            name = unit.inputs[0]
            importance[name] = importance.get(name, 0) + self._reader(unit).importance
            if choices[unit.name].mode is not Mode.WEIGHT_ONLY:
                steps.setdefault(name, self._step(name, choices[unit.name], centred))
        roundings = []
        for name, step in steps.items():
            indices = group.channels[name]
            self.importance[name] = importance.get(name, pooled[indices])
            roundings.append((step, indices, self.importance[name] * self._active(name, centred) / 12))

        def noise(channel_scales: Array) -> float:
            activations = sum(
                step(channel_scales[at]) ** 2 * (cost @ channel_scales[at] ** 2) for step, at, cost in roundings
            )
            return float(activations + sum(reader.weight_noise(channel_scales[at]) for reader, at in readers))

        return noise

    def _active(self, tensor: str, centred: bool) -> Array | float:
        return 1.0 if centred else self._tensor(tensor).active

    def _step(self, tensor: str, choice: Choice, centred: bool) -> Step:
        if choice.mode is Mode.DYNAMIC and (reservoir := self.reservoir(tensor, centred)):
            step = per_token_step if choice.per_token else dynamic_step
            return lambda channel_scales: step(reservoir, channel_scales)
        return self._tensor(tensor).static_step

    def _candidates(self, group: ChannelGroup, choices: Choices, is_written: bool, centred: bool) -> Iterator[Array]:
        peaks, weights, deviations = np.zeros((3, group.size))
        may_clip = is_written or any(choices[unit.name].mode is Mode.STATIC for unit in group.readers)
        for name, indices in group.channels.items():
            if observed_channels(self._stats, name):
                profile = self._tensor(name)
                centre = self.centre(name) if centred and self._stats.tensors[name].reservoir else 0
                peak = np.maximum(centre - profile.low, profile.high - centre)
                np.maximum.at(peaks, indices, profile.reach if may_clip else peak)
                np.maximum.at(deviations, indices, np.sqrt(profile.variance))
        for unit in group.readers:
            np.maximum.at(weights, group.channels[unit.inputs[0]], _bounded(self._reader(unit).channel_sizes))
        peaks, weights, deviations = map(_bounded, (peaks, weights, deviations))
        if any(unit.kind is not Kind.MATMUL for unit in group.readers):
            yield from (_bounded(peaks**strength) for strength in (0.3, 0.5, 0.7, 0.85))
        for strength in (0.3, 0.5, 0.6, 0.7, 0.85, 1.0):
            yield _bounded(peaks**strength / weights ** (1 - strength))
        # These leave ordinary channels alone and shrink only the outliers.
        median, *high_knees = np.percentile(peaks, [50, 90, 99])
        for strength in (0.5, 0.75, 1.0):
            yield _bounded(np.maximum(peaks, median) ** strength / weights ** (1 - strength))
            yield from (_bounded(np.maximum(peaks, knee) ** strength) for knee in high_knees)
        # These protect the weights of busy channels, which is all that counts where activations stay float.
        for strength in (0.25, 0.5):
            yield _bounded((deviations / weights) ** strength)

    def _within_clamp(self, tensor: str, channel_scales: Array) -> Array:
        """A Relu6 still cuts at 6 after division, so divisors, which are at most 1, must keep the channels under it."""
        low, high = self._job.graph.producers[tensor].clamp
        if low > 0 or high < 0:
            return np.ones_like(channel_scales)
        limit = min(abs(limit) or np.inf for limit in (low, high))
        return np.asarray(np.maximum(channel_scales, np.minimum(self._tensor(tensor).reach / limit, 1)))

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
