"""Traces the outputs' noise back to the roundings that made it, without another run of the model.

Where the error jumps is not where it is made: a unit may only magnify what it was given. So each rounding's own noise
is worked out from the float values. Its part of the noise measured at its unit's output is the rounding's, and the
rest is handed back to the unit's inputs.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

import numpy as np

from quantkit.model.arithmetic import Array, IntType, QParams
from quantkit.model.graph import UNCLAMPED, Graph, Kind, Mode, Unit, Weights
from quantkit.model.plan import Plan
from quantkit.report.grids import Rounding, grid_behind, spanning
from quantkit.report.probes import Probe, mean_square

_ONE = np.ones(1, np.float32)
_LEFT_BY_COMPENSATION = 0.4  # of the weights' noise, roughly
_LEEWAY = 4  # real noise is not white, and may pass through weights this much better
_SUMS = (Kind.ADD, Kind.SUB, Kind.CONCAT)  # their inputs' noise passes at its own size, not in proportion


@dataclass(frozen=True, eq=False)
class Source:
    unit: Unit
    rounding: Rounding | None  # None: the unit's weights
    share: float  # of the outputs' noise


def trace(
    graph: Graph, modes: Mapping[str, Mode], probes: Mapping[str, Probe], plan: Plan | None, compensated: Set[str]
) -> list[Source]:
    """`modes` says how the file has each unit, even where the runtime falls back to float."""
    roundings = _Roundings(graph, modes, probes, plan)
    relative = _relative_noise(graph, probes)
    ends = [*graph.outputs, *(name for unit in graph.units if not unit.outputs for name in unit.inputs)]
    shares = defaultdict(float, _split(1, {name: relative[name] for name in ends}))
    sources = []
    for unit in reversed(graph.units):
        share = sum(shares[name] for name in unit.outputs)
        output = probes.get(unit.outputs[0]) if share else None
        passing = {name: relative[name] for name in unit.inputs}
        if unit.kind in _SUMS and all(name in probes for name in unit.inputs):
            passing = {name: noise * probes[name].power for name, noise in passing.items()}
        if output and output.power and modes[unit.name] is not Mode.FLOAT:
            in_proportion = max((relative[name] for name in unit.inputs), default=0) * output.power
            magnifies = unit.weights is not None and (output.noise or 0) > _LEEWAY * in_proportion
            own = dict(roundings.own_noise(unit, output, magnifies))
            if unit.weights and unit.name in compensated:
                own[None] *= _LEFT_BY_COMPENSATION
            inherited = max((output.noise or 0) - sum(own.values()), 0) if in_proportion else 0
            if unit.weights and magnifies and inherited and (found := probes.get(unit.inputs[0])):
                through_weights = relative[unit.inputs[0]] * found.power * _gain(unit.weights, _ONE)
                inherited = min(inherited, _LEEWAY * max(in_proportion, through_weights))
            total = (sum(own.values()) + inherited) or 1
            sources += [
                Source(roundings.maker(rounding, unit), rounding, share * noise / total)
                for rounding, noise in own.items()
                if noise
            ]
            share *= 1 - sum(own.values()) / total
        for name, part in _split(share, passing).items():
            shares[name] += part
    return sources


def _relative_noise(graph: Graph, probes: Mapping[str, Probe]) -> dict[str, float]:
    """Each tensor's noise over its power. One that was not measured is taken to be like its noisiest input."""
    relative = dict.fromkeys(graph.tensors, 0.0)
    for unit in graph.units:
        for name in unit.outputs:
            found = probes.get(name)
            inherited = max((relative[source] for source in unit.inputs), default=0.0)
            relative[name] = (
                found.noise / found.power if found and found.power and found.noise is not None else inherited
            )
    return relative


