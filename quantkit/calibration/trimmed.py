"""Fits stored statistics, which hold all of a model's channels and pixels, to its trimmed graph."""

import math
from dataclasses import replace

import numpy as np

from quantkit.calibration.patches import Patching
from quantkit.calibration.renaming import renamed_for
from quantkit.calibration.request import StatsRequest
from quantkit.calibration.stats import Stats
from quantkit.calibration.summary import TensorStats
from quantkit.calibration.taking import moments_taken, tensor_taken
from quantkit.model.arithmetic import Array
from quantkit.model.graph import Graph, Kind
from quantkit.model.trimming import Trimming


def trimmed_for(graph: Graph, request: StatsRequest, stats: Stats, trimming: Trimming) -> Stats:
    """The figures of all pixels stand for those of the ones that remain."""
    units = {unit.name: unit for unit in trimming.whole.units}
    layers = [unit for unit in graph.units if unit.kind in (Kind.CONV, Kind.DEPTHWISE, Kind.MATMUL)]
    former = {Patching.of(unit): Patching.of(units[unit.name]) for unit in layers}
    of_whole = replace(
        request,
        tensors={trimming.subsampled.get(name, name): detail for name, detail in request.tensors.items()},
        moments={former.get(patching, patching): block for patching, block in request.moments.items()},
    )
    stats = renamed_for(trimming.whole, of_whole, stats)
    tensors = dict(stats.tensors)
    for name in tensors.keys() & trimming.channels.keys():
        found = trimming.whole.tensors[name]
        width = (found.shape or ())[found.channel_axis] or 1
        tensors[name] = _with_channels(tensors[name], trimming.channels[name], width)
    tensors |= {name: tensors[source] for name, source in trimming.subsampled.items() if source in tensors}
    for name, strides in trimming.strides.items():
        if name in tensors:
            tensors[name] = replace(tensors[name], values=tensors[name].values // math.prod(strides))
    moments = {}
    for patching in request.moments:
        old = former.get(patching, patching)
        if old.key not in stats.moments:
            continue
        seen, channels = stats.moments[old.key], trimming.channels.get(patching.tensor)
        if channels is not None and old.groups > 1:
            seen = replace(seen, mean=seen.mean[channels], hessian=tuple(block[channels] for block in seen.hessian))
        elif channels is not None:
            cells = math.prod(old.window.size) if old.window else 1
            seen = moments_taken(seen, np.arange(old.k).reshape(cells, -1)[:, channels].ravel())
        moments[patching.key] = seen
    return replace(stats, tensors=tensors, moments=moments, anchors={})


def _with_channels(seen: TensorStats, channels: Array, width: int) -> TensorStats:
    """Without figures for each channel, the range stays that of them all."""
    seen = replace(tensor_taken(seen, channels), values=seen.values * len(channels) // width)
    if not seen.histogram:
        return seen
    low, high = float(seen.histogram.low.min()), float(seen.histogram.high.max())
    low_sum, high_sum = np.clip([seen.low_sum, seen.high_sum], low * seen.samples, high * seen.samples).tolist()
    return replace(seen, low=low, high=high, low_sum=low_sum, high_sum=high_sum)
