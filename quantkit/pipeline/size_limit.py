"""Keeps a result from being larger than its source. Scales and new nodes can outweigh what a few weights save."""

import math
from collections.abc import Iterator
from dataclasses import replace

from quantkit.model.backend import Artifact, Backend
from quantkit.model.graph import Mode, Unit
from quantkit.model.plan import Plan
from quantkit.quantizer.job import Choice, Choices, Job
from quantkit.quantizer.placement.costs import Costs
from quantkit.quantizer.placement.payoff import is_ours_to_choose, promises_gain, with_float_activations
from quantkit.quantizer.planner import Planner

_FLOAT_BYTES = 4
_LARGER = "with integer kernels the file would be larger than its source"
_TOO_FEW = Choice(Mode.FLOAT, "its weights are so few that codes and scales would take more bytes")
_TOO_SMALL = (
    "The model is too small to gain: every quantized form of it is larger than the source. It is left in float."
)


def no_larger(backend: Backend, planner: Planner, costs: Costs, plan: Plan, emitted: Artifact) -> tuple[Plan, Artifact]:
    """The plan and its `emitted` file, or else the first plainer ones that fit. The last resort is the source."""
    job, source = planner.job, backend.original
    if emitted.size <= source.size or not promises_gain(job):
        return plan, emitted
    choices = {name: Choice(unit.mode, unit.reason, unit.token_scales is not None) for name, unit in plan.units.items()}
    if not all(is_ours_to_choose(job, unit) for unit in job.graph.units if choices[unit.name].mode is not Mode.FLOAT):
        return plan, emitted
    bytes_per_weight = min(_FLOAT_BYTES, source.size / max(job.stored_values, 1))
    is_packed = bytes_per_weight < _FLOAT_BYTES  # sparse, or in 16 bits
    if is_packed and costs.speedup(choices) >= job.tuning.clear_speedup:
        return plan, emitted
    for plainer in _plainer_choices(job, choices, bytes_per_weight):
        plan = planner.plan(plainer)
        if not any(unit.weights for unit in plan.units.values()):
            plan = replace(plan, warnings=(_TOO_SMALL,))
        emitted = backend.emit(plan)
        if emitted.size <= source.size:
            return plan, emitted
    return plan, source


def _plainer_choices(job: Job, choices: Choices, bytes_per_weight: float) -> Iterator[Choices]:
    """Float activations, then float weights where they are few, then everywhere. No step comes twice."""
    units = [unit for unit in job.graph.units if choices[unit.name].mode is not Mode.FLOAT]
    integer = [unit for unit in units if choices[unit.name].mode is not Mode.WEIGHT_ONLY]
    if integer:
        choices = {**choices, **{unit.name: with_float_activations(job, unit, _LARGER) for unit in integer}}
        yield choices
    stored = [unit for unit in units if choices[unit.name].mode is Mode.WEIGHT_ONLY]
    few = [unit for unit in stored if not _shrinks(job, unit, bytes_per_weight)]
    if 0 < len(few) < len(stored):
        yield {**choices, **{unit.name: _TOO_FEW for unit in few}}
    if stored or not integer:
        yield {**choices, **{unit.name: _TOO_FEW for unit in stored}}


def _shrinks(job: Job, unit: Unit, bytes_per_weight: float) -> bool:
    assert unit.weights
    count, target = math.prod(unit.weights.shape), job.target
    return count + unit.output_channels * target.bytes_per_scale + target.bytes_per_decoder < count * bytes_per_weight
