"""Chooses the scales and zero points of weights, and rounds to the nearest code."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.model.arithmetic import MIN_SCALE, Array, IntType, half_precision_unit, per_column, qparams_for
from quantkit.model.pairs import Pairing
from quantkit.quantizer.tuning import TUNING

_CHUNK = 1 << 20  # weights handled at once, which bounds the temporary arrays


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
    k = weights.shape[-1]
    codes = np.empty_like(weights, qparams.type.dtype)
    for rows in row_chunks(weights.shape):
        steps = weights[:, rows] / per_column(qparams.scale[:, rows], qparams.block_size, k)
        np.rint(steps, out=steps)
        zero_point = per_column(qparams.zero_point[:, rows], qparams.block_size, k)
        if zero_point.any():
            steps += zero_point
        np.clip(steps, qparams.type.low, qparams.type.high, out=steps)
        qparams.pairing.enforce(steps)
        codes[:, rows] = steps
    return codes


def weight_qparams(
    weights: Array,
    type: IntType,
    *,
    symmetric: bool = True,
    per_channel: bool = True,
    block_size: int | None = None,
    pairing: Pairing = Pairing.NONE,
    least_scale: Array | float = 0.0,
    column_costs: Array | None = None,
    block_shrinks: Sequence[float] = TUNING.block_shrinks,
) -> WeightQParams:
    """For `weights`, [groups, out, k]. `column_costs`, [groups, k], weigh the errors within a block."""
    if type.dtype.kind == "u":  # the u8 x u8 kernels widen before they add
        pairing = Pairing.NONE
    elif not symmetric and pairing is not Pairing.NONE:  # the kernels pair raw codes, so only a halved range is safe
        type, pairing = IntType.I7, Pairing.NONE
    chunks = [weights[:, rows] for rows in row_chunks(weights.shape)]
    if block_size:
        found = [_block_qparams(chunk, type, symmetric, block_size, column_costs, block_shrinks) for chunk in chunks]
        scale = in_half_precision(np.concatenate([scale for scale, _ in found], 1))
        zero_point = np.concatenate([zero_point for _, zero_point in found], 1)
    else:
        low, high = weights.min(-1, keepdims=True), weights.max(-1, keepdims=True)
        least = np.maximum(np.concatenate([pairing.least_scale(chunk) for chunk in chunks], 1), least_scale)
        if not per_channel:
            least = np.full_like(low, least.max())
            low, high = np.full_like(low, low.min()), np.full_like(high, high.max())
        scale, zero_point = qparams_for(low, high, type, symmetric=symmetric)
        # Any scale suits a row of zeros. A usual one keeps its requantization within what runtimes accept.
        scale = np.where((low == 0) & (high == 0), max(scale.max(), MIN_SCALE), scale)
        scale = np.maximum(scale, least).astype(np.float32)
    return WeightQParams(type=type, scale=scale, zero_point=zero_point, block_size=block_size, pairing=pairing)


def in_half_precision(scale: Array) -> Array:
    """The nearest scales that float16 holds, times one power of two for all. So the file stores them in 16 bits."""
    unit = half_precision_unit(scale)
    sizes = np.maximum(np.abs(scale) / unit, np.finfo(np.float16).smallest_subnormal)
    rounded = np.copysign(sizes.astype(np.float16).astype(np.float32) * unit, scale)
    is_near = (np.abs(rounded - scale) <= np.abs(scale) * 2**-10) | (np.abs(scale) <= 2 * MIN_SCALE)
    return rounded if is_near.all() else scale


def _block_qparams(
    weights: Array, type: IntType, symmetric: bool, size: int, costs: Array | None, shrinks: Sequence[float]
) -> tuple[Array, Array]:
    """With 4 bits, each block takes the one of its shrunken ranges that has the least error."""
    blocks = _in_blocks(weights, size)
    low, high = blocks.min(0), blocks.max(0)
    full, zero_point = qparams_for(low, high, type, symmetric=symmetric)
    if type is not IntType.I4:
        return full, zero_point
    if symmetric:  # the scale's sign gives the code -8, which has no opposite, to the block's largest weight
        full = np.where(high > -low, -1, 1).astype(np.float32) * np.maximum(np.maximum(-low, high) / 8, MIN_SCALE)
    costs = None if costs is None else _in_blocks(costs[:, None].astype(np.float32), size)
    least = np.asarray(type.low - zero_point, np.float32)
    most = np.asarray(type.high - zero_point, np.float32)
    errors = []
    for shrink in shrinks:
        steps = blocks / (full * shrink)
        steps -= np.clip(np.rint(steps), least, most)
        steps *= steps
        errors.append((steps if costs is None else steps * costs).sum(0) * shrink**2)
    return (full * np.take(shrinks, np.argmin(errors, 0))).astype(np.float32), zero_point


def _in_blocks(values: Array, size: int) -> Array:
    """[groups, out, k] as [size, groups, out, blocks], so that sums within blocks run over long rows."""
    padded = np.pad(values, ((0, 0), (0, 0), (0, -values.shape[-1] % size)))
    return np.ascontiguousarray(np.moveaxis(padded.reshape(*values.shape[:2], -1, size), -1, 0))
