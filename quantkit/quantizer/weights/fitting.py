"""Turns one stored weight, and the biases of the units that use it, into integers."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.moments import Moments
from quantkit.errors import ModelError
from quantkit.model.arithmetic import Array, IntType, QuantizedWeights, per_column
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.model.pairs import Pairing
from quantkit.quantizer.equalize.groups import input_channels
from quantkit.quantizer.job import Job
from quantkit.quantizer.weights.hessian import Source, hessians, variances
from quantkit.quantizer.weights.qparams import weight_qparams
from quantkit.quantizer.weights.rounding import WeightQParams, round_gptq, round_nearest, row_chunks

_BIAS_LIMIT = 2**29  # a quarter of int32, which leaves room for the correction and for the products


@dataclass(frozen=True, kw_only=True, eq=False)
class Use:
    """One unit's use of the weight."""

    unit: Unit
    mode: Mode
    moments: Moments | None
    input_scale: float | None  # of a static unit
    centre: Array | None  # [k]: subtracted from the input at run time, and made up for by the bias


@dataclass(frozen=True, kw_only=True, eq=False)
class Fit:
    weights: QuantizedWeights
    biases: dict[str, Array | None]  # by unit name
    uses: Sequence[Use]
    input_channel_scales: Array | None

    def serves(self, job: Job, uses: Sequence[Use], input_channel_scales: Array | None) -> bool:
        """Whether it also holds for these uses, in their modes."""
        if [(use.unit, use.centre is None) for use in uses] != [(use.unit, use.centre is None) for use in self.uses]:
            return False
        new, old = (
            () if channel_scales is None else channel_scales
            for channel_scales in (input_channel_scales, self.input_channel_scales)
        )
        return (
            np.array_equal(new, old)
            and _pairing(job, uses).value <= _pairing(job, self.uses).value
            and _is_per_channel(job, uses) == _is_per_channel(job, self.uses)
            and bool(np.all(_least_scale_for_biases(job, uses) <= self.weights.scale * 1.001))
        )

    def divided(self, channel_scales: Array | None) -> "Fit":
        """The fit of a unit whose output channels are divided. The codes stay, as each row has its own scale."""
        if channel_scales is None:
            return self
        scale = (self.weights.scale / channel_scales.reshape(*self.weights.scale.shape[:2], 1)).astype(np.float32)
        biases = {name: b if b is None else (b / channel_scales).astype(np.float32) for name, b in self.biases.items()}
        return dataclasses.replace(self, weights=dataclasses.replace(self.weights, scale=scale), biases=biases)


