"""Spends time where it buys the most fidelity, until the plan is good enough."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from quantkit.model.graph import Kind, Mode, Unit
from quantkit.quantizer.job import Choice, Choices
from quantkit.quantizer.placement.costs import DB_PER_DOUBLED_TIME
from quantkit.quantizer.search.evaluator import sqnr
from quantkit.quantizer.search.per_token import per_token_choices
from quantkit.quantizer.search.sensitivity import Stretch, measure
from quantkit.quantizer.search.trials import Attempt, Search

FLOOR_DB = 17.0  # without a budget, any time is spent to reach this: 15 dB, and a margin for judging on few samples
_ENOUGH_DB = 40.0  # and none is spent beyond this
_MOST_FOR_BARGAINS = 1.25  # times the plan's time, between the two
_CLEAR_DB = 2.0  # a smaller difference is not worth a search
_FLOAT_WEIGHTS_UNASKED = 1 / 20  # of all weights
_GATES = (Kind.SIGMOID, Kind.TANH, Kind.MUL, Kind.POINTWISE, Kind.SOFTMAX, Kind.PRODUCT)


class _Part(StrEnum):
    """What can go to float, the cheapest first."""

    GATES = "gates"  # between float gates, each channel can have a scale of its own
    ACTIVATIONS = "activations"
    WEIGHTS = "weights"


def best_plan(search: Search, decided: Choices) -> Attempt:
    """The first plan that suffices, going from the fastest to the most faithful; or else the nearest."""
    table = "the target's table"
    if search.budget and search.suffices(best := search.attempt(table, decided), FLOOR_DB):
        return best  # a budget asks for the fastest plan, so nothing is spent unasked
    rows = per_token_choices(search.planner, search.choices(decided), search.costs, thrifty=not search.budget)
    if rows or not search.budget:
        best = search.attempt("a scale for each row where it pays" if rows else table, {**decided, **rows})
    for part in _Part:
        if not search.suffices(best, _ENOUGH_DB if part is _Part.GATES else FLOOR_DB):
            best = _MixedPrecision(search, part, best).apply()
    return best


@dataclass(frozen=True)
class _MixedPrecision:
    search: Search
    part: _Part
    start: Attempt

    def apply(self) -> Attempt:
        """Relieves as few units as will do, those first that cause the most error for their cost."""
        search, start, units = self.search, self.start, self._units()
        if not units:
            return start
        reason = f"the model is too far from float with integer {self.part}"
        limit = search.attempt(
            f"{self.part} in float, wherever they may be", {**start.decided, **self._relief(units, reason)}
        )
        if search.budget and not search.suffices(limit, FLOOR_DB):
            return start if self.part is _Part.GATES and limit.sqnr_db < start.sqnr_db + _CLEAR_DB else limit
        if not search.budget and limit.sqnr_db < start.sqnr_db + _CLEAR_DB:
            return start
        stretches = self._by_merit(units, limit)
        floor, attempts = min(FLOOR_DB, limit.sqnr_db - _CLEAR_DB / 2), {0: start, len(stretches): limit}

        def attempt(count: int) -> Attempt:
            if count not in attempts:
                label = f"{self.part} in float in the {count} noisiest of {len(stretches)} stretches"
                attempts[count] = search.attempt(label, self._decided(stretches, count))
            return attempts[count]

        count = 0 if search.budget or self.part is _Part.WEIGHTS else self._bargains(stretches, limit)
        if not search.suffices(attempt(count), floor):
            counts = range(len(stretches))
            count = bisect.bisect_left(counts, True, count, key=lambda n: search.suffices(attempt(n), floor))
        return attempt(count)

    def _units(self) -> list[Unit]:
        search, decided = self.search, self.start.decided
        if self.part is _Part.GATES:
            return [unit for unit in search.changeable(decided, [Mode.STATIC]) if unit.kind in _GATES]
        if self.part is _Part.ACTIVATIONS:
            return search.changeable(decided, [Mode.STATIC, Mode.DYNAMIC])
        units = sorted(search.changeable(decided, [Mode.WEIGHT_ONLY]), key=_size)
        room = math.inf if search.budget else sum(map(_size, search.job.graph.units)) * _FLOAT_WEIGHTS_UNASKED
        return units[: bisect.bisect_right(list(itertools.accumulate(map(_size, units))), room)]

    def _relief(self, units: Sequence[Unit], reason: str) -> Choices:
        if self.part is _Part.WEIGHTS:
            return {unit.name: Choice(Mode.FLOAT, reason) for unit in units}
        return self.search.in_float(units, reason)

    def _decided(self, stretches: Sequence[Stretch], count: int) -> Choices:
        decided, total = dict(self.start.decided), sum(stretch.noise for stretch in stretches) or 1
        for stretch in stretches[:count]:
            share = f"{stretch.noise / total:.0%} of the error that integer {self.part} caused at the outputs"
            decided |= self._relief(stretch.units, f"it is in a stretch that made {share}")
        return decided

    def _by_merit(self, units: Sequence[Unit], limit: Attempt) -> list[Stretch]:
        search, planner = self.search, self.search.planner
        before, after = search.choices(self.start.decided), search.choices(limit.decided)
        # With the same divisors in every probe no weight is rounded anew. But the divisors are what gates change.
        rescaling = (
            None if self.part is _Part.GATES else planner.rescale(after if self.part is _Part.WEIGHTS else before)
        )
        clean = search.evaluator.answers(planner.plan(after, rescaling)) if rescaling else search.evaluator.expected
        # Against float, a probe also measures all the noise that the limit has.
        background = 0.0 if rescaling else _power(limit.sqnr_db)

        def noise_of(noisy: Sequence[Unit]) -> float:
            if rescaling:
                choices: Choices = {**after, **{unit.name: before[unit.name] for unit in noisy}}
            else:
                names = {unit.name for unit in noisy}
                choices = search.choices({name: choice for name, choice in limit.decided.items() if name not in names})
            return max(_power(sqnr(clean, search.evaluator.answers(planner.plan(choices, rescaling)))) - background, 0)

        def cost(stretch: Stretch) -> float:
            if self.part is _Part.WEIGHTS:
                return sum(map(_size, stretch.units))
            return search.costs.of({**before, **self._relief(stretch.units, "")}) - search.costs.of(before)

        return sorted(measure(search.job.graph, units, noise_of), key=lambda part: -part.noise / max(cost(part), 1))

    def _bargains(self, stretches: Sequence[Stretch], limit: Attempt) -> int:
        """How many of the stretches gain more fidelity than their time is worth."""
        start = self.search.costs.of(self.search.choices(self.start.decided))

        def worth(count: int) -> float:
            noise = _power(limit.sqnr_db) + sum(stretch.noise for stretch in stretches[count:])
            time = self.search.costs.of(self.search.choices(self._decided(stretches, count)))
            if time > _MOST_FOR_BARGAINS * start:
                return -math.inf
            return min(-10 * math.log10(noise), _ENOUGH_DB) - DB_PER_DOUBLED_TIME * math.log2(time)

        return max(range(len(stretches) + 1), key=worth)


def _size(unit: Unit) -> int:
    return math.prod(unit.weights.shape) if unit.weights else 0


def _power(sqnr_db: float) -> float:
    return float(10 ** (-sqnr_db / 10))
