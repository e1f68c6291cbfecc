"""Picks the dynamic units whose rows differ so much that a scale for each row is worth its time."""

from quantkit.model.graph import Mode, Unit
from quantkit.quantizer.costs import Costs
from quantkit.quantizer.job import Choice, Choices
from quantkit.quantizer.planner import Planner

_SHARE_OF_NOISE_PER_SHARE_OF_TIME = 4.0  # about 1 dB for 5% of the time
_LEAST_GAIN = 1.5


def rows_worth_scaling(planner: Planner, choices: Choices, costs: Costs, *, thrifty: bool) -> dict[str, Choice]:
    """By predicted noise. Unless `thrifty`, every clear gain is taken, whatever it costs."""
    job, rescaler = planner.job, planner.rescaler
    siblings: dict[str, list[Unit]] = {}
    for unit in job.graph.units:
        can_scale = choices[unit.name].mode is Mode.DYNAMIC and job.kernel(unit).row_scaling
        if can_scale and (seen := planner.stats.tensors.get(unit.inputs[0])) and seen.reservoir and seen.histogram:
            siblings.setdefault(unit.inputs[0], []).append(unit)
    if not siblings:
        return {}
    scaled = Choice(Mode.DYNAMIC, "its input's rows differ widely in size, so each is scaled at run time", per_row=True)
    with_rows = {**choices, **{unit.name: scaled for units in siblings.values() for unit in units}}

    def noise_by_input(side: Choices) -> dict[str, float]:
        rescaling = rescaler.rescale(side)
        return {name: sum(rescaler.noise(unit, side, rescaling) for unit in units) for name, units in siblings.items()}

    before, after = noise_by_input(choices), noise_by_input(with_rows)
    noise, time = sum(before.values()), costs.of(choices)
    picked: dict[str, Choice] = {}
    for tensor, units in siblings.items():
        spent = (costs.of(with_rows, units) - costs.of(choices, units)) / time
        pays = before[tensor] - after[tensor] > _SHARE_OF_NOISE_PER_SHARE_OF_TIME * spent * noise
        if before[tensor] > _LEAST_GAIN * after[tensor] and (pays or not thrifty):
            picked |= {unit.name: scaled for unit in units}
    return picked
