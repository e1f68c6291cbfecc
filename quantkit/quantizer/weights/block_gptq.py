"""GPTQ for weights in blocks, which chooses each block's scale by the error that is left once it is rounded.

A scale that is chosen beforehand fits weights that the columns before it then move. Here each block is rounded under
several scales when its turn comes. A second pass does that again, against the errors of all the other blocks.
"""

from dataclasses import dataclass, replace

import numpy as np

from quantkit.model.arithmetic import MIN_SCALE, Array, IntType
from quantkit.model.pairs import Pairing
from quantkit.quantizer.tuning import Tuning
from quantkit.quantizer.weights.gptq import factored
from quantkit.quantizer.weights.qparams import WeightQParams, in_half_precision

_ROWS = 768  # at once, so that a block under all its scales stays in the cache


@dataclass(frozen=True, kw_only=True, eq=False)
class _Block:
    number: int
    span: slice  # in the order of rounding, which starts from the end
    feedback: Array  # [size, size] and [size], as `factored` gives them
    costs: Array


def takes_block_gptq(qparams: WeightQParams, *, symmetric: bool) -> bool:
    return bool(qparams.block_size) and symmetric and len(qparams.scale) == 1 and qparams.pairing is Pairing.NONE


def round_blocks(weights: Array, qparams: WeightQParams, hessian: Array, tuning: Tuning) -> tuple[Array, WeightQParams]:
    """For `weights`, [1, out, k], and their whole `hessian`, [k, k]. The codes, and the qparams with new scales."""
    from scipy.linalg import solve_triangular  # slow to import

    order, spans = _order(hessian.diagonal(), qparams.block_size or 1)
    hessian = hessian.take(order, 0).take(order, 1)
    feedback, costs = factored(hessian)
    first = [_Block(number=n, span=at, feedback=feedback[at, at].copy(), costs=costs[at]) for n, at in spans]
    second = [_alone(block, hessian) for block in first]
    inverses = [np.linalg.inv(hessian[at, at].astype(np.float64)).astype(np.float32) for _, at in spans]
    for block in first:  # its rows now tell how the errors of later blocks move its weights
        rows = feedback[block.span, block.span.stop :]
        rows[:] = solve_triangular(block.feedback, rows, unit_diagonal=True, check_finite=False)
    ranges = _ranges(qparams.type, tuning)
    codes, scales = np.empty(weights.shape, qparams.type.dtype), np.empty_like(qparams.scale)
    for start in range(0, weights.shape[1], _ROWS):
        wanted = np.ascontiguousarray(weights[0, start : start + _ROWS].T[order])
        steps, errors, scale = np.empty_like(wanted), np.empty_like(wanted), scales[0, start : start + _ROWS].T
        for block in reversed(first):
            at = block.span
            moved = wanted[at] + feedback[at, at.stop :] @ errors[at.stop :]
            steps[at], scale[block.number], _ = _rounded(moved, block, ranges, qparams.type)
            errors[at] = wanted[at] - steps[at] * scale[block.number]
        for block, inverse in zip(second[::-1], inverses[::-1], strict=True):
            at = block.span
            pull = hessian[at] @ errors
            shift = inverse @ pull
            moved = wanted[at] - errors[at] + shift
            new_steps, new_scale, loss = _rounded(moved, block, ranges, qparams.type)
            is_better = loss < np.einsum("jr,jr->r", shift, pull)
            steps[at] = np.where(is_better, new_steps, steps[at])
            old_scale = np.where(is_better, new_scale, scale[block.number])
            scale[block.number] = _least_squares_scale(moved, steps[at], hessian[at, at], old_scale)
            errors[at] = wanted[at] - steps[at] * scale[block.number]
        codes[0, start : start + _ROWS][:, order] = steps.T + qparams.type.middle
    return codes, replace(qparams, scale=in_half_precision(scales))


def _order(diagonal: Array, size: int) -> tuple[Array, list[tuple[int, slice]]]:
    """The columns, with the busiest block and its busiest column last; and each block's number and place among them."""
    blocks = np.split(np.arange(len(diagonal)), range(size, len(diagonal), size))
    blocks.sort(key=lambda columns: diagonal[columns].mean())
    ends = np.cumsum([len(columns) for columns in blocks]).tolist()
    order = np.concatenate([columns[np.argsort(diagonal[columns], kind="stable")] for columns in blocks])
    return order, [(int(each[0]) // size, slice(end - len(each), end)) for each, end in zip(blocks, ends, strict=True)]


def _alone(block: _Block, hessian: Array) -> _Block:
    feedback, costs = factored(hessian[block.span, block.span])
    return replace(block, feedback=feedback, costs=costs)


def _ranges(type: IntType, tuning: Tuning) -> Array:
    """The steps to try, as shares of a block's largest weight. With 4 bits that one may go to either end."""
    if type is IntType.I4:
        return np.outer([1 / type.low, 1 / type.high], tuning.block_gptq_int4_ranges).ravel().astype(np.float32)
    return np.array(tuning.block_gptq_int8_ranges, np.float32) / (type.high - type.middle)


def _rounded(wanted: Array, block: _Block, ranges: Array, type: IntType) -> tuple[Array, Array, Array]:
    """The steps, [size, rows], under each row's best scale; that scale; and the loss."""
    size, rows = wanted.shape
    low, high = wanted.min(0), wanted.max(0)
    peak = np.maximum(np.maximum(high, -low), np.float32(MIN_SCALE) / np.abs(ranges).min())
    scales = np.outer(ranges, np.where((high < -low) & (type is IntType.I4), -peak, peak))
    errors = (wanted[:, None] / scales).reshape(size, -1)  # a weight in steps, until it is rounded
    steps, missed = np.empty_like(errors), np.empty_like(errors)
    for place in range(size - 1, -1, -1):
        np.matmul(block.feedback[place, place:], errors[place:], out=missed[place])
        np.rint(missed[place], out=steps[place]).clip(type.low - type.middle, type.high - type.middle, steps[place])
        errors[place] -= steps[place]
    missed -= steps
    losses = (block.costs @ np.square(missed, out=missed)) * np.square(scales.ravel())
    best = losses.reshape(-1, rows).argmin(0) * rows + np.arange(rows)
    return steps[:, best], scales.ravel()[best], losses[best]


def _least_squares_scale(wanted: Array, steps: Array, hessian: Array, scale: Array) -> Array:
    """A block keeps its `scale` where the fit is far from it, as for one of zeros."""
    weighed = hessian @ steps
    fitted = np.einsum("jr,jr->r", weighed, wanted) / np.maximum(np.einsum("jr,jr->r", weighed, steps), 1e-30)
    return np.where(np.abs(fitted - scale) < np.abs(scale) / 2, fitted, scale)
