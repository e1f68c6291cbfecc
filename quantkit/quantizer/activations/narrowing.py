"""Narrows the statistics of tensors to the values that their readers can tell apart.

A hard-swish gives 0 for everything under -3, so its input may clip there for free, and its grid gets finer.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from quantkit.calibration.stats import Stats
from quantkit.calibration.summary import TensorStats
from quantkit.model.arithmetic import Array
from quantkit.model.graph import UNCLAMPED, Kind, Unit
from quantkit.quantizer.job import Job
from quantkit.quantizer.noise import reach

Limits = tuple[Array | float, Array | float]

# Beyond these, the function moves by less than a thousandth.
_FLAT_OUTSIDE = {Kind.SIGMOID: (-10.0, 10.0), Kind.TANH: (-4.0, 4.0)}


def useful_limits(job: Job, stats: Stats) -> dict[str, tuple[Array, Array]]:
    """For each tensor that may clip for free, where: two scalars, or a number for each channel."""
    graph, found = job.graph, {}
    for name in stats.tensors:
        writer = graph.producers.get(name)
        if writer and name not in graph.outputs and job.settings[writer.name].ranges == "mse":
            limits = [_told_apart(job, stats, reader, name) for reader in graph.readers(name)]
            if limits and UNCLAMPED not in [limit for limit in limits if np.isscalar(limit[0])]:
                lows, highs = zip(*limits, strict=True)
                found[name] = np.min(np.broadcast_arrays(*lows), 0), np.max(np.broadcast_arrays(*highs), 0)
    return found


def narrowed(stats: Stats, limits: Mapping[str, tuple[Array, Array]]) -> Stats:
    clipped = {name: _clipped(stats.tensors[name], *ends) for name, ends in limits.items()}
    return dataclasses.replace(stats, tensors={**stats.tensors, **clipped})


def _told_apart(job: Job, stats: Stats, reader: Unit, tensor: str) -> Limits:
    """The values of `tensor` outside which the reader's result stays the same."""
    if reader.kind is Kind.CLAMP:
        return reader.clamp
    others = [name for name in reader.inputs if name != tensor]
    if len(others) != 1 or len(reader.inputs) != 2:
        return _FLAT_OUTSIDE.get(reader.kind, reader.flat_outside)
    gate = job.graph.producers.get(others[0])
    if reader.kind is Kind.MUL and gate and gate.kind is Kind.SIGMOID and gate.inputs == (tensor,):  # SiLU
        return _FLAT_OUTSIDE[Kind.SIGMOID][0], math.inf
    mine, other = (seen and seen.histogram for seen in map(stats.tensors.get, (tensor, others[0])))
    if reader.kind is Kind.ADD and reader.clamp[0] == 0 and reader.keeps_channels and mine and other:
        # Under a Relu, a summand that the other one cannot lift over zero might as well be any lower.
        return (-reach(other), math.inf) if mine.low.shape == other.low.shape else UNCLAMPED
    return UNCLAMPED


def _clipped(seen: TensorStats, low: Array, high: Array) -> TensorStats:
    if not (histogram := seen.histogram):
        return seen
    lows, highs = (np.clip(ends, low, high).astype(np.float32) for ends in (histogram.low, histogram.high))
    half_peaks = np.minimum(histogram.half_peaks, np.maximum(-lows, highs))
    histogram = dataclasses.replace(histogram, low=lows, high=highs, half_peaks=half_peaks)
    return dataclasses.replace(seen, low=float(lows.min()), high=float(highs.max()), histogram=histogram)
