"""Joins what the plan, the runtime and the probes say of each unit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantkit.model.backend import Execution, Inspection
from quantkit.model.graph import Graph, Kind, Mode, Unit
from quantkit.model.plan import Plan, UnitPlan
from quantkit.model.work import Work, multiplies
from quantkit.report.facts import UnitFacts
from quantkit.report.measure.probes import Probe
from quantkit.report.overview import unit_facts


def describe_units(
    graph: Graph,
    plan: Plan | None,
    executions: Mapping[str, Execution],
    float_executions: Mapping[str, Execution],
    probes: Mapping[str, Probe],
    sizes: Mapping[str, int],
) -> list[UnitFacts]:
    sizes = {**sizes, **{name: math.prod(probe.shape) for name, probe in probes.items()}}
    measured = {name: probe.sqnr_db for name, probe in probes.items() if probe.sqnr_db is not None}
    described = []
    for unit in graph.units:
        execution = executions.get(unit.name)
        before = float_executions.get(unit.name)
        facts = replace(
            unit_facts(unit, *_mode_and_reason(plan.units[unit.name] if plan else None, execution)),
            multiplies=_multiplies(unit, execution, sizes),
            sqnr_db=min((measured[name] for name in unit.outputs if name in measured), default=None),
            float_seconds=before.seconds if before else None,
        )
        if execution:
            facts = replace(facts, kernel=execution.kernel, seconds=execution.seconds)
            facts = replace(facts, fell_back=execution.fell_back, saturates=execution.saturates)
            if execution.rounds_activations and facts.mode is Mode.WEIGHT_ONLY:
                facts = replace(facts, reason=f"{facts.reason}; its kernel rounds the activations too")
        described.append(facts)
    return described


def as_the_file_asks(inspection: Inspection, plan: Plan | None) -> Inspection:
    """Without what holds in the inspected runtime alone: its times, and the kernels that it lacks or adds."""
    units = {}
    for name, execution in inspection.units.items():
        is_static = execution.fell_back or (plan is not None and plan.units[name].mode is Mode.STATIC)
        mode = Mode.STATIC if is_static else execution.mode
        kernel = "Q/DQ" if mode is Mode.STATIC else "float"
        units[name] = replace(
            execution, mode=mode, kernel=kernel, fell_back=False, rounds_activations=False, seconds=None
        )
    in_integer = sum(execution.multiplies for execution in units.values() if execution.mode is Mode.STATIC)
    work = inspection.work and Work(integer=min(in_integer, inspection.work.total), total=inspection.work.total)
    return replace(inspection, units=units, seconds_by_operator={}, work=work)


def integer_share(units: Sequence[UnitFacts], inspection: Inspection) -> float | None:
    """By the runtime's own kernels where it shows their shapes, and else by the units."""
    rounding = {name for name, execution in inspection.units.items() if execution.rounds_activations}
    in_integer = [unit for unit in units if unit.mode in (Mode.STATIC, Mode.DYNAMIC) or unit.name in rounding]
    by_units = Work(integer=sum(u.multiplies for u in in_integer), total=sum(u.multiplies for u in units))
    work = inspection.work or by_units
    return work.integer / work.total if work.total else None


def _multiplies(unit: Unit, execution: Execution | None, sizes: Mapping[str, int]) -> int:
    """A layer's own count leaves out the zeros that a file pads it with. It knows nothing of a recurrence's steps."""
    own, counted = multiplies(unit, sizes), execution.multiplies if execution else 0
    return (counted or own) if unit.kind is Kind.RECURRENT else (own or counted)


def _mode_and_reason(planned: UnitPlan | None, execution: Execution | None) -> tuple[Mode, str]:
    if execution is None:
        return (planned.mode, planned.reason) if planned else (Mode.FLOAT, "not found in the quantized file")
    if execution.fell_back:
        return execution.mode, "the file asks for an integer kernel, but the runtime has none for it"
    if planned is None:
        return execution.mode, "the file leaves it in float" if execution.mode is Mode.FLOAT else "as the file asks"
    if planned.mode is execution.mode or (planned.mode is Mode.DYNAMIC and execution.rounds_activations):
        return planned.mode, planned.reason
    return execution.mode, f"planned as {planned.mode}, and run by the runtime as {execution.mode}"
