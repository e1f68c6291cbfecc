"""Mixed precision: spends time where it buys the most fidelity, until the plan is good enough."""

import bisect
import itertools
import math
from collections.abc import Sequence
from enum import StrEnum

from quantkit.model.graph import Kind, Mode, Unit
from quantkit.quantizer.job import Choice, Choices
from quantkit.quantizer.search.constants import held_in_float, store_constants
from quantkit.quantizer.search.evaluator import noise_power, sqnr
from quantkit.quantizer.search.per_token import per_token_choices
from quantkit.quantizer.search.sensitivity import NoiseOf, Stretch, measure
from quantkit.quantizer.search.trials import Attempt, Search

_GATES = (Kind.SIGMOID, Kind.TANH, Kind.MUL, Kind.POINTWISE, Kind.SOFTMAX, Kind.PRODUCT)


class _Part(StrEnum):
    """What can go to float, the cheapest first."""

    GATES = "gates"  # between float gates, each channel can have a scale of its own
    ACTIVATIONS = "activations"
    WEIGHTS = "weights"


def best_plan(search: Search, decided: Choices) -> Attempt:
    """The first plan that suffices, going from the fastest to the most faithful; or else the nearest."""
    tuning = search.job.tuning
    held = held_in_float(search, decided)
    best = _first_attempt(search, {**decided, **held})
    for part in _Part:
        if not search.suffices(best, tuning.enough_db if part is _Part.GATES else tuning.floor_db):
            best = _Fallback(search, part, best).apply()
    return store_constants(search, held, best) if held else best


def _first_attempt(search: Search, decided: Choices) -> Attempt:
    by_table = None
    if search.budget:  # a budget asks for the fastest plan, so nothing is spent unasked
        by_table = search.attempt("the target's table", decided)
        if search.suffices(by_table, search.job.tuning.floor_db):
            return by_table
    per_token = per_token_choices(search.planner, search.choices(decided), search.costs, thrifty=not search.budget)
    if per_token:
        return search.attempt("a scale for each row where it pays", {**decided, **per_token})
    return by_table or search.attempt("the target's table", decided)


