"""The mean and covariance of the values that a unit's weights multiply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from quantkit.blas import add_gram
from quantkit.model.arithmetic import Array

DIAGONAL = -1  # in place of a block's width
LARGEST_SQUARABLE = 1e15  # beyond it a float32 covariance overflows
_TILE = 128  # rows that stay in the cache while they are turned into columns


@dataclass(frozen=True, kw_only=True, eq=False)
class Moments:
    """Centred, so that float32 holds them even where the mean dwarfs the deviation."""

    count: int
    mean: Array  # [groups, k] float64
    # GPTQ's Hessian: the sum of the centred patches' outer products, as blocks [groups, b, b] along the diagonal that
    # together span k; or none. Only a block's lower triangle counts, and the rest may hold anything.
    hessian: tuple[Array, ...]
    diagonal: Array | None = None  # [groups, k]: the Hessian's, where no more of it was asked for. It is never saved.

    @classmethod
    def of(cls, patches: Array, block: int, earlier: "Moments | None" = None) -> Self:
        """The moments of `patches`, [groups, n, k], together with `earlier`, whose memory they take over.

        `block` is the widest block of the Hessian that is kept, 0 for the mean alone, or `DIAGONAL`.
        """
        groups, count, k = patches.shape
        mean = patches.mean(1, dtype=np.float64)
        # One more row accounts for the distance between the two means.
        gap, joint_mean, joint_count = _pooled(earlier, mean, count) if earlier else (np.zeros_like(mean), mean, count)
        if block == DIAGONAL:
            centred = patches - mean[:, None].astype(np.float32)
            squares = np.einsum("gnk,gnk->gk", centred, centred) + np.square(gap, dtype=np.float64)
            squares += earlier.diagonal if earlier and earlier.diagonal is not None else 0
            return cls(count=joint_count, mean=joint_mean, hessian=(), diagonal=squares)
        spans = [slice(start, min(start + block, k)) for start in range(0, k, block)] if block else []
        widths = [span.stop - span.start for span in spans]
        hessian = earlier.hessian if earlier else tuple(np.zeros((groups, w, w), np.float32) for w in widths)
        for span, total in zip(spans, hessian, strict=True):
            centred = np.empty((groups, count + 1, total.shape[-1]), np.float32)
            np.subtract(patches[..., span], mean[:, None, span].astype(np.float32), out=centred[:, :count])
            centred[:, count] = gap[:, span]
            add_gram(total, centred)
        return cls(count=joint_count, mean=joint_mean, hessian=hessian)

    @property
    def blocks(self) -> list[int]:
        """The widths of the Hessian's blocks."""
        return [block.shape[-1] for block in self.hessian]

    @property
    def squares(self) -> Array | None:
        """[groups, k]: the Hessian's diagonal, however it is held."""
        if not self.hessian:
            return self.diagonal
        return np.concatenate([block.diagonal(0, 1, 2) for block in self.hessian], 1)

    def merge(self, other: "Moments") -> "Moments":
        gap, mean, count = _pooled(self, other.mean, other.count)
        hessian, start = [], 0
        for mine, theirs in zip(self.hessian, other.hessian, strict=True):
            hessian.append(np.add(mine, theirs, order="C"))
            add_gram(hessian[-1], gap[:, None, start : start + mine.shape[-1]])
            start += mine.shape[-1]
        diagonal = None if self.diagonal is None or other.diagonal is None else self.diagonal + other.diagonal + gap**2
        return Moments(count=count, mean=mean, hessian=tuple(hessian), diagonal=diagonal)

    def __reduce__(self) -> tuple[object, ...]:
        """Between machines, only the half of each block that counts is sent."""
        halves = [
            [np.ascontiguousarray(block[:, rows, : rows.stop]) for rows in _tiles(block.shape[-1])]
            for block in self.hessian
        ]
        return _from_halves, (self.count, self.mean, halves, self.diagonal)


def _from_halves(count: int, mean: Array, halves: Sequence[Sequence[Array]], diagonal: Array | None) -> Moments:
    hessian = []
    for strips in halves:
        groups, _, width = strips[-1].shape
        hessian.append(np.zeros((groups, width, width), np.float32))
        for rows, strip in zip(_tiles(width), strips, strict=True):
            hessian[-1][:, rows, : rows.stop] = strip
    return Moments(count=count, mean=mean, hessian=tuple(hessian), diagonal=diagonal)


def _tiles(width: int) -> list[slice]:
    return [slice(start, start + _TILE) for start in range(0, width, _TILE)]


def symmetric(lower: Array) -> Array:
    """A whole block of a Hessian, from its lower triangle."""
    whole = lower.copy()
    for rows in _tiles(lower.shape[-1]):
        corner = lower[:, rows, rows]
        whole[:, rows, rows] = np.where(np.tri(corner.shape[-1], dtype=bool), corner, corner.swapaxes(1, 2))
        whole[:, : rows.start, rows] = lower[:, rows, : rows.start].swapaxes(1, 2)
    return whole


def _pooled(first: Moments, mean: Array, count: int) -> tuple[Array, Array, int]:
    """The vector whose outer product joins two Hessians, and the joint mean and count."""
    total, gap = first.count + count, mean - first.mean
    return (gap * np.sqrt(first.count * count / total)).astype(np.float32), first.mean + gap * (count / total), total
