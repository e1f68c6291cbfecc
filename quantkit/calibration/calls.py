"""What a quantizer that measures its range at run time would meet, kept as sums and counts."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from quantkit.calibration.histogram import COARSE_PRECISION, Histogram
from quantkit.model.arithmetic import Array

_SIZE_OCTAVES = 20


@dataclass(frozen=True, kw_only=True, eq=False)
class CallStats:
    count: int  # of calls
    # Over the calls, of each channel's least and greatest value in a call. Both are [2, channels] float64.
    sums: Array
    square_sums: Array
    token_sizes: Histogram  # one channel: the mean magnitude of each token, a row of the tensor

    @classmethod
    def of(cls, lows: Array, highs: Array, tokens: Array) -> Self:
        """`lows` and `highs` are [calls, channels], and `tokens` is [some, channels]."""
        ends = np.stack([lows, highs]).astype(np.float64)
        sizes = np.abs(tokens).mean(1, keepdims=True, dtype=np.float64).astype(np.float32)
        least, most = sizes.min(0), sizes.max(0)
        histogram = Histogram.of(
            sizes, least, most, np.stack([most, most]), precision=COARSE_PRECISION, octaves=_SIZE_OCTAVES
        )
        return cls(count=len(lows), sums=ends.sum(1), square_sums=np.square(ends).sum(1), token_sizes=histogram)

    def merge(self, other: "CallStats") -> "CallStats":
        return CallStats(
            count=self.count + other.count,
            sums=self.sums + other.sums,
            square_sums=self.square_sums + other.square_sums,
            token_sizes=self.token_sizes.merge(other.token_sizes),
        )

    @property
    def means(self) -> Array:
        return np.asarray(self.sums / self.count)
