"""Finds the few units that cost the most fidelity or time, the likely cause, and recipe lines that would change it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quantkit.model.graph import Graph, Mode, Unit
from quantkit.model.plan import Plan
from quantkit.model.target import Target
from quantkit.recipe.rules import settings_by_unit
from quantkit.recipe.settings import Recipe
from quantkit.report.facts import Distribution, Finding, UnitFacts
from quantkit.report.grids import GridFit, distribution, fit, grid_of
from quantkit.report.probes import Probe
from quantkit.report.wording import duration

Rules = dict[str, dict[str, str | bool]]  # settings by unit name

_FAITHFUL_DB = 35.0  # a result this close to float needs no mending
_DOUBLED_DB = 3.0
_MOST_NOISY, _MOST_SLOW, _MOST_PLOTS = 3, 2, 6
_MOST_READERS = 8  # that one finding moves off a tensor's grid
_EXPLAINS_DB = 6.0  # a grid is the cause if it makes a quarter of a unit's added noise
_UNEVEN, _PEAKED = 8, 16  # ratios that take 3 and 4 of the 8 bits
_SLOWER, _WORTH_SHARE, _LARGE_SHARE = 1.5, 0.05, 0.25


class Diagnosis:
    def __init__(
        self,
        graph: Graph,
        units: Sequence[UnitFacts],
        probes: Mapping[str, Probe],
        plan: Plan | None,
        recipe: Recipe,
        target: Target,
    ) -> None:
        self._graph, self._probes, self._plan, self._recipe, self._target = graph, probes, plan, recipe, target
        self._facts = {unit.name: unit for unit in units}
        self._settings = settings_by_unit(recipe, graph)
        measured = [unit for unit in graph.units if self._is_quantized(unit) and self._facts[unit.name].drop_db]
        self._noisiest = sorted(measured, key=lambda unit: -_added_noise(self._facts[unit.name]))

    def of_fidelity(self, sqnr_db: float | None) -> list[Finding]:
        if sqnr_db is None or sqnr_db >= _FAITHFUL_DB:
            return []
        findings: list[Finding] = []
        covered: set[str] = set()
        for unit in self._noisiest:
            facts = self._facts[unit.name]
            if (facts.drop_db or 0) >= _DOUBLED_DB and unit.name not in covered and len(findings) < _MOST_NOISY:
                cause, rules = self._explain(unit)
                covered |= rules.keys()
                evidence = f"the signal falls by {facts.drop_db:.1f} dB here, to {facts.sqnr_db:.1f} dB."
                findings.append(
                    Finding(unit=unit.name, costs="fidelity", evidence=evidence, cause=cause, recipe=as_toml(rules))
                )
        return findings

    def of_time(self) -> list[Finding]:
        total = sum(facts.seconds or 0 for facts in self._facts.values())
        findings = []
        for unit in sorted(self._graph.units, key=lambda unit: -(self._facts[unit.name].seconds or 0)):
            seconds = self._facts[unit.name].seconds
            if seconds and seconds >= _WORTH_SHARE * total and (slow := self._explain_time(unit, seconds, total)):
                evidence = f"takes {duration(seconds)}, {seconds / total:.0%} of the units' time."
                findings.append(
                    Finding(unit=unit.name, costs="time", evidence=evidence, cause=slow[0], recipe=as_toml(slow[1]))
                )
        return findings[:_MOST_SLOW]

    def distributions(self) -> list[Distribution]:
        """For each of the noisiest units, the tensor that its grid suits worst."""
        plots: dict[str, Distribution] = {}
        for unit in self._noisiest:
            if len(plots) < _MOST_PLOTS:
                worst = self._worst_fit(unit)
                tensor = worst.tensor if worst else next(name for name in unit.outputs if name in self._probes)
                grid = worst.grid if worst else None
                plots.setdefault(tensor, distribution(tensor, unit.name, self._probes[tensor], grid))
        return list(plots.values())

    def _is_quantized(self, unit: Unit) -> bool:
        return self._facts[unit.name].mode is not Mode.FLOAT or self._facts[unit.name].fell_back

    def _worst_fit(self, unit: Unit) -> GridFit | None:
        planned, mode = self._plan.units[unit.name] if self._plan else None, self._facts[unit.name].mode
        fits = [
            fit(tensor, probe, grid)
            for tensor in (*unit.outputs, *unit.inputs)
            if (probe := self._probes.get(tensor))
            and probe.expected.any()
            and (grid := grid_of(tensor, probe, unit, mode, planned))
        ]
        return min(fits, key=lambda found: found.sqnr_db, default=None)

    def _explain(self, unit: Unit) -> tuple[str, Rules]:
        worst = self._worst_fit(unit)
        if worst and 10 ** ((_EXPLAINS_DB - worst.sqnr_db) / 10) >= _added_noise(self._facts[unit.name]):
            return self._explain_grid(unit, worst)
        if unit.weights:
            return self._explain_weights(unit)
        return "It magnifies the rounding of its inputs.", self._moved([unit], [])

    def _explain_grid(self, unit: Unit, worst: GridFit) -> tuple[str, Rules]:
        settings, grid, is_output = self._settings[unit.name], worst.grid, worst.tensor in unit.outputs
        side = "output" if is_output else "input"
        off_grid = self._moved([unit, *(self._readers_on_grid(worst.tensor) if is_output else ())], [Mode.WEIGHT_ONLY])
        can_choose_range = self._plan is not None and self._facts[unit.name].mode is Mode.STATIC
        if worst.clipping > 0.5:
            reach = float(np.abs(self._probes[worst.tensor].extremes).max())
            cause = f"Its {side} reaches {reach:.3g}, and is cut off at {grid.low:.3g} to {grid.high:.3g}."
            if can_choose_range and settings.ranges != "minmax":
                return cause, {unit.name: {"ranges": "minmax"}}
            return f"{cause} Calibrate on samples that reach as far.", off_grid
        if worst.channel_spread >= _UNEVEN:
            spread = f"the widest reaches {worst.channel_spread:,.0f} times as far as the median one"
            return f"The channels of its {side} share one scale, and {spread}.", off_grid
        if worst.crest >= _PEAKED:
            cause = f"Rare outliers stretch the range of its {side} to {worst.crest:,.0f} times the typical value."
            trims = can_choose_range and settings.ranges == "minmax"
            return cause, {unit.name: {"ranges": "mse"}} if trims else off_grid
        return f"{grid.type.bits} bits hold its {side} to no more than {worst.sqnr_db:.1f} dB.", off_grid

    def _explain_weights(self, unit: Unit) -> tuple[str, Rules]:
        assert unit.weights
        facts, settings = self._facts[unit.name], self._settings[unit.name]
        stored = self._plan.units[unit.name].weights if self._plan else None
        if stored and stored.type.bits < 8:
            return f"{stored.type.bits} bits are too few for its weights.", {unit.name: {"weights": "int8"}}
        peaks = np.abs(unit.weights.read()).max(-1, initial=0)
        spread = float(peaks.max() / np.median(peaks[peaks > 0])) if peaks.any() else 1.0
        if spread >= 2 and stored and not settings.per_channel:
            cause = f"Its weights share one scale, and the widest channel is {spread:,.0f} times the median one."
            return cause, {unit.name: {"per_channel": True}}
        if stored and settings.rounding == "nearest" and facts.mode is Mode.STATIC:
            cause = "Its weights are rounded to the nearest step, and the errors add up in its output."
            return cause, {unit.name: {"rounding": "compensated", "bias_correction": True}}
        return "Its output is sensitive to the rounding of its weights and input.", self._moved([unit], [])

    def _explain_time(self, unit: Unit, seconds: float, total: float) -> tuple[str, Rules] | None:
        facts, kernel = self._facts[unit.name], self._target.kernels.get(unit.kind)
        if facts.fell_back:
            return "It runs in float all the same, and pays for the conversions.", self._moved([unit], [])
        if facts.mode is Mode.FLOAT:
            if not unit.weights or seconds < _LARGE_SHARE * total:
                return None
            kept_by_recipe = self._plan is None or self._settings[unit.name].mode == "float"
            rules: Rules = {unit.name: {"mode": "auto"}} if kernel and kept_by_recipe else {}
            return f"It computes in float: {facts.reason.rstrip('.')}.", rules
        if facts.float_seconds and seconds > _SLOWER * facts.float_seconds and not self._target.keeps_slow_kernels:
            cause = f"Its kernel, {facts.kernel}, is slower here than the float one: {duration(facts.float_seconds)}."
            return cause, self._moved([unit], [])
        return None

    def _readers_on_grid(self, tensor: str) -> Iterator[Unit]:
        """The units that would put `tensor` back on a grid, up to the next that has weights."""
        waiting = [tensor]
        seen: set[str] = set()
        for name in waiting:
            for reader in self._graph.readers(name):
                if self._is_quantized(reader) and reader.name not in seen and len(seen) < _MOST_READERS:
                    seen.add(reader.name)
                    waiting.extend(() if reader.weights else reader.outputs)
                    yield reader

    def _moved(self, units: Sequence[Unit], modes: Sequence[Mode]) -> Rules:
        """Each unit in the first of `modes` that it can take, or else in float."""
        if self._recipe.integer_only:
            return {}
        rules: Rules = {}
        for unit in units:
            kernel = self._target.kernels.get(unit.kind)
            takes = [mode for mode in modes if kernel and mode in kernel.modes and mode not in unit.refusals]
            rules[unit.name] = {"mode": next(iter(takes), Mode.FLOAT).value}
            if self._settings[unit.name].activations == "int16":
                rules[unit.name]["activations"] = "auto"
        return rules


def _added_noise(facts: UnitFacts) -> float:
    """The noise in a unit's output that its inputs did not bring, as a share of the signal."""
    return float(10 ** (-(facts.sqnr_db or 0) / 10) * (1 - 10 ** (-(facts.drop_db or 0) / 10)))


def as_toml(rules: Rules) -> str:
    return "\n".join(
        "[[rules]]\n" + "".join(f"{key} = {_toml_value(value)}\n" for key, value in {"name": name, **settings}.items())
        for name, settings in rules.items()
    )


def _toml_value(value: str | bool) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08X}" for c in value) + '"'
