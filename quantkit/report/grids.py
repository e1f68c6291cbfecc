"""Tells how well a grid suits the values that a probe found in a tensor."""

from dataclasses import dataclass

import numpy as np

from quantkit.model.arithmetic import IntType, QParams
from quantkit.model.fidelity import decibels
from quantkit.model.graph import Mode, Unit
from quantkit.model.plan import UnitPlan
from quantkit.report.facts import Distribution
from quantkit.report.probes import Probe

_BINS = 64


@dataclass(frozen=True, kw_only=True)
class GridFit:
    tensor: str
    grid: QParams
    sqnr_db: float  # of the float values on this grid alone
    clipping: float  # the share of that noise that comes from values beyond its ends
    crest: float  # its reach over the values' root mean square
    channel_spread: float  # the widest channel's reach over the median channel's


def grid_of(tensor: str, probe: Probe, unit: Unit, mode: Mode, planned: UnitPlan | None) -> QParams | None:
    """The grid on which `unit` reads or writes `tensor`. Where no plan states it, the probe suggests it."""
    is_output = tensor in unit.outputs
    if planned and (planned.output_factors if is_output else planned.input_factors) is not None:
        return None  # the grid holds other values than the tensor
    if mode is Mode.DYNAMIC and not is_output:
        return QParams.spanning(float(probe.extremes.min()), float(probe.extremes.max()), IntType.U8)
    if planned:
        return dict(zip(unit.inputs + unit.outputs, planned.inputs + planned.outputs, strict=False)).get(tensor)
    if mode is not Mode.STATIC or probe.actual is None or not np.isfinite(probe.actual).all():
        return None
    levels = np.unique(probe.actual)
    if len(levels) < 2 or levels[-1] - levels[0] > 256 * np.diff(levels).min():
        return None  # not on an 8-bit grid
    # The picks may miss the ends of the grid, but neighbouring levels show its step.
    span = 255 * float(np.diff(levels).min())
    low, high = min(float(probe.extremes.min()), 0.0), max(float(probe.extremes.max()), 0.0)
    start = float(np.clip(span * low / ((high - low) or 1), levels[-1] - span, levels[0]))
    return QParams.spanning(start, start + span, IntType.U8)


def fit(tensor: str, probe: Probe, grid: QParams) -> GridFit:
    stored = probe.expected / probe.divisors
    noise = np.square((grid.dequantize(grid.quantize(stored)) - stored) * probe.divisors, dtype=np.float64)
    beyond = (stored < grid.low - grid.scale) | (stored > grid.high + grid.scale)
    peaks = np.abs(probe.extremes).max(0)
    typical = float(np.sqrt(np.square(stored, dtype=np.float64).mean()))
    return GridFit(
        tensor=tensor,
        grid=grid,
        sqnr_db=decibels(float(np.square(probe.expected, dtype=np.float64).sum()), float(noise.sum())),
        clipping=float(noise[beyond].sum() / (noise.sum() or 1)),
        crest=max(-grid.low, grid.high) / (typical or 1),
        channel_spread=float(peaks.max() / np.median(peaks[peaks > 0])) if peaks.any() else 1.0,
    )


def distribution(tensor: str, unit: str, probe: Probe, grid: QParams | None) -> Distribution:
    kept = (grid.low, grid.high) if grid else None
    values = np.append(probe.expected / probe.divisors, [probe.extremes.min(), probe.extremes.max()])
    ends = [0.0, float(values.min()), float(values.max()), *(kept or ())]
    counts, edges = np.histogram(values.astype(np.float64), _BINS, (min(ends), max(ends)))
    return Distribution(
        tensor=tensor, unit=unit, low=float(edges[0]), high=float(edges[-1]), counts=counts.tolist(), kept=kept
    )
