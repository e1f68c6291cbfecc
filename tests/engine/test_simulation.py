"""The calls that are made up from sums predict the step that the real calls would get."""

import numpy as np
import pytest

from quantkit.calibration.calls import CallStats
from quantkit.calibration.histogram import COARSE_PRECISION, Histogram
from quantkit.quantizer.noise import dynamic_step
from quantkit.quantizer.simulation import Simulation


def simulated(values):
    """`values` is [calls, tokens, channels]."""
    tokens = values.reshape(-1, values.shape[-1])
    peaks = np.abs(tokens).max(0)
    histogram = Histogram.of(
        tokens, tokens.min(0), tokens.max(0), np.stack([peaks, peaks]), precision=COARSE_PRECISION, octaves=20
    )
    return Simulation.of(CallStats.of(values.min(1), values.max(1), tokens), histogram)


def real_step(values):
    return np.sqrt(np.mean(np.ptp(values, axis=(1, 2)) ** 2)) / 255


@pytest.mark.parametrize("rare_peak", [0, 30, 300])
def test_the_predicted_step_is_the_real_one_also_where_a_channel_seldom_fires(rare_peak):
    values = np.random.default_rng(0).normal(size=(64, 32, 16)).astype(np.float32)
    values[5, 7, 3] += rare_peak
    assert dynamic_step(simulated(values), np.ones(16)) == pytest.approx(real_step(values), rel=0.05)


def test_a_single_call_is_simulated_as_it_was():
    values = np.random.default_rng(0).normal(size=(1, 32, 16)).astype(np.float32)
    assert dynamic_step(simulated(values), np.ones(16)) == pytest.approx(real_step(values))
