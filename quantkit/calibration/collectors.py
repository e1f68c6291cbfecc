"""Reduce one tensor's values, sample by sample, in bounded memory."""

import dataclasses

import numpy as np

from quantkit.calibration.calls import CallStats
from quantkit.calibration.histogram import COARSE_PRECISION, FINE_PRECISION, Histogram
from quantkit.calibration.moments import Moments
from quantkit.calibration.patches import Patching, by_channel, draw_rows
from quantkit.calibration.request import Detail
from quantkit.calibration.summary import TensorStats
from quantkit.model.arithmetic import Array

_COUNTED_PER_SAMPLE = 1 << 15  # values; over a hundred samples that shows tails of one in a million
_COUNTED_AT_ONCE = 1 << 18
_MOST_CHANNELS = 1 << 14  # wider tensors, such as a vocabulary's logits, get one histogram
_LARGEST_SQUARABLE = 1e15  # beyond it a float32 covariance overflows


class TensorCollector:
    def __init__(self, detail: Detail, channel_axis: int, *, whole: bool) -> None:
        self._detail, self._channel_axis, self._whole = detail, channel_axis, whole
        self._totals: TensorStats | None = None
        self._histogram: Histogram | None = None
        self._calls: CallStats | None = None
        self._pending: list[tuple[Array, Array, Array, Array]] = []  # the arguments of Histogram.of, by sample
        self._channels = 0

    def add(self, values: Array, real: Array, seed: int) -> None:
        """Takes one sample's `values`, and those of them that are no padding."""
        size = values.size if self._whole else 0
        low, high = self._extremes(real)
        finite = bool(np.isfinite(low).all() and np.isfinite(high).all())
        if not finite:
            kept = np.isfinite(real)
            values = real = np.where(kept, real, real[kept].max() if kept.any() else np.float32(0))
            low, high = self._extremes(real)
        sample = TensorStats.of_sample(float(low.min()), float(high.max()), values=size, finite=finite)
        self._totals = self._totals.merge(sample) if self._totals else sample
        if self._channels not in (0, len(low)):
            self._detail, self._histogram, self._calls, self._pending = Detail.EXTREMES, None, None, []
        self._channels = len(low)
        if self._detail & (Detail.CHANNELS | Detail.FINE):
            rows = self._draw(real, len(low), seed)
            self._count(rows, low, high, seed)
            if Detail.CALLS in self._detail:
                # Padding counts toward a call's extremes, since a dynamic quantizer meets it too.
                ends = (low, high) if values is real else self._extremes(np.nan_to_num(values, posinf=0, neginf=0))
                call = CallStats.of(ends[0][None], ends[1][None], rows)
                self._calls = self._calls.merge(call) if self._calls else call

    def finish(self) -> TensorStats | None:
        self._flush()
        return self._totals and dataclasses.replace(self._totals, histogram=self._histogram, calls=self._calls)

    def _extremes(self, values: Array) -> tuple[Array, Array]:
        channels = by_channel(values, self._channel_axis)
        if Detail.CHANNELS not in self._detail or Detail.FINE in self._detail or channels.shape[1] > _MOST_CHANNELS:
            channels = values.reshape(1, 1, -1)
        return channels.min((0, 2)), channels.max((0, 2))

    def _draw(self, values: Array, channels: int, seed: int) -> Array:
        if channels == 1:
            values = values.reshape(-1, 1)
        count = max(_COUNTED_PER_SAMPLE // channels, 32)
        return draw_rows(values, self._channel_axis, count, np.random.default_rng(seed))

    def _count(self, rows: Array, low: Array, high: Array, seed: int) -> None:
        half_peaks = np.zeros((2, len(low)), np.float32)
        half_peaks[seed % 2] = np.maximum(-low, high)
        self._pending.append((rows, low, high, half_peaks))
        if len(self._pending) * max(rows.size, _COUNTED_PER_SAMPLE // 4) >= _COUNTED_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        rows, lows, highs, halves = zip(*self._pending, strict=True)
        precision, octaves = (FINE_PRECISION, 20) if Detail.FINE in self._detail else (COARSE_PRECISION, 6)
        new = Histogram.of(
            np.concatenate(rows),
            np.min(lows, 0),
            np.max(highs, 0),
            np.max(halves, 0),
            precision=precision,
            octaves=octaves,
        )
        self._histogram, self._pending = self._histogram.merge(new) if self._histogram else new, []


class MomentsCollector:
    def __init__(self, patching: Patching, block: int, patches: int = 64) -> None:
        self._patching, self._block, self._patches = patching, block, patches
        self._moments: Moments | None = None
        self._pending: list[Array] = []
        self._pending_rows = 0

    def add(self, values: Array, seed: int) -> None:
        narrow = self._patching.groups * self._patching.k <= 512  # more patches cost little there
        patches = self._patching.draw(values, max(256 * narrow, self._patches), np.random.default_rng(seed))
        if not max(-patches.min(), patches.max()) < _LARGEST_SQUARABLE:
            patches = patches[:, (np.abs(patches) < _LARGEST_SQUARABLE).all((0, 2))]
        self._pending.append(patches)
        self._pending_rows += patches.shape[1]
        # An update walks the whole covariance, so a wide one waits for more rows.
        if self._pending_rows >= max(self._block // 3, 256):
            self._flush()

    def finish(self) -> Moments | None:
        self._flush()
        return self._moments

    def _flush(self) -> None:
        if self._pending_rows:
            self._moments = Moments.of(np.concatenate(self._pending, 1), self._block, self._moments)
        self._pending, self._pending_rows = [], 0
