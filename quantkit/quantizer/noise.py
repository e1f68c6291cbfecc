"""Predicts the rounding noise of a unit from statistics, without running anything."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from quantkit.calibration.histogram import Histogram
from quantkit.calibration.summary import Reservoir
from quantkit.model.arithmetic import Array, IntType
from quantkit.model.graph import Unit
from quantkit.quantizer.equalize.groups import input_channels
from quantkit.quantizer.job import Job

_SAMPLED_WEIGHTS = 1 << 18
GPTQ_NOISE_SHARE = 0.4  # of the weights' rounding noise that compensated rounding leaves
_LOOKUP_SHARE = 0.1  # how much an error in a tied table counts in its lookups, against the same in the output layer
_PAIRED_STEP = 1.25  # how much bounded pairs widen a step
# A row is never scaled up by more than this against the typical one, so that a flat row cannot set the shared range.
TOKEN_FLOOR = 0.25


@dataclass(frozen=True, kw_only=True, eq=False)
class ChannelProfile:
    """A tensor's channels; each array is [channels]."""

    low: Array
    high: Array
    reach: Array  # the magnitude to allow for on new data
    variance: Array
    active: Array  # the share of values that are not zero, and so get rounded

    @classmethod
    def of(cls, histogram: Histogram) -> Self:
        centres, counts = histogram.bins()
        shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        mean = (centres * shares).sum(1, keepdims=True)
        return cls(
            low=histogram.low.astype(np.float64),
            high=histogram.high.astype(np.float64),
            reach=reach(histogram),
            variance=((centres - mean) ** 2 * shares).sum(1),
            active=(shares * (centres != 0)).sum(1),
        )

    def static_step(self, channel_scales: Array) -> float:
        return float((self.high / channel_scales).max(initial=0) - (self.low / channel_scales).min(initial=0)) / 255


def reach(histogram: Histogram) -> Array:
    """A channel that seldom fires may go far beyond the peak that calibration saw, and a fixed range would clip it.

    So each channel gets the largest peak of any channel that, on half of the samples, looked no larger than it does.
    """
    seemed, peaks = histogram.half_peaks.min(0), histogram.half_peaks.max(0).astype(np.float64)
    order = np.argsort(seemed)
    return np.asarray(np.maximum.accumulate(peaks[order])[np.searchsorted(seemed[order], peaks, "right") - 1])


def dynamic_step(reservoir: Reservoir, channel_scales: Array) -> float:
    """The root mean square of the step that a quantizer picks for each sample."""
    spans = np.maximum((reservoir.high / channel_scales).max(1), 0) - np.minimum(
        (reservoir.low / channel_scales).min(1), 0
    )
    return float(np.sqrt(np.mean(spans**2))) / 255


def token_floor(reservoir: Reservoir, channel_scales: Array) -> float:
    """The least magnitude that a row is divided by."""
    return max(TOKEN_FLOOR * float(np.median(np.abs(reservoir.rows / channel_scales).max(-1))), 1e-12)


def per_token_step(reservoir: Reservoir, channel_scales: Array) -> float:
    """The same where each row is first divided by its own peak."""
    rows = reservoir.rows / channel_scales
    peaks = np.maximum(np.abs(rows).max(-1, keepdims=True), token_floor(reservoir, channel_scales))
    span = np.maximum((rows / peaks).max(), 0) - np.minimum((rows / peaks).min(), 0)
    return float(span * np.sqrt(np.mean(peaks**2))) / 255


@dataclass(frozen=True, kw_only=True, eq=False)
class ReaderProfile:
    """What errors in a unit's input channels and in its weights cost, relative to the power of its output."""

    importance: Array  # [channels]: the cost of a unit of squared error in each
    peaks: Array  # [groups, some rows, channels of a group]: the largest weight over the window
    exposure: Array  # [groups, channels of a group]: the cost of a unit of squared error in one of those weights
    levels: float  # from zero to the largest weight
    block_size: int | None

    @classmethod
    def of(cls, job: Job, unit: Unit, variance: Array) -> Self:
        assert unit.weights
        settings, (groups, out, k) = job.settings[unit.name], unit.weights.shape
        rows = unit.weights.read()[:, :: max(groups * out * k // _SAMPLED_WEIGHTS, 1)]
        weights = np.abs(rows, order="C").reshape(groups, rows.shape[1], -1, input_channels(unit) // groups)
        power = np.einsum("gotc,gotc->gc", weights, weights, dtype=np.float64).ravel()
        signal = float(power @ variance) or 1.0
        exposure = variance * (weights.shape[2] / signal)
        exposure *= GPTQ_NOISE_SHARE if settings.rounding == "compensated" else 1
        if len(job.sharers[unit.weights.key]) > 1:  # a tied table hands the same errors to its lookups
            exposure += _LOOKUP_SHARE / (power.sum() or 1.0)
        type = job.weight_type(unit)
        paired = settings.bounded_pairs and job.kernel(unit).saturates and type.bits == 8
        return cls(
            importance=power / signal,
            peaks=weights.max(2),
            exposure=exposure.reshape(groups, -1),
            levels=(type.high - type.middle) / (_PAIRED_STEP if paired else 1),
            block_size=settings.block_size if type is IntType.I4 else None,
        )

    @property
    def channel_sizes(self) -> Array:
        return np.asarray(np.sqrt(np.square(self.peaks).mean(1)).ravel())

    def weight_noise(self, channel_scales: Array) -> float:
        channel_scales, channels = channel_scales.reshape(self.exposure.shape), self.exposure.shape[-1]
        starts = np.arange(0, channels, self.block_size or channels)
        steps = np.maximum.reduceat(self.peaks * channel_scales[:, None].astype(np.float32), starts, -1) / self.levels
        exposure = np.add.reduceat(self.exposure / channel_scales**2, starts, -1)
        return float(np.einsum("gob,gob,gb->", steps, steps, exposure)) / 12
