"""Finds stored tensors again in a graph, whose prepare step may have named them otherwise.

The source model's names last. Those that prepare invents change with the release and the target. So statistics also
record where each tensor lies: which units write it and read it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.summary import TensorStats
from quantkit.model.graph import Graph, Kind, Unit

_SAME_NORM = 1e-5  # relative; the order of a sum moves it far less, and folding a scale into the weights far more


@dataclass(frozen=True)
class Anchor:
    """A tensor's place at one unit."""

    unit: str
    place: str  # such as "conv input 0"
    # Of the unit's weights, or 0. A rewrite that folds something into them changes the tensors beside them too.
    weight_norm: float


Anchors = Mapping[str, Sequence[Anchor]]  # by tensor name


def anchors_of(graph: Graph, names: Collection[str]) -> dict[str, tuple[Anchor, ...]]:
    found: dict[str, list[Anchor]] = {name: [] for name in names}
    for unit in graph.units:
        sides = (("input", unit.inputs), ("output", unit.outputs))
        places = [(name, f"{unit.kind} {side} {i}") for side, tensors in sides for i, name in enumerate(tensors)]
        places = [(name, place) for name, place in places if name in found]
        norm = _weight_norm(unit) if places else 0.0
        for name, place in places:
            found[name].append(Anchor(unit.name, place, norm))
    return {name: tuple(anchors) for name, anchors in found.items()}


def stored_names(graph: Graph, tensors: Mapping[str, TensorStats], anchors: Anchors) -> dict[str, list[str]]:
    """For the graph's tensors, the stored ones that hold their values, the surest first."""
    at_place = defaultdict(list)
    for stored, places in anchors.items():
        for anchor in places:
            at_place[anchor.unit, anchor.place].append((stored, anchor.weight_norm))
    found = {}
    for name, places in anchors_of(graph, graph.tensors).items():
        votes = Counter([name] if name in tensors else [])  # the name comes first, and so wins a tie
        for anchor in places:
            for stored, norm in at_place[anchor.unit, anchor.place]:
                votes[stored] += math.isclose(norm, anchor.weight_norm, rel_tol=_SAME_NORM)
        fitting = [stored for stored, count in votes.most_common() if count and _fits(graph, name, tensors[stored])]
        # Only a name that the graph has lost can be a second name of this tensor, from another shard.
        found[name] = fitting[:1] + [stored for stored in fitting[1:] if stored not in graph.tensors]
    return found


def stored_names_by_stem(
    graph: Graph, wanted: Collection[str], unanchored: Mapping[str, TensorStats]
) -> dict[str, str]:
    """Version 1 has no anchors, but its invented names are `NODE/OPERATOR`, after the node that was rewritten.

    A pair is taken only where neither side has another choice.
    """
    units = {unit.name for unit in graph.units}
    by_stem = defaultdict(list)
    for stored in unanchored:
        if stored not in graph.tensors and _stem(stored) in units:
            by_stem[_stem(stored)].append(stored)
    pairs = {}
    for name in wanted:
        near = {stored for unit in _units_near(graph, name) for stored in by_stem[unit]}
        fitting = [stored for stored in near if _fits(graph, name, unanchored[stored])]
        if len(fitting) > 1 and name in graph.producers:
            fitting = [stored for stored in fitting if _operator(stored) == graph.producers[name].op]
        if len(fitting) == 1:
            pairs[name] = fitting[0]
    claims = Counter(pairs.values())
    return {name: stored for name, stored in pairs.items() if claims[stored] == 1}


def _units_near(graph: Graph, name: str) -> Iterator[str]:
    """The unit that the tensor is named after, its readers, and its writers back to one that computes."""
    yield _stem(name)
    yield from (unit.name for unit in graph.readers(name))
    while name in graph.producers:
        writer = graph.producers[name]
        yield writer.name
        if writer.kind is not Kind.MOVE or not writer.inputs:
            return
        name = writer.inputs[0]


def _stem(name: str) -> str:
    return name.rpartition("/")[0]


def _operator(name: str) -> str:
    return name.rpartition("/")[2].partition("_")[0]


def _fits(graph: Graph, name: str, seen: TensorStats) -> bool:
    """Whether the numbers of channels agree, as far as both are known."""
    tensor = graph.tensors[name]
    stored = len(seen.histogram.low) if seen.histogram else 1
    if stored == 1 or not tensor.shape:
        return True
    return tensor.shape[min(tensor.channel_axis, len(tensor.shape) - 1)] in (None, stored)


def _weight_norm(unit: Unit) -> float:
    if not unit.weights:
        return 0.0
    weights = unit.weights.read()
    return math.sqrt(np.einsum("gok,gok->go", weights, weights).sum(dtype=np.float64))
