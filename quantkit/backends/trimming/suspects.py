"""A quick look at the weights, which spares most models the search for dead channels. It removes nothing itself."""

import numpy as np

from quantkit.backends.trimming.outline import Outline
from quantkit.backends.trimming.wiring import Wiring
from quantkit.model.graph import Unit
from quantkit.quantizer.partition import connected

_GLANCE = 32  # weights of each filter and of each input channel
_FAINT = 1e-5  # of the largest weight, or of 1 if that is more


def worth_following(outline: Outline, wiring: Wiring) -> Wiring:
    """The units around those wired tensors that could lose channels, and beside which a layer has a faint one."""
    graph = outline.graph
    faint: dict[Unit, bool] = {}
    chosen: set[Unit] = set()
    for names in connected(graph.tensors, ((wire.source, wire.result) for wire in wiring.wires)):
        users = {name: {graph.producers.get(name), *graph.readers(name)} for name in names}
        around = {unit for units in users.values() for unit in units if unit in wiring.units and unit}
        is_free = [outline.is_inner(name) and users[name] <= around for name in names]
        # What is joined to a tensor that must stay whole may still lose channels. What is added to it may not.
        if not (all(is_free) or (any(is_free) and len({outline.width(name) for name in names}) > 1)):
            continue
        for unit in around:
            if unit.weights and unit not in faint:
                faint[unit] = _looks_faint(unit)
        if any(map(faint.get, around)):
            chosen |= around
    return wiring.among(chosen)


def _looks_faint(unit: Unit) -> bool:
    assert unit.weights
    width = unit.input_channels // unit.weights.shape[0]
    weights = unit.weights.read().reshape(unit.output_channels, -1, width)
    filters = np.abs(weights[..., :: max(width // _GLANCE, 1)]).max((1, 2))
    inputs = np.abs(weights[:: max(len(weights) // _GLANCE, 1)]).max((0, 1))
    return bool(min(filters.min(), inputs.min()) < _FAINT * max(filters.max(), 1))
