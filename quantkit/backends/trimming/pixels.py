"""Moves the stride of 1x1 convolutions to the layers before them, which then compute only the pixels that are read."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from quantkit.backends.trimming.functions import Function
from quantkit.backends.trimming.outline import Outline, Thinning
from quantkit.model.graph import Join, Unit, Window, same_pads
from quantkit.model.trimming import Strides
from quantkit.quantizer.partition import connected


def skip_unread_pixels(outline: Outline) -> Thinning | None:
    strides = _with_a_layer(outline, _unread(outline))
    windows = {}
    copies: dict[tuple[str, Strides], list[str]] = defaultdict(list)
    for unit in outline.graph.units:
        made = strides.get(unit.outputs[0]) if unit.outputs else None
        read = strides.get(unit.inputs[0]) if unit.inputs else None
        if unit.window and (made or read):
            windows[unit.name] = _window(outline, unit, made, read)
        elif made:
            for name in dict.fromkeys(unit.inputs):
                if name not in strides and _has_pixels(outline, name, unit.outputs[0]):
                    copies[name, made].append(unit.name)
    return Thinning(strides=strides, windows=windows, copies=dict(copies)) if strides else None


def _unread(outline: Outline) -> dict[str, Strides]:
    """The tensors that could do with fewer pixels, and whose writers can make just those."""
    graph = outline.graph
    strides: dict[str, Strides] = {}
    for unit in reversed(graph.units):
        result = unit.outputs[0] if len(unit.outputs) == 1 else None
        # A subsampled copy in one branch would be out of the other's sight.
        if result is None or not outline.is_inner(result) or graph.tensors[result].nested:
            continue
        wanted = {_wanted(outline, reader, result, strides) for reader in graph.readers(result)}
        common = wanted.pop() if len(wanted) == 1 else None
        if common and max(common) > 1 and (_takes_stride(outline, unit) or _is_pixelwise(outline, unit)):
            strides[result] = common
    return strides


def _wanted(outline: Outline, reader: Unit, tensor: str, strides: dict[str, Strides]) -> Strides | None:
    """The strides at which it reads the tensor's pixels."""
    made = strides.get(reader.outputs[0]) if reader.outputs else None
    window = reader.window
    if window is None:
        return made if made and _has_pixels(outline, tensor, reader.outputs[0]) else None
    if reader.name not in outline.layers or max(window.size) > 1 or np.any(window.pads or 0):
        return None
    return _times(window.strides, made)


def _with_a_layer(outline: Outline, strides: dict[str, Strides]) -> dict[str, Strides]:
    """Subsampling costs a pass of its own, which only a convolution repays."""
    writers = {name: outline.graph.producers[name] for name in strides}
    links = ([name, *filter(strides.__contains__, unit.inputs)] for name, unit in writers.items())
    sets = [names for names in connected(strides, links) if any(writers[name].weights for name in names)]
    return {name: strides[name] for names in sets for name in names}


def _takes_stride(outline: Outline, unit: Unit) -> bool:
    is_free = unit.name in outline.layers and unit.name not in outline.fixed_strides
    return is_free and unit.window is not None and _pads(outline, unit) is not None


def _is_pixelwise(outline: Outline, unit: Unit) -> bool:
    """Whether each pixel of its result comes of the same pixel of its inputs, of which none is a constant map."""
    step, result = outline.steps.get(unit.name), unit.outputs[0]
    shape, axis = outline.graph.tensors[result].shape, outline.axis(result)
    if not shape or not axis or not (isinstance(step, Function) or step == Join(len(shape) + axis)):
        return False
    for name in unit.inputs:
        tensor = outline.graph.tensors[name]
        is_map = tensor.constant is None and len(tensor.shape or ()) == len(shape) and outline.axis(name) == axis
        if not is_map and _has_pixels(outline, name, result):
            return False
    return True


def _has_pixels(outline: Outline, operand: str, result: str) -> bool:
    """False for one that is the same at each pixel of the `result`, as a bias or a squeeze-and-excite gate is."""
    own, tensor = outline.graph.tensors[operand].shape, outline.graph.tensors[result]
    if own is None or tensor.shape is None:
        return True
    aligned = (1,) * (len(tensor.shape) - len(own)) + own
    return any(size != 1 for size in (aligned[2:] if tensor.channel_axis == 1 else aligned[1:-1]))


def _pads(outline: Outline, unit: Unit) -> tuple[tuple[int, int], ...] | None:
    """Its padding in numbers, unless that depends on an open size. With another stride, "same" would mean others."""
    window = unit.window
    assert window
    if window.pads:
        return window.pads
    shape = outline.graph.tensors[unit.inputs[0]].shape or (None,) * (len(window.size) + 2)
    axes = list(zip(shape[2:] if unit.channel_axis == 1 else shape[1:-1], window.size, window.strides, strict=True))
    if any(size is None and taps > 1 and stride > 1 for size, taps, stride in axes):
        return None
    return tuple(
        same_pads(size or 1, taps, stride, dilation)
        for (size, taps, stride), dilation in zip(axes, window.dilations, strict=True)
    )


def _window(outline: Outline, unit: Unit, made: Strides | None, read: Strides | None) -> Window:
    """For a layer that makes fewer pixels, or is given only those that it reads, or both."""
    assert unit.window
    strides = (1,) * len(read) if read else _times(unit.window.strides, made)
    return replace(unit.window, strides=strides, pads=_pads(outline, unit))


def _times(strides: Strides, factors: Strides | None) -> Strides:
    return tuple(map(math.prod, zip(strides, factors, strict=True))) if factors else strides
