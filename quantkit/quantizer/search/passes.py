"""Picks the passes that dynamic units spend on their inputs: channel scales, per-token scales, both or none.

The noise of each way is predicted. What a unit's noise does to the answers is measured, since it differs a hundred
times between units: a massive token can make an output look clean, and a small output barely moves its stream.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantkit.model.arithmetic import Array
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.quantizer.equalize.groups import observed_channels
from quantkit.quantizer.equalize.rescaling import Rescaling
from quantkit.quantizer.job import Choice, Choices
from quantkit.quantizer.noise import dynamic_step, per_token_step
from quantkit.quantizer.placement.costs import Costs
from quantkit.quantizer.planner import Planner
from quantkit.quantizer.search.evaluator import Evaluator
from quantkit.quantizer.simulation import Simulation

_TOKENS_DIFFER = "its input's rows differ widely in size, so each is scaled at run time"
_PER_TOKEN = Choice(Mode.DYNAMIC, _TOKENS_DIFFER, per_token=True)
_ONLY_PER_TOKEN = Choice(Mode.DYNAMIC, _TOKENS_DIFFER, per_token=True, scales_channels=False)
_PLAIN = Choice(
    Mode.DYNAMIC, "its error barely shows in the answers, so its input is rounded as it is", scales_channels=False
)
_DB_PER_HALVED_NOISE = 3
_LOUDER = 4  # the noise of a probe, in amplitude: far above float32's own, and the answers still follow it linearly

Readers = Mapping[str, list[Unit]]  # by input tensor, since they share one quantizer


@dataclass(frozen=True, eq=False)
class _Way:
    choice: Choice | None  # None leaves the unit as it is
    scales: Array  # of the input's channels
    centred: bool
    noise: float  # relative to the readers' outputs
    time: float  # of the passes, as a share of the whole call's

    @property
    def adds_token_scales(self) -> bool:
        return self.choice is not None and self.choice.per_token


def pass_choices(
    planner: Planner, choices: Choices, costs: Costs, evaluator: Evaluator | None, *, thrifty: bool
) -> dict[str, Choice]:
    """Unless `thrifty`, every clear gain is taken, whatever it costs."""
    tuning, readers = planner.job.tuning, _candidates(planner, choices)
    if not readers:
        return {}
    real = evaluator.calls_of(readers) if evaluator else {}
    ways = partial(_ways, planner, readers, choices, costs, real)
    tables = [ways(None), ways(_PER_TOKEN)]
    effects = _effects(planner, readers, tables[0], evaluator) if evaluator and thrifty and tuning.weigh_effects else {}
    if effects:
        tables += [ways(_PLAIN), ways(_ONLY_PER_TOKEN)]
    picked = usual = tables[0]
    # A model that skips padding serves batches, whose rows differ more than a few calls show.
    may_be_even = real if thrifty and not planner.job.idle_padding else ()
    even = {tensor for tensor in may_be_even if _has_even_tokens(planner, tensor, real[tensor], usual[tensor])}
    options = {
        tensor: [table[tensor] for table in tables if not (tensor in even and table[tensor].adds_token_scales)]
        for tensor in readers
    }
    for _ in range(2):  # the price of time follows the noise that is left
        total = sum(effects.get(tensor, 1) * way.noise for tensor, way in picked.items())
        price = tuning.db_per_doubled_time / _DB_PER_HALVED_NOISE * total if thrifty else 0
        picked = {tensor: _best(planner, options[tensor], effects.get(tensor, 1), price) for tensor in readers}
    return {unit.name: way.choice for tensor, way in picked.items() if way.choice for unit in readers[tensor]}


def _has_even_tokens(planner: Planner, tensor: str, calls: Simulation, way: _Way) -> bool:
    calls = calls.less(planner.scale_search.centre(tensor)) if way.centred else calls
    spread = planner.job.tuning.least_token_spread
    return dynamic_step(calls, way.scales) ** 2 < spread * per_token_step(calls, way.scales) ** 2


def _best(planner: Planner, ways: list[_Way], effect: float, price: float) -> _Way:
    usual, tuning = ways[0], planner.job.tuning

    def cost(way: _Way) -> float:
        noise, most = way.noise, tuning.most_noise_for_a_pass * usual.noise
        if way.adds_token_scales and usual.noise:
            noise = usual.noise * (noise / usual.noise) ** tuning.per_token_worth
            most = usual.noise / tuning.gain_for_per_token
        return effect * noise + price * way.time if way is usual or noise < most else math.inf

    return min(ways, key=cost)


def _candidates(planner: Planner, choices: Choices) -> dict[str, list[Unit]]:
    readers: dict[str, list[Unit]] = {}
    for unit in planner.job.graph.units:
        if choices[unit.name].mode is Mode.DYNAMIC and planner.job.kernel(unit).per_token_scales:
            tensor = unit.inputs[0]
            is_known = observed_channels(planner.stats, tensor) == unit.input_channels
            if is_known and planner.stats.tensors[tensor].calls:
                readers.setdefault(tensor, []).append(unit)
    return readers


def _ways(
    planner: Planner,
    readers: Readers,
    choices: Choices,
    costs: Costs,
    real: Mapping[str, Simulation],
    choice: Choice | None,
) -> dict[str, _Way]:
    """With the same `choice` for all. Rows that must stay apart keep their scales."""
    changed = dict(choices)
    for unit in (unit for units in readers.values() for unit in units):
        if choice and (choice.per_token or not choices[unit.name].per_token):
            changed[unit.name] = choice
    rescaling, time, ways = planner.rescale(changed), costs.of(choices), {}
    for tensor, units in readers.items():
        scales = rescaling.of_input(units[0])
        scales = np.ones(units[0].input_channels) if scales is None else scales
        centred, own = units[0].name in rescaling.centres, changed[units[0].name]
        noise = sum(planner.scale_search.noise(unit, own, scales, centred, real.get(tensor)) for unit in units)
        values = _values_passed(planner, units, own, rescaling, costs)
        share = planner.job.tuning.elementwise_cost * values / time
        is_new = own is choice and not choices[units[0].name].per_token
        ways[tensor] = _Way(own if is_new else None, scales, centred, noise, share)
    return ways


def _values_passed(planner: Planner, units: list[Unit], choice: Choice, rescaling: Rescaling, costs: Costs) -> float:
    """In the element-wise operators that come on top of the kernels."""
    first = units[0]
    writer = planner.job.graph.producers.get(first.inputs[0])
    is_centred_apart = first.name in rescaling.centres and not (writer and writer.kind is Kind.NORM)
    values = float(((first.name in rescaling.entries) + is_centred_apart) * costs.size(first.inputs[0]))
    if choice.per_token:  # finding the rows' ends takes about half a pass more than the whole tensor's did
        values += costs.size(first.inputs[0]) / 2
        values += sum((1 + (unit.bias is not None)) * costs.size(unit.outputs[0]) for unit in units)
    return values


def _effects(planner: Planner, readers: Readers, usual: Mapping[str, _Way], evaluator: Evaluator) -> dict[str, float]:
    """By tensor, the judges' distortion for each unit of predicted noise. Empty where it cannot be measured."""
    deviations = {}
    for tensor, way in usual.items():
        white = sum(planner.scale_search.noise_from(unit, way.scales**2) for unit in readers[tensor])
        if white > 0 and way.noise > 0:
            deviations[tensor] = _LOUDER * way.scales * np.sqrt(way.noise / white)
    measured = evaluator.effects(deviations) if len(deviations) > 1 else {}
    effects = {tensor: distortion / _LOUDER**2 / usual[tensor].noise for tensor, distortion in measured.items()}
    return dict.fromkeys(readers, 0.0) | effects if any(effects.values()) else {}
