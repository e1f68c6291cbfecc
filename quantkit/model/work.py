"""How much work a model does, counted and not timed, so that what it bounds is the same on every run."""

import math
from collections.abc import Mapping

from quantkit.model.graph import Graph, Kind, Unit
from quantkit.model.signature import Sample

_MOST_POSITIONS = 4096  # a feature map of 64 x 64, or a long text


def tensor_sizes(graph: Graph, sample: Sample | None) -> dict[str, int]:
    """The number of values in each tensor. Open sizes are guessed from the sample, as its tokens or pixels."""
    feeds = list(sample.feeds.values()) if sample else []
    tokens = [x for x in feeds if x.dtype.kind in "iu" and x.ndim > 1]
    positions = min(_MOST_POSITIONS, max((x.size for x in tokens or feeds), default=1))
    sizes = {}
    for name, tensor in graph.tensors.items():
        shape = (None, None) if tensor.shape is None else tensor.shape
        known = math.prod(size for size in shape if size is not None)
        sizes[name] = known * (positions if None in shape[1:] else 1)
    return sizes


def multiplies(unit: Unit, sizes: Mapping[str, int]) -> int:
    """The multiplications by a unit's weights in one call."""
    if unit.weights is None or unit.kind is Kind.EMBEDDING or not unit.outputs:
        return 0
    groups, out, k = unit.weights.shape
    results = max(sizes[unit.outputs[0]], groups * out)
    if unit.kind is Kind.CONV_TRANSPOSE and unit.window:
        return results * k // math.prod(unit.window.strides)
    return results * k
