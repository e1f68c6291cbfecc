"""Follows through a network how far each channel can move, from the weights alone.

No threshold on a weight's size would be sound: a tiny weight may meet a huge input, or a huge reader. So nothing is
assumed of the sizes of the inputs. Each input channel is followed by itself, and a term counts as negligible only
beside the terms that the same input puts into the same sum. Scaling any channel, and the weights that read it by the
inverse, leaves that ratio as it was.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from quantkit.backends.trimming.functions import MUL, Function
from quantkit.model.arithmetic import Array
from quantkit.model.graph import Kind, Unit

_NEGLIGIBLE = 2.0**-24  # of a sum: float32's own rounding
_LARGEST = float(np.finfo(np.float32).max)

# The causes of movement. A channel is dead only if it is negligible under each of them.
# The nearest layer's inputs, each taken to be of size 1. Estimates drift over many layers, and this one has no past.
_NEAREST = 0
_BORDERS = 1  # padding, which makes a constant other than zero differ near the edges
_FIRST_INPUT = 2  # one for each input channel
_INPUTS = 128  # beyond so many, they share


@dataclass(frozen=True, kw_only=True, eq=False)
class Reach:
    """Of each channel of a tensor."""

    rest: Array  # its value away from the borders where all inputs are zero
    low: Array  # proven bounds
    high: Array
    power: Array  # [causes, channels]: an estimate of the square of its distance from `rest`

    @classmethod
    def of_input(cls, width: int, first: int, clamp: tuple[float, float]) -> Self:
        """Of a tensor that is only known to be clamped. `first` counts the channels of those that came before."""
        power = np.zeros((_FIRST_INPUT + _INPUTS, width))
        power[_NEAREST] = power[_FIRST_INPUT + (first + np.arange(width)) % _INPUTS, np.arange(width)] = 1
        ones = np.ones(width)
        return cls(rest=0 * ones, low=-_LARGEST * ones, high=_LARGEST * ones, power=power).clamped(clamp)

    @classmethod
    def of_constant(cls, values: Array) -> Self:
        values = values.astype(np.float64)
        return cls(rest=values, low=values, high=values, power=np.zeros((_FIRST_INPUT + _INPUTS, len(values))))

    @classmethod
    def joined(cls, parts: Sequence["Reach"]) -> Self:
        return cls(**{key: np.concatenate([vars(part)[key] for part in parts], -1) for key in vars(parts[0])})

    def taken(self, channels: Array) -> Self:
        return replace(self, **{key: values[..., channels] for key, values in vars(self).items()})

    @property
    def size(self) -> Array:
        """The square of its likely magnitude."""
        return np.asarray(np.square(self.rest) + self.power.max(0))

    @property
    def is_zero(self) -> Array:
        """Beside the largest channel."""
        return np.asarray(self.size <= _NEGLIGIBLE**2 * self.size.max())

    def clamped(self, clamp: tuple[float, float]) -> Self:
        limits = np.clip(clamp, -_LARGEST, _LARGEST)
        rest, low, high = (np.clip(values, *limits) for values in (self.rest, self.low, self.high))
        return replace(self, rest=rest, low=low, high=high, power=np.minimum(self.power, np.square(high - low)))

    def padded(self) -> Self:
        """With zeros around it."""
        power = self.power.copy()
        power[_BORDERS] += np.square(self.rest)
        return replace(self, low=np.minimum(self.low, 0), high=np.maximum(self.high, 0), power=power)


def after_function(function: Function, operands: Sequence[Reach]) -> Reach:
    rest = function.of(*(each.rest for each in operands))
    if function.is_monotone:
        corners = [function.of(*ends) for ends in itertools.product(*((each.low, each.high) for each in operands))]
        low, high = np.min(corners, 0), np.max(corners, 0)
    else:
        moves = np.any([each.low != each.high for each in operands], 0)
        low, high = np.where(moves, -_LARGEST, rest), np.where(moves, _LARGEST, rest)
    return Reach(rest=rest, low=low, high=high, power=np.sum(_terms(function, operands), 0))


def felt_by_function(function: Function, operands: Sequence[Reach], felt: Array) -> list[Array]:
    """For each operand, the channels whose movement shows in the `felt` channels of the result."""
    terms = _terms(function, operands)
    negligible = _NEGLIGIBLE**2 * np.sum(terms, 0)
    return [felt & ~(term <= negligible).all(0) for term in terms]  # so a NaN is felt


def _terms(function: Function, operands: Sequence[Reach]) -> list[Array]:
    if function is MUL:
        left, right = operands
        return [left.power * right.size, right.power * left.size]
    return [each.power for each in operands]


def after_layer(unit: Unit, source: Reach) -> Reach:
    source, weights = _as_read(unit, source), _by_cell(unit)
    rising, falling = np.maximum(weights, 0).sum(1), np.minimum(weights, 0).sum(1)
    bias = 0 if unit.bias is None else unit.bias

    def times(values: Array, matrix: Array) -> Array:
        return np.asarray(values * matrix[:, 0] if unit.kind is Kind.DEPTHWISE else values @ matrix.T)

    power = source.power.copy()
    if unit.kind is not Kind.DEPTHWISE:
        power[_NEAREST] = power[_NEAREST] > 0
    return Reach(
        rest=times(source.rest, rising + falling) + bias,
        low=times(source.low, rising) + times(source.high, falling) + bias,
        high=times(source.high, rising) + times(source.low, falling) + bias,
        power=times(power, np.square(weights).sum(1)),
    )


def felt_by_layer(unit: Unit, source: Reach, felt: Array) -> Array:
    """The input channels whose movement shows in the `felt` output channels."""
    power, squares = _as_read(unit, source).power, np.square(_by_cell(unit)).sum(1)
    if unit.kind is Kind.DEPTHWISE:
        return np.asarray(felt & (squares[:, 0] != 0))
    sums = power @ squares[felt].T
    shares = power * (np.divide(1, sums, out=np.zeros_like(sums), where=sums != 0) @ squares[felt])
    return np.asarray(~(shares <= _NEGLIGIBLE**2).all(0))


def folded_bias(unit: Unit, source: Reach, removed: Array) -> Array:
    """What the `removed` input channels add to each output at rest."""
    return np.asarray(_by_cell(unit).sum(1)[:, removed] @ source.rest[removed])


def _as_read(unit: Unit, source: Reach) -> Reach:
    """Neither a padded layer nor one without room for a bias can take over a constant, unless that is zero."""
    pads = unit.window.pads if unit.window else ()
    may_pad = max(unit.window.size) > 1 if unit.window and pads is None else np.any(pads)
    return source.padded() if may_pad or not (unit.takes_bias or unit.kind is Kind.DEPTHWISE) else source


def _by_cell(unit: Unit) -> Array:
    """[outputs, cells of the window, inputs of a group], in float64, where the squares of tiny weights stay above 0."""
    assert unit.weights
    width = unit.input_channels // unit.weights.shape[0]
    return unit.weights.read().astype(np.float64).reshape(unit.output_channels, -1, width)
