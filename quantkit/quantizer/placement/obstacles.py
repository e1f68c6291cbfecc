"""Tells why a unit cannot take a mode."""

from collections.abc import Collection
from dataclasses import dataclass

from quantkit.calibration.stats import Stats
from quantkit.model.arithmetic import IntType
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.model.phases import phase_obstacle
from quantkit.quantizer.job import Job


@dataclass(frozen=True)
class Obstacle:
    reason: str  # for the report
    is_lack_of_data: bool = False  # with statistics of its tensors, the unit could take the mode


def find_obstacle(job: Job, unit: Unit, mode: Mode, stats: Stats | None, masked: Collection[str]) -> Obstacle | None:
    """`masked` are the tensors of `masked_scores`. Without `stats`, every tensor is taken to be calibrated."""
    reason = _kernel_obstacle(job, unit, mode)
    if reason:
        return Obstacle(reason)
    if mode is not Mode.STATIC:
        return None
    if any(name in masked for name in (*unit.inputs, *unit.outputs)):
        return Obstacle("it handles masked attention scores, whose sentinel must set no scale")
    if stats and not all(name in stats.tensors for name in job.ranged_tensors(unit)):
        return Obstacle("calibration saw no values for it", is_lack_of_data=True)
    if stats and not (job.recipe.integer_only or job.settings[unit.name].mode == "static"):
        for name in job.ranged_tensors(unit):
            if stuck := stats.tensors[name].stuck:
                return Obstacle(f"its ranges depend on {stuck.origin!r}, which had one value in all samples")
    return None


def _kernel_obstacle(job: Job, unit: Unit, mode: Mode) -> str | None:
    kernel, settings = job.kernel(unit), job.settings[unit.name]
    if mode in unit.refusals:
        return unit.refusals[mode]
    if mode not in kernel.modes:
        kind = "integer" if mode is Mode.STATIC else f"{mode} integer"
        return f"the target has no {kind} kernel for {unit.op}"
    if mode is Mode.WEIGHT_ONLY:
        return None
    if unit.weights and job.weight_type(unit) is IntType.I4 and not job.target.kernels[unit.kind].in_blocks:
        return "4-bit weights have no kernel with integer activations"
    insisted_on = job.target.keeps_slow_kernels or job.recipe.integer_only or settings.mode == "static"
    if kernel.speedup < 1 and not insisted_on:
        return f"the target's integer kernel for {unit.op} is slower than float"
    if mode is Mode.DYNAMIC and unit.kind is Kind.RECURRENT and not settings.symmetric_weights:
        return f"the integer kernel for {unit.op} takes symmetric weights only"
    if kernel.by_phases and unit.weights:
        if len(job.sharers[unit.weights.key]) > 1:
            return "its weights are shared, and as a plain convolution it would store them once more"
        if reason := phase_obstacle(unit):
            return reason
    takes_16_bits = kernel.sixteen_bit and unit.sixteen_bit
    if mode is Mode.STATIC and job.activation_type(unit) is IntType.I16 and not takes_16_bits:
        return f"the target has no 16-bit kernel for {unit.op}"
    return None


def masked_scores(job: Job, stats: Stats) -> set[str]:
    """The tensors that carry a mask's sentinel into a softmax."""
    graph, lowest_score = job.graph, -job.tuning.mask_sentinel
    masked = set[str]()
    pending = [name for unit in graph.units if unit.kind in (Kind.SOFTMAX, Kind.LOG_SOFTMAX) for name in unit.inputs]
    while pending:
        name = pending.pop()
        constant, seen = graph.tensors[name].constant, stats.tensors.get(name)
        if constant is not None:
            has_sentinel = bool((constant < lowest_score).any())
        else:
            has_sentinel = seen is not None and (seen.low < lowest_score or not seen.finite)
        if has_sentinel and name not in masked:
            masked.add(name)
            producer = graph.producers.get(name)
            if producer and not producer.weights:
                pending.extend(producer.inputs)
    return masked
