"""Picks the dynamic units whose rows differ so much that a scale for each row is worth its time."""

import numpy as np

from quantkit.model.graph import Mode, Unit
from quantkit.quantizer.equalize.groups import input_channels, observed_channels
from quantkit.quantizer.job import Choice, Choices
from quantkit.quantizer.placement.costs import DB_PER_DOUBLED_TIME, Costs
from quantkit.quantizer.planner import Planner

_SHARE_OF_NOISE_PER_SHARE_OF_TIME = DB_PER_DOUBLED_TIME / 3  # halving the noise gains 3 dB
_LEAST_GAIN = 1.5


def per_token_choices(planner: Planner, choices: Choices, costs: Costs, *, thrifty: bool) -> dict[str, Choice]:
    """By predicted noise. Unless `thrifty`, every clear gain is taken, whatever it costs."""
    job = planner.job
    siblings: dict[str, list[Unit]] = {}
    for unit in job.graph.units:
        can_scale = choices[unit.name].mode is Mode.DYNAMIC and job.kernel(unit).per_token_scales
        is_known = can_scale and observed_channels(planner.stats, unit.inputs[0]) == input_channels(unit)
        if is_known and planner.stats.tensors[unit.inputs[0]].reservoir:
            siblings.setdefault(unit.inputs[0], []).append(unit)
    if not siblings:
        return {}
    scaled = Choice(
        Mode.DYNAMIC, "its input's rows differ widely in size, so each is scaled at run time", per_token=True
    )
    with_rows = {**choices, **{unit.name: scaled for units in siblings.values() for unit in units}}

    def noise_by_input(side: Choices) -> dict[str, float]:
        rescaling, noises = planner.rescale(side), dict.fromkeys(siblings, 0.0)
        for unit in (unit for units in siblings.values() for unit in units):
            channel_scales = np.ones(input_channels(unit)) if (found := rescaling.of_input(unit)) is None else found
            noises[unit.inputs[0]] += planner.channel_scales.noise(
                unit, side[unit.name], channel_scales, unit.name in rescaling.centres
            )
        return noises

    before, after = noise_by_input(choices), noise_by_input(with_rows)
    noise, time = sum(before.values()), costs.of(choices)
    picked: dict[str, Choice] = {}
    for tensor, units in siblings.items():
        spent = (costs.of(with_rows, units) - costs.of(choices, units)) / time
        pays = before[tensor] - after[tensor] > _SHARE_OF_NOISE_PER_SHARE_OF_TIME * spent * noise
        if before[tensor] > _LEAST_GAIN * after[tensor] and (pays or not thrifty):
            picked |= {unit.name: scaled for unit in units}
    return picked
