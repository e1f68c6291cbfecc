"""Rounds weights onto a given grid: to the nearest code, or so that the errors cancel on real inputs."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from quantkit.model.arithmetic import Array, IntType, per_column
from quantkit.model.pairs import Pairing, bound_against

_STRIDE = 64  # columns whose errors are pushed onward in one matrix product
_CHUNK = 1 << 20  # weights rounded at once, which bounds the temporary arrays


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightQParams:
    type: IntType
    scale: Array  # [groups, out, blocks]
    zero_point: Array
    block_size: int | None
    pairing: Pairing


def row_chunks(shape: tuple[int, ...]) -> list[slice]:
    groups, out, k = shape
    rows = max(_CHUNK // max(groups * k, 1), 1)
    return [slice(start, start + rows) for start in range(0, out, rows)]


def round_nearest(weights: Array, qparams: WeightQParams) -> Array:
    codes = np.empty_like(weights, qparams.type.dtype)
    for rows in row_chunks(weights.shape):
        scale, zero_point = (
            per_column(part[:, rows], qparams.block_size, weights.shape[-1])
            for part in (qparams.scale, qparams.zero_point)
        )
        steps = weights[:, rows] / scale
        np.rint(steps, out=steps)
        if zero_point.any():
            steps += zero_point
        np.clip(steps, qparams.type.low, qparams.type.high, out=steps)
        qparams.pairing.enforce(steps)
        codes[:, rows] = steps
    return codes


def round_gptq(weights: Array, qparams: WeightQParams, hessians: Iterable[Array]) -> Array:
    """Rounds column by column, and lets each column make up for the errors of those before it.

    This is GPTQ in its LDL form, which needs no inverse. `hessians` are the positive definite diagonal blocks,
    [groups, b, b], of the inputs' covariance.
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
                codes[column], done[column] = steps + zero_points[block], True
                errors[:, place] -= steps * scales[block]
        offset += len(order)
    return codes.astype(qparams.type.dtype).transpose(1, 2, 0)


def _feedback(hessian: Array, order: Array) -> Array:
    """Row j holds the shares of the errors of the columns after j that column j takes over."""
    from scipy.linalg.lapack import spotrf  # slow to import, and nearest rounding never needs it

    factors = hessian.take(order, 1).take(order, 2)
    for factor in factors:
        if spotrf(factor.T, lower=True, overwrite_a=True)[1]:  # no covariance, to float32: nothing is pushed onward
            factor[:] = np.eye(len(factor))
    factors /= np.einsum("gii->gi", factors)[..., None].copy()
    return factors
