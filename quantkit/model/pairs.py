"""Bounded pairs: weights that give the same answers on x86 CPUs with and without VNNI.

Without VNNI, a u8 x s8 kernel adds each two neighbouring products in 16 bits, with saturation. As 255 * 128 fits in
16 bits, that cannot happen while the two weights sum to at most 128 in magnitude.
"""

from collections.abc import Iterator
from enum import Enum, auto

import numpy as np

from quantkit.model.arithmetic import Array

PAIR_BOUND = 128


class Pairing(Enum):
    """Which neighbours along k a kernel may add."""

    NONE = auto()
    EVEN = auto()  # 0 with 1, 2 with 3, and so on
    ALL = auto()  # with an odd number of channels, it depends on the kernel where a pair starts

    def views(self, values: Array) -> Iterator[tuple[Array, Array]]:
        """Views of the columns at odd places, each with the view of their partners."""
        k = values.shape[-1]
        if self is not Pairing.NONE:
            yield values[..., 1::2], values[..., 0 : k - 1 : 2]
        if self is Pairing.ALL:
            yield values[..., 1 : k - 1 : 2], values[..., 2::2]

    def partners(self, column: int, k: int) -> list[int]:
        near = {Pairing.NONE: (), Pairing.EVEN: (column ^ 1,), Pairing.ALL: (column - 1, column + 1)}[self]
        return [other for other in near if 0 <= other < k]

    def least_scale(self, weights: Array) -> Array:
        """For each row, [..., 1], the finest step at which its pairs keep the bound before rounding."""
        least = np.zeros((*weights.shape[:-1], 1), np.float32)
        for odd, partner in self.views(weights):
            sums = odd + partner
            least = np.maximum(least, np.abs(sums, out=sums).max(-1, keepdims=True, initial=0) / PAIR_BOUND)
        return least

    def can_saturate(self, codes: Array) -> bool:
        """Whether any pair of these 8-bit codes, [..., k], is over the bound."""
        for odd, partner in self.views(codes):
            sums = np.add(odd, partner, dtype=np.int16)
            if sums.size and max(int(sums.max()), -int(sums.min())) > PAIR_BOUND:
                return True
        return False

    def enforce(self, codes: Array) -> None:
        """Pulls back, in place, the pairs that rounding pushed over the bound."""
        for odd, partner in self.views(codes):
            bound_against(odd, partner)


def bound_against(codes: Array, partner: Array) -> None:
    np.minimum(codes, PAIR_BOUND - partner, out=codes)
    np.maximum(codes, -PAIR_BOUND - partner, out=codes)
