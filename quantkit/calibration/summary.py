"""What calibration knows of one tensor."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from quantkit.calibration.histogram import Histogram
from quantkit.model.arithmetic import Array

RESERVOIR_SAMPLES = 32


@dataclass(frozen=True, kw_only=True, eq=False)
class Reservoir:
    """A close look at the few samples with the least seeds, which are the same however the data is split."""

    seeds: Array  # [n] uint64, rising
    low: Array  # [n, channels]: the extremes that a dynamic quantizer would meet
    high: Array
    rows: Array  # [n, few, channels]

    def merge(self, other: "Reservoir") -> "Reservoir":
        seeds, kept = (part[:RESERVOIR_SAMPLES] for part in np.unique(np.r_[self.seeds, other.seeds], True))
        low, high, rows = (
            np.concatenate(pair)[kept]
            for pair in ((self.low, other.low), (self.high, other.high), (self.rows, other.rows))
        )
        return Reservoir(seeds=seeds, low=low, high=high, rows=rows)

    def admits(self, seed: int) -> bool:
        return len(self.seeds) < RESERVOIR_SAMPLES or seed < int(self.seeds[-1])


@dataclass(frozen=True, kw_only=True, eq=False)
class TensorStats:
    """All figures are of the finite values."""

    samples: int  # those in which it had any
    low: float
    high: float
    low_sum: float  # over the samples
    high_sum: float
    values: int = 0  # how many it held in all; 0 where only its extremes were observed
    finite: bool = True
    histogram: Histogram | None = None
    reservoir: Reservoir | None = None

    @classmethod
    def of_sample(cls, low: float, high: float, *, values: int, finite: bool) -> Self:
        return cls(samples=1, low=low, high=high, low_sum=low, high_sum=high, values=values, finite=finite)

    def merge(self, other: "TensorStats") -> "TensorStats":
        histogram = reservoir = None
        # Where the number of channels changes with the input, figures per channel mean nothing.
        if self.histogram and other.histogram and self.histogram.counts.shape == other.histogram.counts.shape:
            histogram = self.histogram.merge(other.histogram)
        if self.reservoir and other.reservoir and self.reservoir.rows.shape[1:] == other.reservoir.rows.shape[1:]:
            reservoir = self.reservoir.merge(other.reservoir)
        return TensorStats(
            samples=self.samples + other.samples,
            low=min(self.low, other.low),
            high=max(self.high, other.high),
            low_sum=self.low_sum + other.low_sum,
            high_sum=self.high_sum + other.high_sum,
            values=self.values + other.values,
            finite=self.finite and other.finite,
            histogram=histogram,
            reservoir=reservoir,
        )
