"""Finds the units of one graph that another graph has too: a decoder with a cache repeats the one without.

Layers are known by their weights. Other units are matched backwards from those, for as far as the graphs agree.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantkit.model.arithmetic import Array
from quantkit.model.graph import Graph, Kind, Unit


@dataclass(frozen=True, kw_only=True, eq=False)
class Twins:
    """Between a follower, whose units are hidden, and the leader, whose units stand for them."""

    units: Mapping[Unit, Unit]  # the leader's for each of the follower's
    tensors: Mapping[str, str]  # the follower's for each of the leader's


def keyed_by_content(graph: Graph) -> Graph:
    """Equal weights get equal keys, in any graph, and whether they are stored by rows or by columns."""
    keys: dict[str, str] = {}
    for unit in sorted(graph.units, key=lambda unit: unit.kind is Kind.CONSTANT):  # it may borrow a layer's key
        if unit.weights and unit.weights.key not in keys:
            kind = Kind.MATMUL if unit.kind is Kind.EMBEDDING else unit.kind
            values = map(_hash, (unit.weights.read(), unit.weights.qat_scale))
            keys[unit.weights.key] = repr((kind.value, unit.window and unit.window.size, *values))
    units = (
        replace(unit, weights=replace(unit.weights, key=keys[unit.weights.key])) if unit.weights else unit
        for unit in graph.units
    )
    return replace(graph, units=tuple(units))


def layer_values(units: Iterable[Unit]) -> int:
    """The number of weights that multiply activations."""
    return sum(math.prod(unit.weights.shape) for unit in units if unit.weights and unit.inputs)


def find_twins(leader: Graph, follower: Graph) -> Twins:
    """Of graphs that are `keyed_by_content`. Any unit's plan is valid for its twin, given pooled statistics."""
    units: dict[Unit, Unit] = {}
    theirs: dict[str, str] = {}  # the leader's tensor for each of the follower's
    ours: dict[str, str] = {}

    def join(own: Unit, other: Unit) -> bool:
        pairs = set(zip(_tensors(own), _tensors(other), strict=True))
        is_one_to_one = len(pairs) == len(set(_tensors(own))) == len(set(_tensors(other)))
        if not is_one_to_one or any(theirs.get(a, b) != b or ours.get(b, a) != a for a, b in pairs):
            return False
        units[own] = other
        for a, b in zip(_tensors(own), _tensors(other), strict=True):
            theirs[a], ours[b] = b, a
        return True

    waiting = defaultdict(list)
    for unit in leader.units:
        if unit.weights:
            waiting[_likeness(leader, unit)].append(unit)
    for unit in follower.units:
        alike = waiting[_likeness(follower, unit)] if unit.weights else []
        if alike and join(unit, alike[0]):
            del alike[0]
    for unit in reversed(follower.units):
        written = next((theirs[name] for name in unit.outputs if name in theirs), "")
        other = leader.producers.get(written)
        if not unit.weights and other and _likeness(follower, unit) == _likeness(leader, other):
            join(unit, other)
    return Twins(units=units, tensors=ours)


def treated_otherwise(follower: Graph, twins: Twins) -> set[str]:
    """The leader's tensors that must keep their values and channels, since not all units around their twin follow."""

    def follows(name: str) -> bool:
        around = (follower.producers.get(name), *follower.readers(name))
        return name not in follower.outputs and all(unit in twins.units for unit in around)

    return {name for name, own in twins.tensors.items() if not follows(own)}


def _tensors(unit: Unit) -> tuple[str, ...]:
    return (*unit.inputs, *unit.outputs)


def _likeness(graph: Graph, unit: Unit) -> Hashable:
    """All that a plan for the unit relies on."""
    tensors = [graph.tensors[name] for name in _tensors(unit)]
    operands = tuple(
        (each.channel_axis, each.nested, each.qat_qparams, _hash(each.constant), unit.window and each.shape)
        for each in tensors
    )
    shared = unit.kind, unit.clamp, unit.channel_axis, len(unit.inputs), operands, frozenset(unit.refusals)
    if unit.weights:
        return shared, unit.weights.key, unit.window, _hash(unit.bias)
    mixed = unit.mixes_rows_of and unit.inputs.index(unit.mixes_rows_of)
    return shared, unit.op, unit.keeps_channels, mixed, unit.gates_itself, unit.hard_gate, unit.flat_outside


def _hash(values: Array | None) -> Hashable:
    if values is None:
        return None
    return values.shape, hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()
