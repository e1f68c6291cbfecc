"""Chooses how many neighbouring cells a narrow convolution reads as one, for a kernel that pads to its lanes."""

import math
from typing import NamedTuple

from quantkit.model.graph import Unit, Window
from quantkit.quantizer.job import Job

_MOST_WORK = 0.8  # of the plain layer's: a smaller gain is not worth the weights that folding adds
_AS_GOOD = 1.1  # times the least work. The fewest cells that come so near are taken, as the weights grow with them.


class Fold(NamedTuple):
    cells: int = 1
    work: float = 1  # as a share of the plain layer's


def best_fold(job: Job, unit: Unit) -> Fold:
    """A stride's cells fit in the lanes that one cell leaves idle, and several outputs in those of one."""
    lanes, window = job.kernel(unit).lanes, unit.window
    if not (job.tuning.fold_stems and lanes and unit.weights and window and window.pads):
        return Fold()
    input_lanes, output_lanes = lanes
    groups, outputs, _ = unit.weights.shape
    size, stride = window.size[-1], window.strides[-1]
    shape = job.graph.tensors[unit.inputs[0]].shape or (None, None)
    width = shape[-1 if unit.channel_axis == 1 else -2] if shape.count(None) < 2 else None  # a reshape must spell it
    is_alone = groups == 1 and len(job.sharers[unit.weights.key]) == 1
    if not (width and is_alone and window.dilations[-1] == 1 and size > stride):
        return Fold()

    def steps(taps: int, cells: int) -> int:
        """For a row of the window. One more stands for writing the result."""
        return taps * math.ceil(cells * unit.input_channels / input_lanes) + 1

    folds = []
    for made in range(1, max(1, output_lanes // outputs) + 1):
        cells = made * stride
        if cells <= (unit.most_cells or cells) and width % cells == 0 and output_width(window, width) % made == 0:
            folds.append(Fold(cells, steps(folded_taps(window, cells), cells) / made / steps(size, 1)))
    enough = min(_MOST_WORK, _AS_GOOD * min((fold.work for fold in folds), default=1))
    return next((fold for fold in folds if fold.work <= enough), Fold())


def folded_taps(window: Window, cells: int) -> int:
    """The width of the window that reads `cells` as one. Its padding before is a whole number of new cells."""
    assert window.pads
    before = window.pads[-1][0]
    first = math.ceil(before / cells)
    reach = first * cells - before + cells - window.strides[-1] + window.size[-1]
    return max(math.ceil(reach / cells), first + 1)


def output_width(window: Window, width: int) -> int:
    assert window.pads
    return (width + sum(window.pads[-1]) - window.size[-1]) // window.strides[-1] + 1
