"""The zero point that all rows share where each has a scale of its own."""

import math

import numpy as np

from quantkit.model.arithmetic import Array, IntType, QParams
from quantkit.model.graph import Graph, Kind
from quantkit.model.plan import TokenScales

_TYPE = IntType.U8
_LEAST_SCALE = 1e-30  # only keeps a row of zeros from dividing by zero
_COARSER_FOR_A_PASS = 1.08  # the step may grow so much where that spares looking for the low end of each row
_STRIDE = 4  # between the zero points that are tried
_LEAST_CODES = 16  # on each side of zero, since a fresh row may reach where calibration saw nothing
_KEEP_SIGN = frozenset({Kind.MOVE, Kind.MAX_POOL, Kind.AVERAGE_POOL, Kind.MEAN, Kind.CONCAT})


def token_scales(graph: Graph, tensor: str, tokens: Array | None, low: float | None, *, centred: bool) -> TokenScales:
    """A row's scale is the least that fits both its ends. So no zero point clips, and the best gives fine steps.

    `tokens` are typical rows, and `low` is the least value of any channel, both as they are rounded.
    """
    if not centred and _is_never_negative(graph, tensor):
        return _scales(0, _LEAST_SCALE, measures_low=False)
    if tokens is None or not np.isfinite(tokens).all() or not tokens.any():
        return _scales(_TYPE.middle, _LEAST_SCALE, measures_low=True)
    highs = tokens.max(1)
    zero_point, step = best_zero_point(highs, tokens.min(1))
    if low is not None and low < 0 and _has_a_least_value(graph, tensor):
        bounded_zero_point, bounded_step = best_zero_point(highs, np.full_like(highs, low))
        if bounded_step < _COARSER_FOR_A_PASS * step:
            return _scales(bounded_zero_point, -low / bounded_zero_point, measures_low=False)
    return _scales(zero_point, _LEAST_SCALE, measures_low=True)


def best_zero_point(highs: Array, lows: Array) -> tuple[int, float]:
    """For rows with these ends. Beside it, the root mean square of their steps."""
    candidates = np.arange(_LEAST_CODES, _TYPE.high - _LEAST_CODES, _STRIDE)[:, None]
    squares = np.square(np.maximum(highs / (_TYPE.high - candidates), -lows / candidates)).mean(1)
    return int(candidates[squares.argmin(), 0]), float(np.sqrt(squares.min()))


def _scales(zero_point: int, least: float, *, measures_low: bool) -> TokenScales:
    qparams = QParams(type=_TYPE, scale=1.0, zero_point=zero_point)
    return TokenScales(qparams=qparams, least=max(least, _LEAST_SCALE), measures_low=measures_low)


def _has_a_least_value(graph: Graph, tensor: str) -> bool:
    """As GELU has, which nearly every row comes close to."""
    writer = graph.producers.get(tensor)
    return writer is not None and writer.kind is Kind.POINTWISE and math.isfinite(writer.flat_outside[0])


def _is_never_negative(graph: Graph, tensor: str) -> bool:
    reached, seen = [tensor], {tensor}
    for name in reached:
        writer = graph.producers.get(name)
        if writer and writer.clamp[0] >= 0:
            continue
        if not (writer and writer.kind in _KEEP_SIGN and writer.inputs):
            return False
        reached += set(writer.inputs) - seen
        seen.update(writer.inputs)
    return True
