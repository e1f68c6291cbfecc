"""Makes calls of other sizes from a sample, along the axes that the model leaves open."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantkit.model.signature import Sample, Signature

# Each gives the new size from the axis and its old size. Equal sizes stay equal, as those of ids and their mask must.
# None gives zero: a runtime may crash on that, and ONNX Runtime would take this process with it.
_CHANGES: tuple[Callable[[int, int], int], ...] = (
    lambda axis, size: size + 1 if axis == 0 else size,  # a larger batch
    lambda axis, size: size if axis == 0 else size + 1,  # odd where it was even, which moves the padding of strides
    lambda axis, size: (size + 1) // 2,  # still a multiple of the strides, where the model needs that
    lambda axis, size: 1,  # which broadcasts
)


def at_other_sizes(sample: Sample, signature: Signature) -> list[Sample]:
    """Its values are cut or repeated. The model may refuse some of these calls."""
    by_shapes = {}
    for change in _CHANGES:
        other = _resized(sample, signature, change)
        by_shapes[_shapes(other)] = other
    by_shapes.pop(_shapes(sample), None)
    return list(by_shapes.values())


def _resized(sample: Sample, signature: Signature, change: Callable[[int, int], int]) -> Sample:
    feeds = dict(sample.feeds)
    for port in signature.inputs:
        if port.name not in feeds or port.sequence or port.shape is None or len(port.shape) != feeds[port.name].ndim:
            continue
        for axis, declared in enumerate(port.shape):
            size = feeds[port.name].shape[axis]
            if declared is None and size:
                feeds[port.name] = np.take(feeds[port.name], np.arange(change(axis, size)) % size, axis)
    return replace(sample, feeds=feeds)


def _shapes(sample: Sample) -> tuple[tuple[int, ...], ...]:
    return tuple(values.shape for values in sample.feeds.values())
