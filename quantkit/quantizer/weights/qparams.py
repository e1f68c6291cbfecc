"""Chooses the scales and zero points of weights."""

import numpy as np

from quantkit.model.arithmetic import MIN_SCALE, Array, IntType, qparams_for
from quantkit.model.pairs import Pairing
from quantkit.quantizer.weights.rounding import WeightQParams, row_chunks

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8)  # with 16 codes, clipping a block's largest weight often pays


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
) -> WeightQParams:
    """The grid for `weights`, [groups, out, k]. `column_costs`, [groups, k], weigh the errors within a block."""
    if type.dtype.kind == "u":  # the u8 x u8 kernels widen before they add
        pairing = Pairing.NONE
    elif not symmetric and pairing is not Pairing.NONE:  # the kernels pair raw codes, so only a halved range is safe
        type, pairing = IntType.I7, Pairing.NONE
    chunks = [weights[:, rows] for rows in row_chunks(weights.shape)]
    if block_size:
        all_qparams = [_block_qparams(chunk, type, symmetric, block_size, column_costs) for chunk in chunks]
        scale, zero_point = (np.concatenate(parts, 1) for parts in zip(*all_qparams, strict=True))
    else:
        figures = [(c.min(-1, keepdims=True), c.max(-1, keepdims=True), pairing.least_scale(c)) for c in chunks]
        low, high, paired = (np.concatenate(parts, 1) for parts in zip(*figures, strict=True))
        least = np.maximum(paired, least_scale)
        if not per_channel:
            low, high, least = (np.full_like(low, figure) for figure in (low.min(), high.max(), least.max()))
        scale, zero_point = qparams_for(low, high, type, symmetric=symmetric)
        # A row of zeros fits any grid. A usual scale keeps its requantization within what runtimes accept.
        scale = np.where((low == 0) & (high == 0), max(scale.max(), MIN_SCALE), scale)
        scale = np.maximum(scale, least).astype(np.float32)
    return WeightQParams(type=type, scale=scale, zero_point=zero_point, block_size=block_size, pairing=pairing)


def _block_qparams(
    weights: Array, type: IntType, symmetric: bool, size: int, costs: Array | None
) -> tuple[Array, Array]:
    blocks = _in_blocks(weights, size)
    low, high = blocks.min(0), blocks.max(0)
    full, zero_point = qparams_for(low, high, type, symmetric=symmetric)
    if symmetric:  # the code below -7 counts
        full = np.maximum(np.maximum(low / type.low, high / type.high), MIN_SCALE)
    costs = None if costs is None else _in_blocks(costs[:, None].astype(np.float32), size)
    least, most = (np.asarray(end - zero_point, np.float32) for end in (type.low, type.high))
    errors = []
    for shrink in _SHRINKS:
        steps = blocks / (full * shrink)
        steps -= np.clip(np.rint(steps), least, most)
        steps *= steps
        errors.append((steps if costs is None else steps * costs).sum(0) * shrink**2)
    return (full * np.take(_SHRINKS, np.argmin(errors, 0))).astype(np.float32), zero_point


def _in_blocks(values: Array, size: int) -> Array:
    """[groups, out, k] as [size, groups, out, blocks], so that sums within blocks run over long rows."""
    padded = np.pad(values, ((0, 0), (0, 0), (0, -values.shape[-1] % size)))
    return np.ascontiguousarray(np.moveaxis(padded.reshape(*values.shape[:2], -1, size), -1, 0))
