"""Applies a recipe's rules to the units of a graph."""

import fnmatch
from collections.abc import Mapping
from typing import Any

from quantkit.errors import RecipeError, did_you_mean
from quantkit.model.graph import Graph, Unit
from quantkit.recipe.check import MATCH_KEYS, UNIT_KEYS, check_agreement
from quantkit.recipe.settings import Recipe, Rule, UnitSettings


def settings_by_unit(recipe: Recipe, graph: Graph) -> dict[str, UnitSettings]:
    """The settings of each unit, by its name. A later rule wins, and a rule that matches nothing is an error."""
    units = {unit.name: unit for unit in graph.units}
    changes: dict[str, dict[str, Any]] = {}
    for number, rule in enumerate(recipe.rules, 1):
        names = _matches(rule, units)
        if not (names or _matches_a_folded_node(rule, graph)):
            raise RecipeError(_explain_miss(number, rule, units))
        for name in names:
            changes.setdefault(name, {}).update(rule.settings)
    shared: dict[str, Any] = {key: getattr(recipe, key) for key in UNIT_KEYS}
    settings = dict.fromkeys(units, UnitSettings(**shared))
    for name, changed in changes.items():
        settings[name] = UnitSettings(**(shared | changed))
        check_agreement(settings[name], recipe, f"The recipe's rules for {name!r}")
    return settings


def about_idle_rules(recipe: Recipe, graph: Graph) -> list[str]:
    """Warnings for the rules that match no unit, but a node that a rewrite took away."""
    units = {unit.name: unit for unit in graph.units}
    return [
        f"The recipe's rule {number} has no effect: what it matches was folded into a layer beside it. Name that layer."
        for number, rule in enumerate(recipe.rules, 1)
        if not _matches(rule, units)
    ]


def _matches_a_folded_node(rule: Rule, graph: Graph) -> bool:
    return bool(_matches(rule, {unit.name: unit for unit in graph.folded}))


def _matches(rule: Rule, units: Mapping[str, Unit]) -> list[str]:
    if rule.name is None:
        names = list(units)
    elif rule.name in units:
        names = [rule.name]
    else:
        return []
    if rule.pattern is not None:
        pattern = rule.pattern.replace("[", "[[]")  # brackets occur in names, and mean themselves
        names = [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    return [name for name in names if rule.kind in (None, units[name].kind)]


def _explain_miss(number: int, rule: Rule, units: Mapping[str, Unit]) -> str:
    asked = " and ".join(f"{key} {getattr(rule, key)!r}" for key in MATCH_KEYS if getattr(rule, key) is not None)
    found = _matches(Rule(name=rule.name, pattern=rule.pattern), units)
    if found:
        hint = f" Without the kind it matches: {', '.join(sorted({units[name].kind for name in found}))}."
    elif rule.name is not None and _matches(Rule(pattern=rule.name), units):
        hint = " For wildcards, write pattern in place of name."
    elif rule.pattern is not None and _matches(Rule(name=rule.name, pattern=f"*{rule.pattern}*"), units):
        hint = f" A pattern covers the whole name. Did you mean {'*' + rule.pattern.strip('*') + '*'!r}?"
    else:
        hint = did_you_mean(rule.name or rule.pattern or "", units)
    return f"The recipe's rule {number} matches nothing: no unit has {asked}.{hint} `quantkit inspect` lists the units."
