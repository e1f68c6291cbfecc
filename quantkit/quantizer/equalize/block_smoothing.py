"""SmoothQuant for weights in blocks, where the best channel scales have a closed form.

A block's step follows the size of its values. So the noise of rounding either side of a product grows as
sum(x² / s²) * sum(w² * s²) over a block's channels, which is least at s = (x² / w²) ** (1/4).
"""

from collections.abc import Callable

import numpy as np

from quantkit.calibration.patches import Patching
from quantkit.calibration.stats import Stats
from quantkit.model.arithmetic import Array, IntType
from quantkit.model.graph import Unit
from quantkit.quantizer.equalize.groups import ChannelGroup
from quantkit.quantizer.job import Job
from quantkit.quantizer.noise import ChannelProfile


def block_smoothing(
    job: Job, stats: Stats, group: ChannelGroup, profile_of: Callable[[str], ChannelProfile]
) -> tuple[Array, float]:
    """The scales, at most 1, and the predicted noise without them over that with them."""
    tuning = job.tuning
    inputs, weights = np.zeros(group.size), np.zeros(group.size)
    for unit in group.readers:
        assert unit.weights
        indices, matrix = group.channels[unit.inputs[0]], unit.weights.read()[0]
        power = _input_power(stats, unit, profile_of(unit.inputs[0]))
        if len(job.sharers[unit.weights.key]) > 1:  # a tied table's lookups feel an error in any channel alike
            power = power + tuning.lookup_damping * np.median(power)
        np.maximum.at(inputs, indices, power)
        weights += np.bincount(indices, np.einsum("ok,ok->k", matrix, matrix), group.size)
    inputs, weights = _floored(inputs, tuning.least_channel_power), _floored(weights, tuning.least_channel_power)
    has_4_bits = any(job.stored_type(unit) is IntType.I4 for unit in group.readers)
    scales = (inputs / weights) ** (tuning.int4_smoothing if has_4_bits else tuning.int8_smoothing)
    scales = np.maximum(scales / scales.max(), 1 / tuning.widest_channel_spread)
    starts = np.arange(0, group.size, job.block_size(group.readers[0]))

    def noise(scales: Array) -> float:
        return float(np.add.reduceat(inputs / scales**2, starts) @ np.add.reduceat(weights * scales**2, starts))

    return scales, noise(np.ones_like(scales)) / noise(scales)


def _input_power(stats: Stats, unit: Unit, profile: ChannelProfile) -> Array:
    """Each channel's mean square; its variance where the recipe gathers no moments."""
    moments = stats.moments.get(Patching.of(unit).key)
    squares = moments.squares if moments else None
    if not moments or squares is None:
        return profile.variance
    spread = squares[0] / moments.count
    return np.asarray(np.where(profile.quiet, profile.variance, spread) + moments.mean[0] ** 2)


def _floored(powers: Array, share: float) -> Array:
    """A channel that was all but silent in the samples may wake up."""
    live = powers[powers > 0]
    return np.maximum(powers, share * np.median(live)) if live.size else np.ones_like(powers)