def _split(share: float, weights: Mapping[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {name: share * weight / total for name, weight in weights.items() if weight}


class _Roundings:
    """Finds a unit's roundings in the plan, or, for another tool's file, in the values."""

    def __init__(self, graph: Graph, modes: Mapping[str, Mode], probes: Mapping[str, Probe], plan: Plan | None) -> None:
        self._graph, self._modes, self._probes = graph, modes, probes
        self._plans, self._divisors = (plan.units, plan.divisors) if plan else ({}, {})
        self._written = {name: grid for unit in graph.units for name, grid in self._grids_written(unit)}

    def maker(self, rounding: Rounding | None, unit: Unit) -> Unit:
        if rounding and rounding.grid == self._written.get(rounding.tensor):
            return self._graph.producers[rounding.tensor]
        return unit

    def own_noise(self, unit: Unit, output: Probe, magnifies: bool) -> Iterator[tuple[Rounding | None, float]]:
        """The mean square that each rounding adds to the unit's first output, taking errors to be independent.

        An input's grid counts where it is written, unless this unit `magnifies` it beyond what shows there.
        """
        # A fused Relu wipes out the noise where it gives zero.
        active = 1.0 if unit.clamp == UNCLAMPED else float(np.mean(output.expected != 0))
        read = {name: self._grid_read(unit, name) for name in unit.inputs if name in self._probes}
        for name, grid in read.items():
            if grid and (magnifies or grid != self._written.get(name)) and self._probes[name].power:
                divisors = self._input_divisors(unit, name)
                rounding = Rounding(tensor=name, probe=self._probes[name], grid=grid, divisors=divisors)
                yield rounding, active * _passed_on(rounding, unit, output)
        if unit.weights:
            yield None, active * self._weight_noise(unit)
        name = unit.outputs[0]
        only_moves = not unit.weights and unit.kind in (Kind.MOVE, Kind.PAD, Kind.MAX_POOL, Kind.STATE)
        if (grid := self._written.get(name)) and not (only_moves and any(read.values())):
            rounding = Rounding(tensor=name, probe=output, grid=grid, divisors=self._output_divisors(unit))
            yield rounding, rounding.noise

    def _grids_written(self, unit: Unit) -> Iterator[tuple[str, QParams]]:
        if planned := self._plans.get(unit.name):
            yield from zip(unit.outputs, planned.outputs, strict=False)
        elif self._modes[unit.name] is Mode.STATIC:
            for name in unit.outputs:
                if name in self._probes and (grid := grid_behind(self._probes[name])):
                    yield name, grid

    def _grid_read(self, unit: Unit, name: str) -> QParams | None:
        planned, mode, found = self._plans.get(unit.name), self._modes[unit.name], self._probes[name]
        if mode is Mode.DYNAMIC and not (planned and planned.row_floor is not None):
            return spanning(found.extremes / self._input_divisors(unit, name))
        if planned:
            return dict(zip(unit.inputs, planned.inputs, strict=False)).get(name)
        if mode is Mode.STATIC:
            return self._written.get(name) or grid_behind(found) or spanning(found.extremes)
        return None

    def _input_divisors(self, unit: Unit, name: str) -> Array:
        planned, divisors = self._plans.get(unit.name), self._divisors.get(name, _ONE)
        return divisors if planned is None or planned.input_factors is None else divisors / planned.input_factors

    def _output_divisors(self, unit: Unit) -> Array:
        planned, divisors = self._plans.get(unit.name), self._divisors.get(unit.outputs[0], _ONE)
        return divisors if planned is None or planned.output_factors is None else divisors * planned.output_factors

    def _weight_noise(self, unit: Unit) -> float:
        assert unit.weights
        planned, gains = self._plans.get(unit.name), np.square(self._output_divisors(unit))
        if planned and planned.weights:
            steps = np.square(planned.weights.scale, dtype=np.float64).mean(-1).ravel()
        else:
            steps = np.square(np.abs(unit.weights.read()).max(-1).ravel() / IntType.I8_NARROW.high, dtype=np.float64)
        per_weight = float((steps * gains).mean() if gains.size == steps.size else steps.mean() * gains.mean()) / 12
        if unit.kind is Kind.EMBEDDING:
            return per_weight
        found = self._probes.get(unit.inputs[0]) if unit.inputs else None
        if found is None:
            return 0
        stored = found.expected / found.per_pick(self._input_divisors(unit, unit.inputs[0]))
        return per_weight * unit.weights.shape[2] * mean_square(stored)


def _passed_on(rounding: Rounding, unit: Unit, output: Probe) -> float:
    """What an input's rounding becomes in the unit's output. Large weights can bring out the loss of small channels."""
    if unit.weights is None:
        return rounding.noise * (1 if unit.kind in _SUMS else output.power / rounding.probe.power)
    return rounding.stored_noise * _gain(unit.weights, rounding.divisors)


def _gain(weights: Weights, divisors: Array) -> float:
    """By how much the weights multiply the power of white noise in an input that is divided by `divisors`."""
    (groups, out, _), values = weights.shape, weights.read()
    gains = np.einsum("gok,gok->gk", values, values) / (groups * out)
    per_channel = np.square(divisors).reshape(groups if divisors.size > 1 else 1, 1, -1)
    return float((gains.reshape(groups, -1, per_channel.shape[-1]) * per_channel).sum())
