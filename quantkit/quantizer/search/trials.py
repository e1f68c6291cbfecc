"""Tries plans through the evaluator, and keeps the record of what each gave."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from quantkit.model.fidelity import Trial
from quantkit.model.graph import Mode, Unit
from quantkit.model.plan import Plan
from quantkit.quantizer.job import Choice, Choices
from quantkit.quantizer.placement.costs import Costs
from quantkit.quantizer.placement.modes import place
from quantkit.quantizer.planner import Planner
from quantkit.quantizer.search.budget import Budget
from quantkit.quantizer.search.evaluator import Evaluator, sqnr


@dataclass(frozen=True, kw_only=True, eq=False)
class Attempt:
    decided: Choices  # what the search changed; the other units follow from the table
    sqnr_db: float
    metric_drop: float | None


class Search:
    def __init__(self, planner: Planner, evaluator: Evaluator, costs: Costs, budget: Budget) -> None:
        self.planner, self.evaluator, self.costs, self.budget, self.job = planner, evaluator, costs, budget, planner.job
        self.trials: dict[Attempt, Trial] = {}
        self._last: tuple[Choices, Plan] | None = None

    def choices(self, decided: Choices) -> Choices:
        return place(self.job, self.planner.stats, decided)

    def plan(self, decided: Choices) -> Plan:
        if not self._last or self._last[0] is not decided:
            self._last = decided, self.planner.plan(self.choices(decided))
        return self._last[1]

    def attempt(self, label: str, decided: Choices) -> Attempt:
        plan = self.plan(decided)
        found = sqnr(self.evaluator.expected, self.evaluator.answers(plan))
        if self.budget.min_sqnr is not None and found >= self.budget.min_sqnr:
            found = min(found, self.evaluator.reported_sqnr(plan))
        drop = None if self.budget.max_drop is None else self.evaluator.metric_drop(plan)
        attempt = Attempt(decided=decided, sqnr_db=found, metric_drop=drop)
        self.trials[attempt] = Trial(label, sqnr_db=found, metric=None if drop is None else -drop)
        return attempt

    def suffices(self, attempt: Attempt, floor: float) -> bool:
        """`floor` is the least SQNR where the user states no budget."""
        return self.budget.allows(attempt.sqnr_db, attempt.metric_drop) if self.budget else attempt.sqnr_db >= floor

    def changeable(self, decided: Choices, modes: Collection[Mode]) -> list[Unit]:
        """The units in these modes whose mode the recipe leaves open."""
        choices, job = self.choices(decided), self.job
        is_open = (self.budget or job.recipe.mode == "auto") and not job.recipe.integer_only
        return [
            unit
            for unit in job.graph.units
            if is_open and choices[unit.name].mode in modes and job.settings[unit.name].mode == job.recipe.mode
        ]

    def in_float(self, units: Sequence[Unit], reason: str) -> dict[str, Choice]:
        """The units with float activations. Their weights stay integers where the target can store them so."""

        def mode(unit: Unit) -> Mode:
            stores = Mode.WEIGHT_ONLY in self.job.kernel(unit).modes and Mode.WEIGHT_ONLY not in unit.refusals
            return Mode.WEIGHT_ONLY if unit.weights and stores else Mode.FLOAT

        return {unit.name: Choice(mode(unit), reason) for unit in units}

    def report(self, kept: Attempt) -> list[Trial]:
        return [replace(trial, kept=attempt is kept) for attempt, trial in self.trials.items()]
