"""Lays the page's plots out. Positions are percentages of the plot's width and height, from its top left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.report.facts import Distribution, OperatorTime, UnitFacts

_TOP_DB = 60  # a unit that is closer to float is drawn at the top
_MOST_BARS = 8


@dataclass(frozen=True)
class ErrorPlot:
    points: list[tuple[float, float, int, UnitFacts]]  # x, y, the unit's number, the unit
    levels: list[tuple[float, int]]  # y, dB
    greatest_share: float  # of the noise, which fills the strip under the plot


@dataclass(frozen=True)
class Bar:
    label: str
    seconds: float
    width: float


@dataclass(frozen=True)
class Histogram:
    distribution: Distribution
    heights: list[float]
    kept: tuple[float, float]  # the left edge and the width


def error_plot(units: Sequence[UnitFacts]) -> ErrorPlot | None:
    shown = {index: min(unit.sqnr_db, _TOP_DB) for index, unit in enumerate(units) if unit.sqnr_db is not None}
    if not shown:
        return None
    bottom = 10 * math.floor(min(0, *shown.values()) / 10)
    top = max(10 * math.ceil(max(shown.values()) / 10), bottom + 20)

    def height(db: float) -> float:
        return round(100 * (top - db) / (top - bottom), 2)

    points = [(round(100 * (i + 0.5) / len(units), 3), height(db), i + 1, units[i]) for i, db in shown.items()]
    levels = [(height(db), db) for db in range(top, bottom - 1, -10 if top - bottom <= 80 else -20)]
    return ErrorPlot(points, levels, max(unit.noise_share or 0 for unit in units))


def time_bars(operators: Sequence[OperatorTime]) -> dict[str, list[Bar]]:
    """The costliest operators of each model, on one scale."""
    sides = {
        "Float": _costliest({entry.operator: entry.float_seconds for entry in operators}),
        "Quantized": _costliest({entry.operator: entry.quantized_seconds for entry in operators}),
    }
    longest = max((seconds for rows in sides.values() for _, seconds in rows), default=1)
    bars = {}
    for side, rows in sides.items():
        if rows:
            bars[side] = [Bar(label, seconds, round(100 * seconds / longest, 2)) for label, seconds in rows]
    return bars


def _costliest(seconds: dict[str, float]) -> list[tuple[str, float]]:
    rows = sorted((row for row in seconds.items() if row[1] > 0), key=lambda row: -row[1])
    if len(rows) <= _MOST_BARS + 1:
        return rows
    return [*rows[:_MOST_BARS], (f"{len(rows) - _MOST_BARS} others", sum(row[1] for row in rows[_MOST_BARS:]))]


def histogram(distribution: Distribution) -> Histogram:
    """Counts are drawn by their logarithm, or the outliers that set a range would not show."""
    tallest = math.log1p(max(distribution.counts))
    heights = [round(100 * math.log1p(count) / tallest, 1) for count in distribution.counts]
    left, right = (100 * (end - distribution.low) / (distribution.high - distribution.low) for end in distribution.kept)
    return Histogram(distribution, heights, (round(left, 2), round(right - left, 2)))
