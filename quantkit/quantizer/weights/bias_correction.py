"""Bias correction (Nagel et al., 2019): the bias gives back what rounding and centring take from each output."""

import numpy as np

from quantkit.model.arithmetic import Array, QuantizedWeights, per_column
from quantkit.model.rotation import rotated
from quantkit.quantizer.weights.qparams import row_chunks


def corrected_bias(
    bias: Array | None,
    weights: Array,
    quantized: QuantizedWeights,
    column_scales: Array,
    centre: Array | None,
    mean: Array | None,
) -> Array | None:
    """`weights` are already multiplied by the `column_scales`, [groups, k].

    The `centre`, [k], is subtracted from the input at run time. Without the input's `mean`, [groups, k], the error of
    rounding is left alone.
    """
    terms = [] if bias is None else [bias]
    if centre is not None:
        terms.append((weights @ (centre / column_scales)[..., None]).ravel())
    if mean is not None:
        centred_mean = mean if centre is None else mean - centre
        terms.append(_mean_error(weights, quantized, centred_mean / column_scales))
    return np.asarray(np.sum(terms, 0), np.float32) if terms else None


def _mean_error(weights: Array, quantized: QuantizedWeights, mean: Array) -> Array:
    k = weights.shape[-1]
    parts = []
    for rows in row_chunks(weights.shape):
        scale = per_column(quantized.scale[:, rows], quantized.block_size, k)
        zero_point = per_column(quantized.zero_point[:, rows], quantized.block_size, k)
        decoded = np.subtract(quantized.codes[:, rows], zero_point, dtype=np.float32) * scale
        error = weights[:, rows] - rotated(decoded, quantized.rotation)
        parts.append(error @ mean[..., None].astype(np.float32))
    return np.concatenate(parts, 1).ravel()
