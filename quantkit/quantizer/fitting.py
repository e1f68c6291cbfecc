"""Turns one stored weight, and the biases of the units that use it, into integers."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.moments import Moments
from quantkit.errors import ModelError
from quantkit.model.arithmetic import Array, IntType, QuantizedWeights, per_column
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.quantizer.channels import input_channels
from quantkit.quantizer.job import Job
from quantkit.quantizer.pairs import Pairing
from quantkit.quantizer.rounding import WeightGrid, round_compensated, round_nearest, row_chunks
from quantkit.quantizer.weight_grid import weight_grid

_BIAS_LIMIT = 2**29  # a quarter of int32, which leaves room for the correction and for the products
_DAMPING = 0.01
_DAMPING_PER_SHORTFALL = 0.1  # more where there were few patches for the number of columns


@dataclass(frozen=True, kw_only=True, eq=False)
class Use:
    """One unit's use of the weight."""

    unit: Unit
    mode: Mode
    moments: Moments | None
    input_scale: float | None  # of a static unit


@dataclass(frozen=True, kw_only=True, eq=False)
class Fit:
    weights: QuantizedWeights
    biases: dict[str, Array | None]  # by unit name

    def divided(self, divisors: Array | None) -> "Fit":
        """The fit of a unit whose output channels are divided. The codes stay, as each row has its own scale."""
        if divisors is None:
            return self
        scale = (self.weights.scale / divisors.reshape(*self.weights.scale.shape[:2], 1)).astype(np.float32)
        biases = {name: b if b is None else (b / divisors).astype(np.float32) for name, b in self.biases.items()}
        return Fit(weights=dataclasses.replace(self.weights, scale=scale), biases=biases)


