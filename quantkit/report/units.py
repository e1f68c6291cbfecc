"""Joins what the plan, the runtime and the probes say of each unit."""

from collections.abc import Mapping
from dataclasses import replace

from quantkit.model.backend import Execution
from quantkit.model.fidelity import MAX_DB
from quantkit.model.graph import Graph, Mode
from quantkit.model.plan import Plan, UnitPlan
from quantkit.report.facts import UnitFacts
from quantkit.report.overview import unit_facts
from quantkit.report.probes import Probe
from quantkit.report.work import multiplies

# What one 8-bit grid leaves of a well-behaved tensor. A fall from exact to here is no unit's fault.
_CLEAN_DB = 40.0


def describe_units(
    graph: Graph,
    plan: Plan | None,
    executions: Mapping[str, Execution],
    float_executions: Mapping[str, Execution],
    probes: Mapping[str, Probe],
    sizes: Mapping[str, int],
) -> list[UnitFacts]:
    sizes = {**sizes, **{name: probe.size for name, probe in probes.items()}}
    measured = {name: db for name, probe in probes.items() if (db := probe.sqnr_db) is not None}
    # A tap may show a float unit's output after its reader's grid. That noise is the reader's, so a static reader
    # is held against what arrived before the grid.
    after_grid: dict[str, float] = {}
    before_grid: dict[str, float] = {}
    described = []
    for unit in graph.units:
        execution = executions.get(unit.name)
        facts = unit_facts(unit, *_mode_and_reason(plan.units[unit.name] if plan else None, execution))
        arriving = before_grid if facts.mode is Mode.STATIC else after_grid
        incoming = min((arriving.get(name, MAX_DB) for name in unit.inputs), default=MAX_DB)
        for name in unit.outputs:
            after_grid[name] = measured.get(name, incoming)
            before_grid[name] = max(after_grid[name], incoming) if facts.mode is Mode.FLOAT else after_grid[name]
        sqnr = min((measured[name] for name in unit.outputs if name in measured), default=None)
        drop = None if sqnr is None else min(incoming, _CLEAN_DB) - min(sqnr, _CLEAN_DB)
        facts = replace(facts, multiplies=multiplies(unit, sizes), sqnr_db=sqnr, drop_db=drop)
        if execution:
            facts = replace(facts, kernel=execution.kernel, seconds=execution.seconds)
            facts = replace(facts, fell_back=execution.fell_back, saturates=execution.saturates)
        if unit.name in float_executions:
            facts = replace(facts, float_seconds=float_executions[unit.name].seconds)
        described.append(facts)
    return described


def _mode_and_reason(planned: UnitPlan | None, execution: Execution | None) -> tuple[Mode, str]:
    if execution is None:
        return (planned.mode, planned.reason) if planned else (Mode.FLOAT, "not found in the quantized file")
    if execution.fell_back:
        return execution.mode, "the file asks for an integer kernel, but the runtime has none for it"
    if planned is None:
        return execution.mode, "the file leaves it in float" if execution.mode is Mode.FLOAT else "as the file asks"
    if planned.mode is execution.mode:
        return planned.mode, planned.reason
    return execution.mode, f"planned as {planned.mode}, and run by the runtime as {execution.mode}"
