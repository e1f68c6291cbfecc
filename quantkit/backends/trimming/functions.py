"""The element-wise operators in NumPy, so that a constant channel can be followed through them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.model.arithmetic import Array


@dataclass(frozen=True)
class Function:
    """Of a unit's inputs, in their order and before its clamp. But for a product, its slopes are about 1 or less."""

    of: Callable[..., Array]
    is_monotone: bool = True  # in each input, so that its extremes lie at those of the inputs


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def _prelu(x: Array, slope: Array | float) -> Array:
    return np.where(x < 0, slope * x, x)


def leaky_relu(slope: float) -> Function:
    return Function(lambda x: _prelu(x, slope), is_monotone=slope >= 0)


def hard_sigmoid(slope: float, shift: float) -> Function:
    return Function(lambda x: np.clip(slope * x + shift, 0, 1))


def elu(alpha: float) -> Function:
    return Function(lambda x: np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x), is_monotone=alpha >= 0)


def gelu(*, by_tanh: bool) -> Function:
    if by_tanh:
        return Function(lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)), is_monotone=False)
    return Function(lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2, is_monotone=False)


IDENTITY = Function(np.asarray)  # of a unit that only clamps
ADD = Function(np.add)
SUB = Function(np.subtract)
MUL = Function(np.multiply)
MAXIMUM = Function(np.maximum)
MINIMUM = Function(np.minimum)
SIGMOID = Function(_sigmoid)
TANH = Function(np.tanh)
PRELU = Function(_prelu, is_monotone=False)
HARD_SWISH = Function(lambda x: x * np.clip(x / 6 + 0.5, 0, 1), is_monotone=False)
