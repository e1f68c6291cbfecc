"""The Hadamard transform that spreads each outlier over its neighbours, as in QuaRot (Ashkboos et al., 2024).

It is orthogonal, so a product is the same if both its input and its weights are rotated.
"""

from functools import cache

import numpy as np

from quantkit.model.arithmetic import Array


@cache
def hadamard(size: int) -> Array:
    """For a power of two. It is symmetric, and so its own inverse."""
    # Without these signs (Rudin and Shapiro's), inputs that are all positive would add up to one large value.
    signs = [(index & index >> 1).bit_count() for index in range(size)]
    flips = [[(row & column).bit_count() + signs[row] + signs[column] for column in range(size)] for row in range(size)]
    return np.asarray((-1.0) ** np.array(flips) / np.sqrt(size), np.float32)


def rotated(values: Array, size: int | None) -> Array:
    """Each run of `size` values along the last axis by itself."""
    return np.asarray(values.reshape(-1, size) @ hadamard(size)).reshape(values.shape) if size else values
