"""Spends time where it buys the most fidelity, until the plan is good enough."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from quantkit.model.fidelity import Trial
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.model.plan import Plan
from quantkit.quantizer.budget import Budget
from quantkit.quantizer.costs import Costs
from quantkit.quantizer.door import Door, sqnr
from quantkit.quantizer.job import Choice, Choices
from quantkit.quantizer.placement import place
from quantkit.quantizer.planner import Planner
from quantkit.quantizer.row_scaling import rows_worth_scaling
from quantkit.quantizer.sensitivity import Stretch, measure

FLOOR_DB = 17.0  # without a budget, time is spent to reach this: 15 dB, and a margin for judging on few samples
_WITHIN_REACH_DB = 2.0  # where the floor cannot be had, a plan this near to the best one will do
_GATES = (Kind.SIGMOID, Kind.TANH, Kind.MUL, Kind.POINTWISE, Kind.SOFTMAX, Kind.PRODUCT)
_INTEGER = (Mode.STATIC, Mode.DYNAMIC)


@dataclass(frozen=True, kw_only=True, eq=False)
class Attempt:
    label: str
    decided: Choices  # what the search changed; the other units follow from the table
    sqnr_db: float
    metric_drop: float | None


class Search:
    def __init__(self, planner: Planner, door: Door, costs: Costs, budget: Budget) -> None:
        self.planner, self.door, self.costs, self.budget = planner, door, costs, budget
        self.trials: dict[Attempt, Trial] = {}
        self._job = planner.job
        self._last: tuple[Choices, Plan] | None = None

    def choices(self, decided: Choices) -> Choices:
        return place(self._job, self.planner.stats, decided)

    def plan(self, decided: Choices) -> Plan:
        if not self._last or self._last[0] is not decided:
            self._last = decided, self.planner.plan(self.choices(decided))
        return self._last[1]

    def attempt(self, label: str, decided: Choices) -> Attempt:
        plan = self.plan(decided)
        found = sqnr(self.door.expected, self.door.answers(plan))
        if self.budget.min_sqnr is not None and found >= self.budget.min_sqnr:
            found = min(found, self.door.reported_sqnr(plan))
        drop = None if self.budget.max_drop is None else self.door.metric_drop(plan)
        attempt = Attempt(label=label, decided=decided, sqnr_db=found, metric_drop=drop)
        self.trials[attempt] = Trial(label, sqnr_db=found, metric=None if drop is None else -drop)
        return attempt

    def within_budget(self, attempt: Attempt, floor: float = FLOOR_DB) -> bool:
        return self.budget.allows(attempt.sqnr_db, attempt.metric_drop) if self.budget else attempt.sqnr_db >= floor

    def run(self, decided: Choices) -> Attempt:
        """The first plan within the budget, going from the fastest to the most faithful; or else the nearest."""
        if self.budget:  # a budget asks for the fastest plan, so nothing is spent unasked
            best = self.attempt("the target's table", decided)
        if not self.budget or not self.within_budget(best):
            rows = rows_worth_scaling(self.planner, self.choices(decided), self.costs, thrifty=not self.budget)
            best = self.attempt(
                "a scale for each row where it pays" if rows else "the target's table", {**decided, **rows}
            )
        for step in (self._float_gates, self._float_activations, self._float_weights):
            if not self.within_budget(best):
                best = step(best)
        return best

    def changeable(self, decided: Choices, modes: Sequence[Mode]) -> list[Unit]:
        """The units in these modes whose mode the recipe leaves open."""
        choices, job = self.choices(decided), self._job
        is_open = (self.budget or job.recipe.mode == "auto") and not job.recipe.integer_only
        return [
            unit
            for unit in job.graph.units
            if is_open and choices[unit.name].mode in modes and job.settings[unit.name].mode == job.recipe.mode
        ]

    def in_float(self, units: Sequence[Unit], reason: str) -> dict[str, Choice]:
        """The units with float activations. Their weights stay integers where the target can store them so."""
        job = self._job
        return {
            unit.name: Choice(
                Mode.WEIGHT_ONLY
                if unit.weights and Mode.WEIGHT_ONLY in job.kernel(unit).modes and Mode.WEIGHT_ONLY not in unit.refusals
                else Mode.FLOAT,
                reason,
            )
            for unit in units
        }

    def _float_gates(self, best: Attempt) -> Attempt:
        """Between float gates, each channel can have a scale of its own."""
        gates = [unit for unit in self.changeable(best.decided, [Mode.STATIC]) if unit.kind in _GATES]
        if not gates:
            return best
        reason = "integer gates and activation functions cost this model too much fidelity"
        tried = self.attempt("gates in float", {**best.decided, **self.in_float(gates, reason)})
        return tried if tried.sqnr_db > best.sqnr_db + 1 else best

    def _float_activations(self, best: Attempt) -> Attempt:
        return self._relieve(best, self.changeable(best.decided, _INTEGER), "activations", self.in_float)

    def _float_weights(self, best: Attempt) -> Attempt:
        def whole(units: Sequence[Unit], reason: str) -> dict[str, Choice]:
            return {unit.name: Choice(Mode.FLOAT, reason) for unit in units}

        units = self.changeable(best.decided, [Mode.WEIGHT_ONLY])
        if not self.budget:  # unasked, at most a twentieth of the size goes to float weights
            sizes = {unit: math.prod(unit.weights.shape) for unit in self._job.graph.units if unit.weights}
            units, spent = sorted(units, key=sizes.__getitem__), 0
            units = [unit for unit in units if (spent := spent + sizes[unit]) <= sum(sizes.values()) / 20]
            units = [unit for unit in self._job.graph.units if unit in set(units)]
        return self._relieve(best, units, "weights", whole)

    def _relieve(
        self, best: Attempt, units: Sequence[Unit], what: str, relief: Callable[[Sequence[Unit], str], Choices]
    ) -> Attempt:
        """Gives `relief` to as few of the units as will do, those first that cause the most error for their cost."""
        if not units:
            return best
        relieved = {**best.decided, **relief(units, f"the fidelity asked for needs its {what} in float")}
        limit = self.attempt(
            f"all {what} in float" if self.budget or what == "activations" else "small weights in float", relieved
        )
        floor = min(FLOOR_DB, limit.sqnr_db - _WITHIN_REACH_DB)
        if self.within_budget(best, floor):
            return best
        if not self.within_budget(limit, floor):
            return limit
        stretches = self._by_merit(units, self.choices(best.decided), self.choices(relieved), what)
        total = sum(stretch.noise for stretch in stretches) or 1
        attempts = {len(stretches): limit}

        def suffices(count: int) -> bool:
            decided = dict(best.decided)
            for stretch in stretches[:count]:
                share = f"{stretch.noise / total:.0%} of the error"
                decided |= relief(stretch.units, f"rounding the {what} around it caused {share} at the outputs")
            changed = sum(len(stretch.steps) for stretch in stretches[:count])
            attempts[count] = self.attempt(f"the {what} of {changed} noisy units in float", decided)
            return self.within_budget(attempts[count], floor)

        return attempts[1 + bisect.bisect_left(range(1, len(stretches)), True, key=suffices)]

    def _by_merit(self, units: Sequence[Unit], before: Choices, after: Choices, what: str) -> list[Stretch]:
        # With the same divisors in every probe, no weight is rounded anew.
        rescaling = self.planner.rescale(before if what == "activations" else after)
        clean = self.door.answers(self.planner.plan(after, rescaling))

        def noise_of(noisy: Sequence[Unit]) -> float:
            plan = self.planner.plan({**after, **{unit.name: before[unit.name] for unit in noisy}}, rescaling)
            return float(10 ** (-sqnr(clean, self.door.answers(plan)) / 10))

        def cost(stretch: Stretch) -> float:
            if what == "weights":
                return sum(math.prod(unit.weights.shape) for unit in stretch.units if unit.weights)
            return self.costs.of(after, stretch.units) - self.costs.of(before, stretch.units)

        return sorted(measure(units, noise_of), key=lambda stretch: -stretch.noise / max(cost(stretch), 1))

    def report(self, kept: Attempt) -> list[Trial]:
        return [replace(trial, kept=attempt is kept) for attempt, trial in self.trials.items()]
