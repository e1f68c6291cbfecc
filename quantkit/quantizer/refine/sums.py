"""The weighted sums over a layer's inputs from which least squares are solved."""

import numpy as np

from quantkit.blas import add_cross, add_gram
from quantkit.calibration.moments import symmetric
from quantkit.model.arithmetic import Array


class InputSums:
    """Of the patches that a quantized layer gets. They are summed about a rough mean, for float32's sake."""

    def __init__(self, first: Array, massive: float | None) -> None:
        """`first` are some patches, [groups, n, k]. One that is `massive` times their median power is weighed down."""
        groups, _, k = first.shape
        self._most_power = massive * float(np.median(_power(first))) if massive else 0
        self._origin = np.average(first, 1, self._weights(first)).astype(np.float32)[:, None]
        self._squares = np.zeros((groups, k, k), np.float32)
        self._sum = np.zeros((groups, k))
        self.count = 0.0

    def add(self, patches: Array) -> tuple[Array, Array]:
        """Returns each one's weight, [n], and the patches as `ErrorSums` takes them."""
        weights = self._weights(patches)
        rows = patches - self._origin
        if self._most_power:
            roots = np.sqrt(weights)[:, None]
            rows *= roots
            add_gram(self._squares, rows)
            rows *= roots
        else:
            add_gram(self._squares, rows)
        self._sum += rows.sum(1)
        self.count += float(weights.sum())
        return weights, rows

    @property
    def mean(self) -> Array:
        """[groups, k]"""
        return np.asarray(self._origin[:, 0] + self._sum / self.count)

    def hessian(self, *, centred: bool) -> Array:
        """[groups, k, k], a new array."""
        hessian, root = symmetric(self._squares), np.sqrt(self.count)
        offset, mean = (self._sum / root).astype(np.float32), (self.mean * root).astype(np.float32)
        hessian -= offset[:, :, None] * offset[:, None]
        if not centred:
            hessian += mean[:, :, None] * mean[:, None]
        return hessian

    def cross(self, errors: "ErrorSums", *, centred: bool) -> Array:
        """[groups, width, k]: the sum of each error times its patch."""
        offset = -self._sum / self.count if centred else self._origin[:, 0]
        return np.asarray(errors.products + errors.sum[:, :, None] * offset[:, None], np.float32)

    def _weights(self, patches: Array) -> Array:
        if not self._most_power:
            return np.ones(patches.shape[1], np.float32)
        return np.asarray(self._most_power / np.maximum(_power(patches), self._most_power), np.float32)


class ErrorSums:
    """Of what the quantized network lacks at each patch."""

    def __init__(self, groups: int, width: int, k: int) -> None:
        self.products = np.zeros((groups, width, k), np.float32)
        self.sum = np.zeros((groups, width))

    def add(self, errors: Array, weights: Array, rows: Array) -> None:
        """`errors` are [groups, n, width]. The others are what `InputSums.add` returned."""
        add_cross(self.products, errors, rows)
        self.sum += weights @ errors


def _power(patches: Array) -> Array:
    return np.asarray(np.einsum("gnk,gnk->n", patches, patches))