def fit_weights(job: Job, uses: Sequence[Use], input_divisors: Array | None) -> Fit:
    """The first use's settings hold for all."""
    unit = uses[0].unit
    assert unit.weights
    settings, weights = job.settings[unit.name], unit.weights.read()
    groups, _, k = weights.shape
    columns = np.ones((groups, k), np.float32)
    if input_divisors is not None:
        per_group = input_divisors.reshape(groups, -1).astype(np.float32)
        columns = np.tile(per_group, k // per_group.shape[1])
        weights = weights * columns[:, None]
    informed = [use for use in uses if use.moments and use.moments.scatter and use.moments.count > 1]
    per_channel = all(_takes_scale_per_row(job, use) for use in uses)
    grid = _grid(job, uses, weights, per_channel, _variances(informed, columns) if informed else None)
    if not np.isfinite(grid.scale).all():
        raise ModelError(f"The weights or the bias of {unit.name!r} hold NaN or infinity. Check the float model.")
    if informed and settings.rounding == "compensated" and unit.weights.pinned_scale is None:
        codes = round_compensated(weights, grid, _covariances(job, informed, columns, weights, len(uses)))
    else:
        codes = round_nearest(weights, grid)
    quantized = QuantizedWeights(
        type=IntType.I8 if grid.type is IntType.I7 else grid.type,
        codes=codes,
        scale=grid.scale,
        zero_point=grid.zero_point,
        per_channel=per_channel or bool(grid.block_size),
        block_size=grid.block_size,
    )
    biases = {use.unit.name: use.unit.bias for use in uses}
    for use in uses:
        if use.moments and _corrects_bias(job, use):
            shift = _mean_error(weights, quantized, use.moments.mean / columns)
            biases[use.unit.name] = (shift if use.unit.bias is None else shift + use.unit.bias).astype(np.float32)
    return Fit(weights=quantized, biases=biases)


def least_scale_for_bias(job: Job, use: Use) -> Array | None:
    """The finest weight scales, [groups, out, 1], at which the unit's bias fits its integer type."""
    unit = use.unit
    if use.input_scale is None or unit.bias is None or not unit.weights:
        return None
    wide = job.activation_type(unit) is IntType.I16 and job.target.bias_16 == "int64"
    limit = _BIAS_LIMIT * (2**16 if wide else 1)
    return np.asarray(np.abs(unit.bias).reshape(*unit.weights.shape[:2], 1) / (use.input_scale * limit))


def pairing_for(job: Job, use: Use) -> Pairing:
    unit = use.unit
    if use.mode is Mode.WEIGHT_ONLY or not (job.kernel(unit).saturates and job.settings[unit.name].bounded_pairs):
        return Pairing.NONE
    assert unit.weights
    groups, _, k = unit.weights.shape
    channels = input_channels(unit) // groups
    return Pairing.ALL if channels % 2 and channels < k else Pairing.EVEN


def _grid(job: Job, uses: Sequence[Use], weights: Array, per_channel: bool, costs: Array | None) -> WeightGrid:
    unit = uses[0].unit
    assert unit.weights
    settings = job.settings[unit.name]
    type = max((job.weight_type(use.unit) for use in uses), key=lambda type: type.bits)
    floors = [floor for use in uses if (floor := least_scale_for_bias(job, use)) is not None]
    least = np.max(floors, 0) if floors else 0.0
    if (pinned := unit.weights.pinned_scale) is not None and type.bits == 8:
        scale = np.maximum(pinned, least if per_channel else np.max(np.maximum(pinned, least))).astype(np.float32)
        type = IntType.I8 if IntType.I8 in job.target.weight_types else IntType.I8_NARROW
        zeros = np.zeros(scale.shape, np.int32)
        return WeightGrid(type=type, scale=scale, zero_point=zeros, block_size=None, pairing=Pairing.NONE)
    return weight_grid(
        weights,
        type,
        symmetric=settings.symmetric_weights,
        per_channel=per_channel,
        block_size=settings.block_size if type is IntType.I4 else None,
        pairing=max((pairing_for(job, use) for use in uses), key=lambda pairing: pairing.value),
        least_scale=least,
        column_costs=costs,
    )


def _takes_scale_per_row(job: Job, use: Use) -> bool:
    copies_codes = use.unit.kind is Kind.EMBEDDING and use.mode is Mode.STATIC
    return job.settings[use.unit.name].per_channel and job.kernel(use.unit).per_channel and not copies_codes


def _corrects_bias(job: Job, use: Use) -> bool:
    """Only a static kernel gets a new bias for free."""
    has_room = use.unit.bias is not None or (use.unit.takes_bias and use.mode is Mode.STATIC)
    return has_room and job.settings[use.unit.name].bias_correction


def _variances(informed: Sequence[Use], columns: Array) -> Array:
    scatters = (use.moments.scatter for use in informed if use.moments)
    diagonal = sum(np.concatenate([np.einsum("gii->gi", block) for block in blocks], 1) for blocks in scatters)
    variances = diagonal / columns**2
    return np.asarray(variances / (variances.max() or 1) + 1e-4)


def _covariances(job: Job, informed: Sequence[Use], columns: Array, weights: Array, uses: int) -> Iterator[Array]:
    """The damped covariance of the divided inputs, block by block, summed over the uses."""
    moments = [use.moments for use in informed if use.moments]
    count, start = sum(part.count for part in moments), 0
    tied = any(unit.kind is Kind.EMBEDDING for unit in job.sharers[informed[0].unit.weights.key])  # type: ignore[union-attr]
    for index, first in enumerate(moments[0].scatter):
        span = slice(start, start + first.shape[-1])
        covariance = first.copy()
        for part in moments[1:]:
            covariance += part.scatter[index]
        for use, part in zip(informed, moments, strict=True):
            if not _corrects_bias(job, use):  # then the rounding itself must cancel the mean error
                mean = (part.mean[:, span] * np.sqrt(part.count)).astype(np.float32)
                covariance += mean[:, :, None] * mean[:, None, :]
        diagonal = np.einsum("gii->gi", covariance)
        if tied:  # the lookups feel every error alike
            diagonal += np.median(diagonal) * TIED
        covariance /= columns[:, span, None]
        covariance /= columns[:, None, span]
        damping = _DAMPING + _DAMPING_PER_SHORTFALL * first.shape[-1] / count
        typical = diagonal.mean(1, keepdims=True)
        covariance /= np.where(typical > 1e-30, typical, 1)[..., None]
        diagonal *= 1.001 + OWN * first.shape[-1] / count
        diagonal += damping
        yield covariance
        start = span.stop


TIED = 1.0
OWN = 0.0


def _mean_error(weights: Array, quantized: QuantizedWeights, mean: Array) -> Array:
    """What rounding takes from each output on average, [groups * out]."""
    parts, k = [], weights.shape[-1]
    for rows in row_chunks(weights.shape):
        scale, zero_point = (
            per_column(part[:, rows], quantized.block_size, k) for part in (quantized.scale, quantized.zero_point)
        )
        error = weights[:, rows] - np.subtract(quantized.codes[:, rows], zero_point, dtype=np.float32) * scale
        parts.append(error @ mean[..., None].astype(np.float32))
    return np.concatenate(parts, 1).ravel()
