"""GPTQ (Frantar et al., 2022): rounds weights so that their errors cancel on real inputs."""

from collections.abc import Iterable

import numpy as np

from quantkit.blas import factor_upper
from quantkit.model.arithmetic import Array
from quantkit.model.pairs import bound_against
from quantkit.quantizer.weights.qparams import WeightQParams

_STRIDE = 64  # columns whose errors are pushed onward in one matrix product


def round_gptq(weights: Array, qparams: WeightQParams, hessians: Iterable[Array]) -> Array:
    """Rounds column by column, and lets each column make up for the errors of those before it.

    This is the LDL form, which needs no inverse. `hessians` are the positive definite blocks, [groups, b, b], along
    the Hessian's diagonal.
    """
    groups, out, k = weights.shape
    codes = np.zeros((k, groups, out), np.int16)
    done = np.zeros(k, bool)
    scales = np.ascontiguousarray(qparams.scale.transpose(2, 0, 1))
    zero_points = np.ascontiguousarray(qparams.zero_point.transpose(2, 0, 1), np.float32)
    lows, highs = qparams.type.low - zero_points, qparams.type.high - zero_points
    offset = 0
    for hessian in hessians:
        # The busiest inputs go first, from the end, while most columns are still free to make up for them.
        order = np.argsort(np.einsum("gii->i", hessian), kind="stable")
        feedback = _feedback(hessian, order)
        del hessian
        errors = np.ascontiguousarray(weights.swapaxes(1, 2)[:, offset + order])  # a weight, until it is rounded
        for end in range(len(order), 0, -_STRIDE):
            start = max(end - _STRIDE, 0)
            wanted = errors[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
            for place in range(end - 1, start - 1, -1):
                column = offset + int(order[place])
                block = column // (qparams.block_size or k)
                steps = (feedback[:, place, None, place + 1 : end] @ errors[:, place + 1 : end])[:, 0]
                steps += wanted[:, place - start]
                steps /= scales[block]
                np.rint(steps, out=steps)
                np.minimum(np.maximum(steps, lows[block], out=steps), highs[block], out=steps)
                for partner in qparams.pairing.partners(column, k):
                    if done[partner]:
                        bound_against(steps, codes[partner])
                codes[column] = steps + zero_points[block]
                done[column] = True
                errors[:, place] -= steps * scales[block]
        offset += len(order)
    return codes.astype(qparams.type.dtype).transpose(1, 2, 0)


def factored(hessian: Array) -> tuple[Array, Array]:
    """Row j holds the shares of the errors of the columns after j that column j takes over. Beside that, the cost of
    the squared error that is left in each column."""
    factor = np.ascontiguousarray(np.triu(hessian), np.float32)
    return factor, _factor_in_place(factor)


def _feedback(hessian: Array, order: Array) -> Array:
    """As `factored`, for each group, but only the part above the diagonal is of use."""
    factors = np.empty(hessian.shape, np.float32)
    for start in range(0, len(order), _STRIDE):  # a few rows at a time stay in the cache, and half of each is needed
        rows = order[start : start + _STRIDE]
        factors[:, start : start + _STRIDE, start:] = hessian.take(rows, 1).take(order[start:], 2)
    for factor in factors:
        _factor_in_place(factor)
    return factors


def _factor_in_place(factor: Array) -> Array:
    if not factor_upper(factor):  # indefinite in float32: nothing is pushed onward
        factor[:] = np.eye(len(factor))
    pivots = factor.diagonal().copy()
    for start in range(0, len(factor), _STRIDE):
        factor[start : start + _STRIDE, start:] /= pivots[start : start + _STRIDE, None]
    return np.asarray(pivots**2)
