"""Makes up calls and tokens that have a tensor's statistics. The noise of dynamic quantizers is predicted on them."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from quantkit.calibration.calls import CallStats
from quantkit.calibration.histogram import Histogram
from quantkit.model.arithmetic import Array

_CALLS, _TOKENS = 32, 256


@dataclass(frozen=True, kw_only=True, eq=False)
class Simulation:
    low: Array  # [calls, channels]: each channel's extremes in a call
    high: Array
    tokens: Array  # [tokens, channels]

    @classmethod
    def of(cls, calls: CallStats, histogram: Histogram) -> Self:
        """Channels are drawn each on its own, but for the size of a token, which all of its channels share."""
        rng = np.random.default_rng(0)
        normal = np.array([NormalDist().inv_cdf((call + 0.5) / _CALLS) for call in range(_CALLS)])
        draws = rng.permuted(np.tile(normal[:, None], len(histogram.low)), axis=0)
        low, high = calls.means[:, None] + calls.deviations[:, None] * draws
        tokens = rng.permuted(histogram.quantiles(_TOKENS), axis=0)
        tokens = tokens[np.argsort(np.abs(tokens).mean(1), kind="stable")]
        drawn_sizes = np.abs(tokens).mean(1, keepdims=True)
        tokens *= calls.token_sizes.quantiles(_TOKENS) / np.where(drawn_sizes > 0, drawn_sizes, 1)
        tokens = np.clip(tokens, np.minimum(histogram.low, 0), np.maximum(histogram.high, 0))
        return cls(low=low, high=high, tokens=tokens)

    def less(self, centre: Array) -> "Simulation":
        return Simulation(low=self.low - centre, high=self.high - centre, tokens=self.tokens - centre)
