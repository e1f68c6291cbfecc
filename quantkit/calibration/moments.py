"""The mean and covariance of the values that a unit's weights multiply."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from quantkit.model.arithmetic import Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Moments:
    """Centred, so that float32 holds them even where the mean dwarfs the deviation."""

    count: int
    mean: Array  # [groups, k] float64
    scatter: tuple[Array, ...]  # blocks [groups, b, b] along the diagonal, which together span k; or none

    @classmethod
    def of(cls, patches: Array, block: int, earlier: "Moments | None" = None) -> Self:
        """The moments of `patches`, [groups, n, k], together with `earlier`, whose memory they take over.

        `block` is the widest block of the covariance that is kept, or 0 for the mean alone.
        """
        groups, count, k = patches.shape
        mean = patches.mean(1, dtype=np.float64)
        centred = np.zeros((groups, count + 1, k), np.float32)
        np.subtract(patches, mean[:, None].astype(np.float32), out=centred[:, :count])
        if earlier:
            # One more row accounts for the distance between the two means.
            centred[:, count], mean, count = _pooled(earlier, mean, count)
        scatter = []
        for index, start in enumerate(range(0, k, block) if block else ()):
            columns = centred[..., start : start + block]
            product = columns.swapaxes(1, 2) @ columns
            scatter.append(np.add(earlier.scatter[index], product, out=earlier.scatter[index]) if earlier else product)
        return cls(count=count, mean=mean, scatter=tuple(scatter))

    def merge(self, other: "Moments") -> "Moments":
        gap, mean, count = _pooled(self, other.mean, other.count)
        scatter, start = [], 0
        for mine, theirs in zip(self.scatter, other.scatter, strict=True):
            part = gap[:, start : start + mine.shape[-1]]
            scatter.append(mine + theirs + part[:, :, None] * part[:, None, :])
            start += mine.shape[-1]
        return Moments(count=count, mean=mean, scatter=tuple(scatter))


def _pooled(first: Moments, mean: Array, count: int) -> tuple[Array, Array, int]:
    """The vector whose outer product joins two scatters, and the joint mean and count."""
    total, gap = first.count + count, mean - first.mean
    return (gap * np.sqrt(first.count * count / total)).astype(np.float32), first.mean + gap * (count / total), total
