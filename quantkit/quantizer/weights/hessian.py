"""The Hessian that GPTQ works against: the covariance of the divided inputs, summed over uses, and damped."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.moments import Moments, symmetric
from quantkit.model.arithmetic import Array
from quantkit.model.rotation import rotated
from quantkit.quantizer.tuning import Tuning


@dataclass(frozen=True, eq=False)
class Source:
    moments: Moments
    mean_is_corrected: bool  # by the bias; otherwise the rounding itself must cancel the mean error


def hessian_diagonal(sources: Sequence[Source], column_scales: Array) -> Array:
    """[groups, k], relative to its largest entry."""
    diagonals = [np.concatenate([_diagonal(block) for block in source.moments.hessian], 1) for source in sources]
    summed = np.sum(diagonals, 0) / column_scales**2
    if summed.any():  # a column that never varied may yet, so its errors count as the typical one's do
        summed = np.where(summed > 0, summed, np.median(summed[summed > 0]))
    return np.asarray(summed / (summed.max() or 1) + 1e-4)


def hessians(sources: Sequence[Source], column_scales: Array, tuning: Tuning, *, is_table: bool) -> Iterator[Array]:
    """Block by block. `column_scales`, [groups, k], divide the inputs. `is_table`: lookups read the weights too."""
    patches = sum(source.moments.count for source in sources)
    start = 0
    for index, first in enumerate(sources[0].moments.hessian):
        width = first.shape[-1]
        span = slice(start, start + width)
        hessian = symmetric(first)
        for number, source in enumerate(sources):
            if number:
                hessian += symmetric(source.moments.hessian[index])
            if not source.mean_is_corrected:
                mean = (source.moments.mean[:, span] * np.sqrt(source.moments.count)).astype(np.float32)
                hessian += mean[:, :, None] * mean[:, None, :]
        diagonal = _diagonal(hessian)
        if is_table:
            diagonal += np.median(diagonal) * tuning.lookup_damping
        typical = (diagonal / column_scales[:, span] ** 2).mean(1, keepdims=True)
        normalizers = 1 / (column_scales[:, span] * np.sqrt(np.where(typical > 1e-30, typical, 1)))
        hessian *= normalizers[:, :, None]
        hessian *= normalizers[:, None, :]
        damp(hessian, patches, tuning)
        yield hessian
        start = span.stop


def rotated_hessians(blocks: Iterable[Array], size: int) -> Iterator[Array]:
    """Those of the rotated inputs, for one group. A run that two blocks share goes to the later one."""
    rest = np.zeros((0, 0), np.float32)
    for (block,) in blocks:
        joined = block
        if len(rest):
            joined = np.pad(block, (len(rest), 0))
            joined[: len(rest), : len(rest)] = rest
        end = len(joined) // size * size
        rest = joined[end:, end:]
        if end:
            yield rotated(rotated(joined[:end, :end], size).T, size)[None]


def damp(hessian: Array, patches: float, tuning: Tuning) -> None:
    """In place, for one whose mean diagonal is 1."""
    diagonal, shortfall = _diagonal(hessian), hessian.shape[-1] / patches
    # The 0.001 covers float32 sums, which can leave a huge entry slightly indefinite.
    diagonal *= 1.001 + tuning.own_damping_per_shortfall * shortfall
    diagonal += tuning.damping + tuning.damping_per_shortfall * shortfall


def _diagonal(blocks: Array) -> Array:
    """A view that can be written to."""
    return np.asarray(np.einsum("gii->gi", blocks))
