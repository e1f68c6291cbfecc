"""Turns stored pixels and sound into the values that a model takes. No scale is ever guessed."""

from dataclasses import dataclass

import numpy as np

from quantkit.data.files.sets import CalibrationSet
from quantkit.data.masks import is_mask
from quantkit.errors import DataError
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Port

PIXELS: dict[str, tuple[float, tuple[float, ...], tuple[float, ...]]] = {  # scale, mean, deviation
    "imagenet": (1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unit": (1 / 255, (0,), (1,)),
    "signed": (1 / 255, (0.5,), (0.5,)),
    "none": (1, (0,), (1,)),
    "caffe": (1, (103.939, 116.779, 123.68), (1,)),
    "clip": (1 / 255, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
}
CHANNEL_ORDERS = {"imagenet": "rgb", "clip": "rgb", "caffe": "bgr"}
PIXEL_CHOICES = "imagenet (torchvision, timm), unit (0..1), signed (-1..1), none (0..255), caffe or clip"
SOUND = ("signed", "standard", "none")
SOUND_CHOICES = "signed (-1..1), standard (mean 0 and deviation 1, as for wav2vec 2.0) or none (16-bit PCM as it is)"
FULL_SCALE = 2**15


@dataclass(frozen=True, eq=False)
class Affine:
    scale: float
    mean: Array
    deviation: Array

    def apply(self, pixels: Array) -> Array:
        """The channels are last."""
        return np.asarray((pixels * self.scale - self.mean) / self.deviation)


def pixel_affine(settings: CalibrationSet) -> Affine | None:
    """None where the settings state no normalization of pixels."""
    spelt_out = [key for key in ("scale", "mean", "deviation") if getattr(settings, key) is not None]
    if settings.normalize and spelt_out:
        raise DataError(f"normalize already sets {spelt_out[0]}. Give normalize, or else scale, mean and deviation.")
    if settings.normalize in PIXELS:
        scale, means, deviations = PIXELS[settings.normalize]
        return Affine(scale, np.array(means), np.array(deviations))
    if not spelt_out:
        return None
    if settings.scale is None:
        raise DataError(f"{spelt_out[0]} needs scale: 0.00392156862745 if it is for 0..1, or 1 if it is for 0..255.")
    mean = np.atleast_1d(settings.mean or 0.0)
    deviation = np.atleast_1d(1.0 if settings.deviation is None else settings.deviation)
    if not (np.isfinite([settings.scale, *mean, *deviation]).all() and (deviation > 0).all()):
        raise DataError("scale, mean and deviation must be finite, and deviation above 0.")
    return Affine(settings.scale, mean, deviation)


def normalize_wave(wave: Array, name: str) -> Array:
    """Takes a wave in -1..1."""
    if name == "standard":
        return np.asarray((wave - wave.mean()) / np.sqrt(wave.var() + 1e-7))
    return np.clip(np.rint(wave * FULL_SCALE), -FULL_SCALE, FULL_SCALE - 1) if name == "none" else wave


def is_raw(array: Array, port: Port) -> bool:
    """Whether it is in a type that pixels or sound are stored in, and the input takes floats."""
    if port.dtype.kind not in "fV" or array.dtype.name not in ("uint8", "uint16", "int16"):
        return False
    return not (is_mask(port.name) and array.min(initial=0) >= 0 and array.max(initial=0) <= 1)


def normalize_raw(array: Array, port: Port, settings: CalibrationSet, where: str) -> Array:
    kind, name = array.dtype.name, settings.normalize
    affine = pixel_affine(settings)
    if name == "none":
        return array
    if kind == "int16" and name in SOUND:
        waves = np.atleast_2d(array.astype(np.float32) / FULL_SCALE)
        return np.array([normalize_wave(wave, name) for wave in waves]).reshape(array.shape)
    if affine is None or (name and kind != "uint8"):
        choices = {"uint8": PIXEL_CHOICES, "int16": SOUND_CHOICES}.get(kind, "only none fits 16 bits")
        raise DataError(
            f"{where} is {kind}, and the model takes {port.dtype}: it may expect these values as they are, or scaled. "
            f"Say which with `normalize=`: {choices}. For another scale, give floats, or scale in a calibration set."
        )
    if affine.mean.size == affine.deviation.size == 1:
        return affine.apply(array).reshape(array.shape)
    axis = _channel_axis(array, settings, where)
    pixels = np.moveaxis(array, axis, -1)
    if CHANNEL_ORDERS.get(name or "") == "bgr":
        pixels = pixels[..., ::-1]
    if not {affine.mean.size, affine.deviation.size} <= {1, 3}:
        raise DataError("mean and deviation take one number, or one for each channel.")
    return np.moveaxis(affine.apply(pixels), -1, axis)


def _channel_axis(array: Array, settings: CalibrationSet, where: str) -> int:
    layouts = {"channels_first": -3, "channels_last": -1}
    axes = [axis for layout, axis in layouts.items() if array.ndim >= 3 and settings.layout in (None, layout)]
    axes = [axis for axis in axes if array.shape[axis] == 3]
    if not axes:
        raise DataError(f"{where} has no axis of 3 channels, which this normalization is for. Choose another.")
    if len(axes) > 1:
        raise DataError(f"{where} may have its channels first or last. Give layout in a calibration set, or floats.")
    return axes[0]
