"""How close a quantized model's outputs are to the float model's."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quantkit.model.arithmetic import Array

MAX_DB = 120.0  # about where float32's own rounding lies
_CHUNK = 1 << 16  # values at a time, so that a language model's logits need no large copy
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Trial:
    """One plan that a search tried."""

    label: str
    sqnr_db: float | None = None
    speedup: float | None = None
    metric: float | None = None
    kept: bool = False


def decibels(signal: float, noise: float) -> float:
    """The ratio of two powers, within ±MAX_DB."""
    if noise == 0:
        return MAX_DB
    if signal == 0:
        return -MAX_DB
    return max(-MAX_DB, min(MAX_DB, 10 * (math.log10(signal) - math.log10(noise))))


class NoiseMeter:
    """Sums each output's power and its error's over samples. Rows lose their mean: a shift of logits means nothing.

    Where two shapes differ, as after a detector's suppression step, what one side lacks counts as zero. Values that
    the float model makes non-finite are left out. Any other non-finite value turns its rows' whole power into noise.
    Strings count as right or wrong.
    """

    def __init__(self) -> None:
        # Signal and noise of the centred rows, then of the rows as they are.
        self._powers: dict[str, Array] = defaultdict(lambda: np.zeros(4))

    def add(self, expected: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        for name, values in expected.items():
            wanted = np.asarray(values)
            wanted, got = _same_shape(wanted, np.asarray(actual.get(name, np.empty(0, wanted.dtype))))
            self._powers[name] += _powers(wanted, got)

    def by_name(self) -> dict[str, float]:
        """Each output's SQNR in dB. One whose rows are constant has nothing but its mean, and is judged by that."""
        return {
            name: decibels(signal, noise) if signal > 1e-20 * whole_signal else decibels(whole_signal, whole_noise)
            for name, (signal, noise, whole_signal, whole_noise) in self._powers.items()
        }

    def worst(self) -> float:
        return min(self.by_name().values(), default=MAX_DB)


def _same_shape(a: Array, b: Array) -> tuple[Array, Array]:
    if a.shape == b.shape:
        return a, b
    if a.ndim != b.ndim:
        a, b = a.ravel(), b.ravel()
    shape = tuple(map(max, a.shape, b.shape))
    padded = np.zeros(shape, a.dtype), np.zeros(shape, b.dtype)
    for whole, part in zip(padded, (a, b), strict=True):
        whole[tuple(map(slice, part.shape))] = part
    return padded


def _powers(expected: Array, actual: Array) -> Array:
    total = np.zeros(4)
    if expected.size == 0:
        return total
    if not np.can_cast(expected.dtype, np.float64, "same_kind"):
        return np.tile([float(expected.size), np.count_nonzero(expected != actual)], 2)
    width = expected.shape[-1] if expected.ndim else 1
    expected, actual = expected.reshape(-1, width), actual.reshape(-1, width)
    step = max(1, _CHUNK // width)
    for start in range(0, len(expected), step):
        total += _row_powers(*(rows[start : start + step].astype(np.float64) for rows in (expected, actual)))
    return total


def _row_powers(expected: Array, actual: Array) -> Array:
    valid = np.isfinite(expected)
    broken = (valid & ~np.isfinite(actual)).any(-1)
    actual[broken] = 0
    expected, actual = (np.where(valid, rows, 0).clip(-_LARGEST, _LARGEST) for rows in (expected, actual))
    whole = [expected, expected - actual]
    count = valid.sum(-1, keepdims=True)
    shares = (valid & (count > 1)) / np.maximum(count, 1)
    centred = [rows - shares * rows.sum(-1, keepdims=True) for rows in whole]
    return np.array([np.square(rows).sum() for rows in centred + whole])