def fit_weights(job: Job, uses: Sequence[Use], input_channel_scales: Array | None) -> Fit:
    """The first use's settings hold for all."""
    unit = uses[0].unit
    assert unit.weights
    weights = unit.weights.read()
    groups, _, k = weights.shape
    columns = np.ones((groups, k), np.float32)
    if input_channel_scales is not None:
        per_group = input_channel_scales.reshape(groups, -1).astype(np.float32)
        columns = np.tile(per_group, k // per_group.shape[1])
        weights = weights * columns[:, None]
    sources = [
        Source(use.moments, _corrects_bias(job, use))
        for use in uses
        if use.moments and use.moments.hessian and use.moments.count > 1
    ]
    qparams = _qparams(job, uses, weights, variances(sources, columns) if sources else None)
    if not np.isfinite(qparams.scale).all():
        raise ModelError(f"The weights or the bias of {unit.name!r} hold NaN or infinity. Check the float model.")
    if sources and job.settings[unit.name].rounding == "compensated" and unit.weights.qat_scale is None:
        is_table = any(use.unit.kind is Kind.EMBEDDING for use in uses)
        codes = round_gptq(weights, qparams, hessians(sources, columns, is_table=is_table))
    else:
        codes = round_nearest(weights, qparams)
    quantized = QuantizedWeights(
        type=IntType.I8 if qparams.type is IntType.I7 else qparams.type,
        codes=codes,
        scale=qparams.scale,
        zero_point=qparams.zero_point,
        per_channel=_is_per_channel(job, uses) or bool(qparams.block_size),
        block_size=qparams.block_size,
    )
    biases = {use.unit.name: _bias(job, use, weights, quantized, columns) for use in uses}
    return Fit(weights=quantized, biases=biases, uses=uses, input_channel_scales=input_channel_scales)


def _qparams(job: Job, uses: Sequence[Use], weights: Array, column_costs: Array | None) -> WeightQParams:
    unit = uses[0].unit
    assert unit.weights
    settings, per_channel = job.settings[unit.name], _is_per_channel(job, uses)
    type = max((job.weight_type(use.unit) for use in uses), key=lambda type: type.bits)
    least = _least_scale_for_biases(job, uses)
    if (qat_qparams := unit.weights.qat_scale) is not None and type.bits == 8:
        scale = np.maximum(qat_qparams, least if per_channel else np.max(np.maximum(qat_qparams, least))).astype(
            np.float32
        )
        type = IntType.I8 if IntType.I8 in job.target.weight_types else IntType.I8_NARROW
        zeros = np.zeros(scale.shape, np.int32)
        return WeightQParams(type=type, scale=scale, zero_point=zeros, block_size=None, pairing=Pairing.NONE)
    return weight_qparams(
        weights,
        type,
        symmetric=settings.symmetric_weights,
        per_channel=per_channel,
        block_size=settings.block_size if type is IntType.I4 else None,
        pairing=_pairing(job, uses),
        least_scale=least,
        column_costs=column_costs,
    )


def _least_scale_for_biases(job: Job, uses: Sequence[Use]) -> Array:
    """The finest weight scales at which every static unit's bias fits its integer type."""
    least = np.zeros(())
    for use in uses:
        if use.input_scale is not None and use.unit.bias is not None and use.unit.weights:
            wide = job.activation_type(use.unit) is IntType.I16 and job.target.bias_16 == "int64"
            bias = np.abs(use.unit.bias).reshape(*use.unit.weights.shape[:2], 1)
            least = np.maximum(least, bias / (use.input_scale * _BIAS_LIMIT * (2**16 if wide else 1)))
    return least


def _pairing(job: Job, uses: Sequence[Use]) -> Pairing:
    pairing = Pairing.NONE
    for unit in (use.unit for use in uses if use.mode is not Mode.WEIGHT_ONLY):
        if unit.weights and job.kernel(unit).saturates and job.settings[unit.name].bounded_pairs:
            if unit.window and input_channels(unit) // unit.weights.shape[0] % 2:
                return Pairing.ALL
            pairing = Pairing.EVEN
    return pairing


def _is_per_channel(job: Job, uses: Sequence[Use]) -> bool:
    return all(
        job.settings[use.unit.name].per_channel
        and job.kernel(use.unit).per_channel
        and not (use.unit.kind is Kind.EMBEDDING and use.mode is Mode.STATIC)  # such a lookup copies codes
        for use in uses
    )


def _corrects_bias(job: Job, use: Use) -> bool:
    """Only a static kernel gets a new bias for free."""
    has_room = use.unit.bias is not None or use.centre is not None or (use.unit.takes_bias and use.mode is Mode.STATIC)
    return has_room and job.settings[use.unit.name].bias_correction


def _bias(job: Job, use: Use, weights: Array, quantized: QuantizedWeights, columns: Array) -> Array | None:
    """With what centring and rounding take from each output on average."""
    terms = [] if use.unit.bias is None else [use.unit.bias]
    centre = np.zeros_like(columns) if use.centre is None else use.centre[None]
    if use.centre is not None:
        terms.append((weights @ (centre / columns)[..., None]).ravel())
    if use.moments and _corrects_bias(job, use):
        terms.append(_mean_error(weights, quantized, (use.moments.mean - centre) / columns))
    return np.asarray(np.sum(terms, 0), np.float32) if terms else None


def _mean_error(weights: Array, quantized: QuantizedWeights, mean: Array) -> Array:
    parts, k = [], weights.shape[-1]
    for rows in row_chunks(weights.shape):
        scale, zero_point = (
            per_column(part[:, rows], quantized.block_size, k) for part in (quantized.scale, quantized.zero_point)
        )
        error = weights[:, rows] - np.subtract(quantized.codes[:, rows], zero_point, dtype=np.float32) * scale
        parts.append(error @ mean[..., None].astype(np.float32))
    return np.concatenate(parts, 1).ravel()
