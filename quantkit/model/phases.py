"""A transposed convolution as a plain one, which makes all the cells of one stride at once, as its output channels.

Each place within a stride is a phase. It sees every stride-th tap, so no zero between the input's cells is multiplied.
"""

import math

import numpy as np

from quantkit.model.arithmetic import Array
from quantkit.model.graph import Unit, Window

_MOST_GROWTH = 1.8  # of the weights, by the zeros that fill up the phases: a 3x3 window with strides of 2 takes 16/9


def phase_window(window: Window) -> Window:
    """Of the plain convolution. Its padding gives all cells that any tap reaches."""
    size = tuple(math.ceil(taps / stride) for taps, stride in zip(window.size, window.strides, strict=True))
    ones = (1,) * len(size)
    return Window(size=size, strides=ones, dilations=ones, pads=tuple((taps - 1, taps - 1) for taps in size))


def crops(window: Window) -> list[tuple[int, int]]:
    """For each axis, the cells to cut off before and after, once the phases lie in their places."""
    assert window.pads
    axes = zip(window.pads, window.size, window.strides, strict=True)
    return [(before, after + -taps % stride) for (before, after), taps, stride in axes]


def phase_obstacle(unit: Unit) -> str | None:
    """Why this transposed convolution has no such form."""
    window = unit.window
    assert window
    if window.pads is None or max(window.dilations) > 1 or min(map(min, crops(window))) < 0:
        return "its dilations or its output's size keep it from running as a plain convolution"
    if unit.input_channels % 2:  # bounded pairs would then span taps, which get other neighbours
        return "it has an odd number of input channels, so as a plain convolution it could saturate"
    if math.prod(phase_window(window).size) * math.prod(window.strides) > _MOST_GROWTH * math.prod(window.size):
        return "as a plain convolution, about half of its weights or more would be zeros"
    return None


def phase_weights(weights: Array, window: Window, zero: Array) -> Array:
    """From [1, out, k] to [1, phases * out, k of a phase]. `zero` is [1, out, 1]: what stands for no weight."""
    size, out = phase_window(window).size, weights.shape[1]
    old = weights.reshape(out, *window.size, -1)
    filled = np.empty((out, *np.multiply(size, window.strides), old.shape[-1]), old.dtype)
    filled[...] = zero.reshape(out, *[1] * (old.ndim - 1))
    filled[tuple(map(slice, old.shape))] = old
    # A later tap reaches a later output from the same input, so the plain convolution has them in reverse.
    phases = [
        filled[:, *(slice(first, None, stride) for first, stride in zip(phase, window.strides, strict=True))]
        for phase in np.ndindex(window.strides)
    ]
    return np.flip(np.concatenate(phases), tuple(range(1, len(size) + 1))).reshape(1, len(phases) * out, -1)
