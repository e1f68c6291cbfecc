"""The covariance that compensated rounding works against: of the divided inputs, summed over uses, and damped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.moments import Moments
from quantkit.model.arithmetic import Array

# Few patches for many columns show directions that are only chance, so damping grows with columns over patches.
_DAMPING, _DAMPING_PER_SHORTFALL, _OWN_DAMPING_PER_SHORTFALL = 0.01, 0.03, 0.3
_LOOKUP_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Source:
    moments: Moments
    mean_is_corrected: bool  # by the bias; otherwise the rounding itself must cancel the mean error


def variances(sources: Sequence[Source], columns: Array) -> Array:
    """The diagonal alone, [groups, k], relative to its largest entry."""
    diagonals = ([np.einsum("gii->gi", block) for block in source.moments.hessian] for source in sources)
    summed = np.sum([np.concatenate(blocks, 1) for blocks in diagonals], 0) / columns**2
    return np.asarray(summed / (summed.max() or 1) + 1e-4)


def hessians(sources: Sequence[Source], columns: Array, *, is_table: bool) -> Iterator[Array]:
    """Block by block. `columns`, [groups, k], divide the inputs. `is_table`: lookups read the weights too."""
    count, start = sum(source.moments.count for source in sources), 0
    for index, first in enumerate(sources[0].moments.hessian):
        span, hessian = slice(start, start + first.shape[-1]), np.zeros_like(first)
        for source in sources:
            lower = source.moments.hessian[index]
            hessian += np.where(np.tri(first.shape[-1], dtype=bool), lower, lower.swapaxes(1, 2))
            if not source.mean_is_corrected:
                mean = (source.moments.mean[:, span] * np.sqrt(source.moments.count)).astype(np.float32)
                hessian += mean[:, :, None] * mean[:, None, :]
        diagonal = np.einsum("gii->gi", hessian)
        if is_table:  # a lookup feels every error alike
            diagonal += np.median(diagonal) * _LOOKUP_SHARE
        typical = (diagonal / columns[:, span] ** 2).mean(1, keepdims=True)
        factors = 1 / (columns[:, span] * np.sqrt(np.where(typical > 1e-30, typical, 1)))
        hessian *= factors[:, :, None]
        hessian *= factors[:, None, :]
        shortfall = first.shape[-1] / count
        # The 0.001 covers float32 sums, which can leave a huge entry slightly indefinite.
        diagonal *= 1.001 + _OWN_DAMPING_PER_SHORTFALL * shortfall
        diagonal += _DAMPING + _DAMPING_PER_SHORTFALL * shortfall
        yield hessian
        start = span.stop
