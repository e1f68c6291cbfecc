"""Makes up calls and tokens that have a tensor's statistics. The noise of dynamic quantizers is predicted on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from quantkit.calibration.calls import CallStats
from quantkit.calibration.histogram import Histogram
from quantkit.model.arithmetic import Array

_MOST_CALLS, _TOKENS = 128, 256


@dataclass(frozen=True, kw_only=True, eq=False)
class Simulation:
    low: Array  # [calls, channels]: each channel's extremes in a call
    high: Array
    tokens: Array  # [tokens, channels]

    @classmethod
    def of(cls, calls: CallStats, histogram: Histogram) -> Self:
        """Channels are drawn each on its own, but for the size of a token, which all of its channels share."""
        rng = np.random.default_rng(0)
        ends = _ends_of_calls(calls, np.stack([histogram.low, histogram.high]))
        low, high = rng.permuted(ends, axis=1)
        tokens = rng.permuted(histogram.quantiles(_TOKENS), axis=0)
        tokens = tokens[np.argsort(np.abs(tokens).mean(1), kind="stable")]
        drawn_sizes = np.abs(tokens).mean(1, keepdims=True)
        tokens *= calls.token_sizes.quantiles(_TOKENS) / np.where(drawn_sizes > 0, drawn_sizes, 1)
        tokens = np.clip(tokens, np.minimum(histogram.low, 0), np.maximum(histogram.high, 0))
        return cls(low=low, high=high, tokens=tokens)

    @classmethod
    def of_real(cls, calls: Sequence[Array]) -> Self:
        """From the [tokens, channels] of a few calls. A token's channels peak together, which no statistic tells."""
        tokens = np.concatenate(calls)
        low, high = (np.stack([end(each, 0) for each in calls]) for end in (np.min, np.max))
        return cls(low=low, high=high, tokens=tokens[:: -(-len(tokens) // _TOKENS)].copy())

    def less(self, centre: Array) -> "Simulation":
        return Simulation(low=self.low - centre, high=self.high - centre, tokens=self.tokens - centre)


def _ends_of_calls(calls: CallStats, peaks: Array) -> Array:
    """[2, calls, channels]: each channel's lows and highs. One call has the `peaks`, and the others are normal.

    A channel that seldom fires is far from normal, and its rare peak sets the step for all others in that call.
    """
    others = min(calls.count, _MOST_CALLS) - 1
    if not others:
        return peaks[:, None]
    mean = (calls.sums - peaks) / (calls.count - 1)
    variance = (calls.square_sums - np.square(peaks, dtype=np.float64)) / (calls.count - 1) - mean**2
    normal = np.array([NormalDist().inv_cdf((call + 0.5) / others) for call in range(others)])
    usual = mean[:, None] + np.sqrt(np.maximum(variance, 0))[:, None] * normal[:, None]
    return np.concatenate([np.clip(usual, peaks[0], peaks[1]), peaks[:, None]], 1, dtype=np.float32)
