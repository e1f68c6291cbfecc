"""Puts stored statistics under the names that a graph has today."""

import dataclasses
from collections.abc import Sequence
from functools import reduce

from quantkit.calibration.anchors import stored_names, stored_names_by_stem
from quantkit.calibration.moments import Moments
from quantkit.calibration.request import StatsRequest
from quantkit.calibration.stats import Stats
from quantkit.calibration.summary import TensorStats
from quantkit.model.graph import Graph


def renamed_for(graph: Graph, request: StatsRequest, stats: Stats) -> Stats:
    """Shards from different releases may hold one tensor under two names. Those are merged."""
    sources = stored_names(graph, stats.tensors, stats.anchors)
    unanchored = {name: seen for name, seen in stats.tensors.items() if name not in stats.anchors}
    found = {name: sum(stats.tensors[stored].samples for stored in sources[name]) for name in request.tensors}
    wanted = [name for name, samples in found.items() if samples < stats.samples]
    for name, stored in stored_names_by_stem(graph, wanted, unanchored).items():
        sources[name].append(stored)
    sources = {name: _of_different_shards(stats, stored) for name, stored in sources.items() if stored}
    tensors = {name: reduce(TensorStats.merge, map(stats.tensors.__getitem__, sources[name])) for name in sources}
    moments = {}
    for patching in request.moments:
        names = sources.get(patching.tensor, [patching.tensor])
        keys = [dataclasses.replace(patching, tensor=name).key for name in names]
        parts = [stats.moments[key] for key in keys if key in stats.moments]
        if parts:
            moments[patching.key] = reduce(Moments.merge, (part for part in parts if part.blocks == parts[0].blocks))
    return dataclasses.replace(stats, tensors=tensors, moments=moments)


def _of_different_shards(stats: Stats, names: Sequence[str]) -> list[str]:
    """Two tensors that saw the same samples are neighbours, and only the surer one counts."""
    kept: list[str] = []
    samples = 0
    for name in names:
        if not kept or samples + stats.tensors[name].samples <= stats.samples:
            kept.append(name)
            samples += stats.tensors[name].samples
    return kept
