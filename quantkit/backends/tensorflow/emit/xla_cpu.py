"""The plain kernels, respelled where XLA's CPU backend has a much faster way to the same integers."""

import math

import numpy as np

from quantkit.backends.tensorflow.emit.arithmetic import Product, padded
from quantkit.backends.tensorflow.emit.xla import PlainKernels
from quantkit.backends.tensorflow.flow import Builder, ints
from quantkit.model.graph import Kind, Window

_FEWEST_CHANNELS = 16  # XLA's convolution walks the channels of each tap in vectors, and is slow with fewer
_MOST_TAPS = 16  # along one axis


class XlaCpuKernels(PlainKernels):
    def _convolve(self, build: Builder, product: Product) -> str:
        """A convolution over few channels, such as an image's, is a matrix product over its gathered patches."""
        window = product.unit.window
        groups, _, k = product.weights.codes.shape
        assert window
        narrow = groups == 1 and k // math.prod(window.size) < _FEWEST_CHANNELS
        if product.unit.kind is not Kind.CONV or not narrow or max(window.size) > _MOST_TAPS:
            return super()._convolve(build, product)
        cells = padded(build, product.codes, window, product.input_shape, np.int8(product.plan.inputs[0].zero_point))
        last = len(window.size) + 1
        for axis in reversed(range(len(window.size))):
            taps = _shifted(build, cells, window, axis)
            cells = build("ConcatV2", list(taps), ints(last)) if len(taps) > 1 else taps[0]
        return self._multiply(build, cells, product.weights, last + 1)


def _shifted(build: Builder, cells: str, window: Window, axis: int) -> list[str]:
    """For each tap of the window along one spatial axis, the cells that it meets."""
    size, stride, dilation = window.size[axis], window.strides[axis], window.dilations[axis]
    if size == stride == 1:
        return [cells]
    slices = []
    whole = axis + 1  # the batch and the earlier spatial axes are taken whole
    for tap in range(size):
        start, stop = tap * dilation, (tap + 1 - size) * dilation
        bounds = ints([0] * whole + [start]), ints([0] * whole + [stop]), ints([1] * whole + [stride])
        open_ends = whole if stop else whole + 1  # the last tap reads to the end of its axis
        slices.append(build("StridedSlice", cells, *bounds, begin_mask=2**whole - 1, end_mask=2**open_ends - 1))
    return slices
