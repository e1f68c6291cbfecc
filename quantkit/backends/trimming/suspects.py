"""A quick look at the weights, which spares most layers the search for dead channels. It removes nothing itself."""

from functools import cache

import numpy as np

from quantkit.backends.trimming.outline import Outline
from quantkit.backends.trimming.wiring import Wiring
from quantkit.model.arithmetic import Array
from quantkit.model.graph import Unit
from quantkit.quantizer.partition import connected

_GLANCE = 32  # weights of each filter and of each input channel
_FAINT = 1e-5  # of the layer's largest weight, or of `_USUAL` if that is more
_USUAL = 0.1


def worth_following(outline: Outline, wiring: Wiring) -> Wiring:
    """The units around those wired tensors that could lose channels, and of which a layer shows enough faint ones."""
    graph, faint = outline.graph, cache(_faint_channels)

    def shows_enough(unit: Unit, tensor: str) -> bool:
        marks = faint(unit)[tensor]
        return bool(marks.sum() > (len(marks) - 1) % outline.multiple)

    chosen: set[Unit] = set()
    for names in connected(graph.tensors, ((wire.source, wire.result) for wire in wiring.wires)):
        users = ((unit, name) for name in names for unit in (graph.producers.get(name), *graph.readers(name)))
        around = [(unit, name) for unit, name in users if unit and unit in wiring.units]
        if _may_narrow(outline, wiring, names) and any(
            shows_enough(unit, name) for unit, name in around if unit.weights
        ):
            chosen.update(unit for unit, _ in around)
    return wiring.among(chosen)


def _may_narrow(outline: Outline, wiring: Wiring, names: list[str]) -> bool:
    """What is added to a tensor that must stay whole stays whole too. What is concatenated with it need not."""
    graph = outline.graph
    is_free = [
        outline.is_inner(name) and all(unit in wiring.units for unit in (graph.producers[name], *graph.readers(name)))
        for name in names
    ]
    return all(is_free) or (any(is_free) and len(set(map(outline.width, names))) > 1)


def _faint_channels(unit: Unit) -> dict[str, Array]:
    """Of its input and its output."""
    assert unit.weights
    width = unit.input_channels // unit.weights.shape[0]
    weights = unit.weights.read().reshape(unit.output_channels, -1, width)
    filters = np.abs(weights[..., :: max(width // _GLANCE, 1)]).max((1, 2))
    inputs = np.abs(weights[:: max(len(weights) // _GLANCE, 1)]).max((0, 1))
    limit = _FAINT * max(filters.max(), _USUAL)
    return {unit.inputs[0]: inputs < limit, unit.outputs[0]: filters < limit}
