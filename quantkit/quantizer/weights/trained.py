"""The qparams of weights that keep the scales which quantization-aware training (QAT) found."""

from dataclasses import replace

import numpy as np

from quantkit.model.arithmetic import Array, IntType
from quantkit.model.graph import Weights
from quantkit.model.pairs import Pairing
from quantkit.quantizer.weights.qparams import WeightQParams, round_nearest


def trained_qparams(
    weights: Weights, values: Array, types: list[IntType], *, per_channel: bool, pairing: Pairing, least_scale: Array
) -> WeightQParams | None:
    """None if they have no such scales, or none of `types` holds their codes."""
    if weights.qat_scale is None or (weights.qat_zero_point and IntType.U8 not in types):
        return None
    scale = np.maximum(weights.qat_scale, least_scale).astype(np.float32)
    if not per_channel:
        scale[:] = scale.max()
    type = IntType.I8 if IntType.I8 in types else IntType.I8_NARROW
    zeros = np.zeros(scale.shape, np.int32)
    signed = WeightQParams(type=type, scale=scale, zero_point=zeros, block_size=None, pairing=Pairing.NONE)
    if IntType.U8 not in types:
        return signed
    # Training does not bound pairs. The same numbers as u8 run on kernels that widen before they add.
    if weights.qat_zero_point or pairing.can_saturate(round_nearest(values, signed)):
        return replace(signed, type=IntType.U8, zero_point=zeros + weights.qat_zero_point + IntType.U8.middle)
    return signed
