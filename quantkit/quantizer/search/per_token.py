"""Picks the dynamic units whose tokens differ so much in size that per-token scales are worth their time."""

import numpy as np

from quantkit.model.graph import Mode, Unit
from quantkit.quantizer.equalize.groups import observed_channels
from quantkit.quantizer.job import Choice, Choices
from quantkit.quantizer.placement.costs import Costs
from quantkit.quantizer.planner import Planner

_PER_TOKEN = Choice(
    Mode.DYNAMIC, "its input's rows differ widely in size, so each is scaled at run time", per_token=True
)
_DB_PER_HALVED_NOISE = 3


def per_token_choices(planner: Planner, choices: Choices, costs: Costs, *, thrifty: bool) -> dict[str, Choice]:
    """By predicted noise. Unless `thrifty`, every clear gain is taken, whatever it costs."""
    tuning = planner.job.tuning
    readers = _candidates(planner, choices)
    if not readers:
        return {}
    with_scales = {**choices, **{unit.name: _PER_TOKEN for units in readers.values() for unit in units}}
    before, after = _noise_by_input(planner, readers, choices), _noise_by_input(planner, readers, with_scales)
    all_noise, all_time = sum(before.values()), costs.of(choices)
    picked: dict[str, Choice] = {}
    for tensor, units in readers.items():
        share_of_time = (costs.of(with_scales, units) - costs.of(choices, units)) / all_time
        price = tuning.db_per_doubled_time / _DB_PER_HALVED_NOISE * share_of_time * all_noise
        pays = tuning.per_token_worth * (before[tensor] - after[tensor]) > price
        if before[tensor] > tuning.gain_for_per_token * after[tensor] and (pays or not thrifty):
            picked |= {unit.name: _PER_TOKEN for unit in units}
    return picked


def _candidates(planner: Planner, choices: Choices) -> dict[str, list[Unit]]:
    """By input tensor, since its readers share one quantizer."""
    readers: dict[str, list[Unit]] = {}
    for unit in planner.job.graph.units:
        if choices[unit.name].mode is Mode.DYNAMIC and planner.job.kernel(unit).per_token_scales:
            tensor = unit.inputs[0]
            is_known = observed_channels(planner.stats, tensor) == unit.input_channels
            if is_known and planner.stats.tensors[tensor].calls:
                readers.setdefault(tensor, []).append(unit)
    return readers


def _noise_by_input(planner: Planner, readers: dict[str, list[Unit]], choices: Choices) -> dict[str, float]:
    rescaling = planner.rescale(choices)
    noises = dict.fromkeys(readers, 0.0)
    for tensor, units in readers.items():
        for unit in units:
            scales = rescaling.of_input(unit)
            if scales is None:
                scales = np.ones(unit.input_channels)
            centred = unit.name in rescaling.centres
            noises[tensor] += planner.scale_search.noise(unit, choices[unit.name], scales, centred)
    return noises