class _Fallback:
    """Sends one part of some units back to float."""

    def __init__(self, search: Search, part: _Part, start: Attempt) -> None:
        self._search, self._part, self._start = search, part, start
        self._tuning = search.job.tuning

    def apply(self) -> Attempt:
        """Takes as few units as will do, those first that cause the most error for their cost."""
        search, start, tuning = self._search, self._start, self._tuning
        units = self._units()
        if not units:
            return start
        all_float = self._in_float(units, f"the model is too far from float with integer {self._part}")
        limit = search.attempt(f"{self._part} in float, wherever they may be", {**start.decided, **all_float})
        gains_little = limit.sqnr_db < start.sqnr_db + tuning.clear_gain_db
        if search.budget and not search.suffices(limit, tuning.floor_db):
            return start if self._part is _Part.GATES and gains_little else limit
        if not search.budget and gains_little:
            return start
        stretches = self._by_merit(units, limit)
        attempts = {0: start, len(stretches): limit}

        def attempt(count: int) -> Attempt:
            if count not in attempts:
                label = f"{self._part} in float in the {count} noisiest of {len(stretches)} stretches"
                attempts[count] = search.attempt(label, self._decided(stretches, count))
            return attempts[count]

        def suffices(count: int) -> bool:
            return search.suffices(attempt(count), min(tuning.floor_db, limit.sqnr_db - tuning.clear_gain_db / 2))

        count = 0 if search.budget or self._part is _Part.WEIGHTS else self._bargains(stretches, limit)
        if not suffices(count):
            count = bisect.bisect_left(range(len(stretches)), True, count, key=suffices)
        return attempt(count)

    def _units(self) -> list[Unit]:
        search, decided = self._search, self._start.decided
        if self._part is _Part.GATES:
            return [unit for unit in search.changeable(decided, [Mode.STATIC]) if unit.kind in _GATES]
        if self._part is _Part.ACTIVATIONS:
            return search.changeable(decided, [Mode.STATIC, Mode.DYNAMIC])
        smallest_first = sorted(search.changeable(decided, [Mode.WEIGHT_ONLY]), key=_size)
        if search.budget:
            return smallest_first
        room = sum(map(_size, search.job.graph.units)) * self._tuning.most_float_weights
        totals = list(itertools.accumulate(map(_size, smallest_first)))
        return smallest_first[: bisect.bisect_right(totals, room)]

    def _in_float(self, units: Sequence[Unit], reason: str) -> Choices:
        if self._part is _Part.WEIGHTS:
            return {unit.name: Choice(Mode.FLOAT, reason) for unit in units}
        return self._search.in_float(units, reason)

    def _decided(self, stretches: Sequence[Stretch], count: int) -> Choices:
        decided = dict(self._start.decided)
        total = sum(stretch.noise for stretch in stretches) or 1
        for stretch in stretches[:count]:
            share = f"{stretch.noise / total:.0%} of the error that integer {self._part} caused at the outputs"
            decided |= self._in_float(stretch.units, f"it is in a stretch that made {share}")
        return decided

    def _by_merit(self, units: Sequence[Unit], limit: Attempt) -> list[Stretch]:
        search = self._search
        before = search.choices(self._start.decided)
        time_before = search.costs.of(before)

        def cost(stretch: Stretch) -> float:
            if self._part is _Part.WEIGHTS:
                return sum(map(_size, stretch.units))
            return search.costs.of({**before, **self._in_float(stretch.units, "")}) - time_before

        noise_of = self._probe_against_float(limit) if self._part is _Part.GATES else self._probe_against(limit)
        stretches = measure(search.job.graph, units, noise_of, self._tuning)
        return sorted(stretches, key=lambda stretch: -stretch.noise / max(cost(stretch), 1))

    def _probe_against(self, limit: Attempt) -> NoiseOf:
        """All probes share their channel scales and their rounded weights, so only the probed units differ."""
        search, planner = self._search, self._search.planner
        before, after = search.choices(self._start.decided), search.choices(limit.decided)
        rescaling = planner.rescale(after if self._part is _Part.WEIGHTS else before)
        rounded_for = None if self._part is _Part.WEIGHTS else before
        clean = search.evaluator.answers(planner.plan(after, rescaling, rounded_for))

        def noise_of(noisy: Sequence[Unit]) -> float:
            choices = {**after, **{unit.name: before[unit.name] for unit in noisy}}
            return noise_power(sqnr(clean, search.evaluator.answers(planner.plan(choices, rescaling, rounded_for))))

        return noise_of

    def _probe_against_float(self, limit: Attempt) -> NoiseOf:
        """Gates change the channel scales, so each probe is a plan of its own. It also has all the limit's noise."""
        search = self._search

        def noise_of(noisy: Sequence[Unit]) -> float:
            names = {unit.name for unit in noisy}
            decided = {name: choice for name, choice in limit.decided.items() if name not in names}
            answers = search.evaluator.answers(search.plan(decided))
            return max(noise_power(sqnr(search.evaluator.expected, answers)) - noise_power(limit.sqnr_db), 0)

        return noise_of

    def _bargains(self, stretches: Sequence[Stretch], limit: Attempt) -> int:
        """How many of the stretches gain more fidelity than their time is worth."""
        search, tuning = self._search, self._tuning
        most_time = tuning.most_time_for_bargains * search.costs.of(search.choices(self._start.decided))

        def worth(count: int) -> float:
            time = search.costs.of(search.choices(self._decided(stretches, count)))
            if time > most_time:
                return -math.inf
            noise = noise_power(limit.sqnr_db) + sum(stretch.noise for stretch in stretches[count:])
            return min(-10 * math.log10(noise), tuning.enough_db) - tuning.db_per_doubled_time * math.log2(time)

        return max(range(len(stretches) + 1), key=worth)


def _size(unit: Unit) -> int:
    return math.prod(unit.weights.shape) if unit.weights else 0
