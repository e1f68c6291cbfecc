"""Narrows the statistics of tensors to the values that their readers can tell apart.

A hard-swish gives 0 for everything under -3, so its input may clip there for free, and its step gets finer.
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


def useful_limits(job: Job, stats: Stats) -> dict[str, tuple[Array, Array]]:
    """For each tensor that may clip for free, where: two scalars, or a number for each channel."""
    graph = job.graph
    found: dict[str, tuple[Array, Array]] = {}
    if not job.tuning.narrow_ranges:
        return found
    for name in stats.tensors:
        writer = graph.producers.get(name)
        if not writer or writer.lstm or graph.is_exposed(name) or job.settings[writer.name].ranges != "mse":
            continue
        limits = [_told_apart(job, stats, reader, name) for reader in graph.readers(name)]
        if limits and not any(map(_is_unlimited, limits)):
            lows, highs = zip(*limits, strict=True)
            found[name] = np.min(np.broadcast_arrays(*lows), 0), np.max(np.broadcast_arrays(*highs), 0)
    return found


def narrowed(stats: Stats, limits: Mapping[str, tuple[Array, Array]]) -> Stats:
    clipped = {name: _clipped(stats.tensors[name], *ends) for name, ends in limits.items()}
    return dataclasses.replace(stats, tensors={**stats.tensors, **clipped})


def _told_apart(job: Job, stats: Stats, reader: Unit, tensor: str) -> Limits:
    """The values of `tensor` outside which the reader's result stays the same."""
    tuning = job.tuning
    if reader.kind is Kind.CLAMP:
        return reader.clamp
    if reader.kind is Kind.SIGMOID:
        return -tuning.sigmoid_reach, tuning.sigmoid_reach
    if reader.kind is Kind.TANH:
        return -tuning.tanh_reach, tuning.tanh_reach
    others = [name for name in reader.inputs if name != tensor]
    if len(others) != 1 or len(reader.inputs) != 2:
        return reader.flat_outside
    gate = job.graph.producers.get(others[0])
    if reader.kind is Kind.MUL and gate and gate.kind is Kind.SIGMOID and gate.inputs == (tensor,):  # SiLU
        return -tuning.sigmoid_reach, math.inf
    if reader.kind is Kind.ADD and reader.clamp[0] == 0 and reader.keeps_channels and others[0] in stats.tensors:
        # Under a Relu, a summand that the other one cannot lift over zero might as well be any lower.
        mine, other = stats.tensors[tensor].histogram, stats.tensors[others[0]].histogram
        if mine and other and mine.low.shape == other.low.shape:
            return -reach(other, tuning), math.inf
    return UNCLAMPED


def _is_unlimited(limits: Limits) -> bool:
    return np.isscalar(limits[0]) and limits == UNCLAMPED


def _clipped(seen: TensorStats, low: Array, high: Array) -> TensorStats:
    histogram = seen.histogram
    if not histogram:
        return seen
    lows = np.clip(histogram.low, low, high).astype(np.float32)
    highs = np.clip(histogram.high, low, high).astype(np.float32)
    half_peaks = np.minimum(histogram.half_peaks, np.maximum(-lows, highs))
    histogram = dataclasses.replace(histogram, low=lows, high=highs, half_peaks=half_peaks)
    return dataclasses.replace(seen, low=float(lows.min()), high=float(highs.max()), histogram=histogram)
