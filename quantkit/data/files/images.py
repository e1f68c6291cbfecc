"""Turns image files into a model's input. Size and layout come from the model where it states them."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from quantkit.data.files.sets import CalibrationSet
from quantkit.data.item import show_ports
from quantkit.errors import DataError
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Port

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # never one that starts another program, as EPS does
NORMALIZATIONS: dict[str, tuple[float, tuple[float, ...], tuple[float, ...]]] = {  # scale, mean, deviation
    "imagenet": (1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unit": (1 / 255, (0,), (1,)),
    "signed": (1 / 255, (0.5,), (0.5,)),
    "none": (1, (0,), (1,)),
    "caffe": (1, (103.939, 116.779, 123.68), (1,)),
    "clip": (1 / 255, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
}
CHANNEL_ORDERS = {"imagenet": "rgb", "clip": "rgb", "caffe": "bgr"}
MAX_MODEL_PIXELS = 2**26


class ImageReader:
    def __init__(self, port: Port, settings: CalibrationSet) -> None:
        self._port = port
        self._settings = settings
        self._layout, stated = _axes(port, settings)
        self._size = _size(port, stated[1:], settings)
        self._channels = _channels(port, stated[0], settings)
        self._scale, self._mean, self._deviation = _normalization(port, self._channels, settings)
        if settings.resize and (settings.fit not in (None, "crop") or settings.resize < max(self._size)):
            raise DataError(
                f"resize = {settings.resize} is the shorter side before {self._size[0]}x{self._size[1]} is cut out. "
                'It must be at least that large, and goes only with fit = "crop".'
            )

    def read(self, path: Path) -> dict[str, Array]:
        image = self._fit(_decode(path).convert("L" if self._channels == "grey" else "RGB"))
        pixels = np.atleast_3d(np.asarray(image, np.float64))
        if self._channels == "bgr":
            pixels = pixels[..., ::-1]
        values = (pixels * self._scale - self._mean) / self._deviation
        arranged = {"channels_last": values, "channels_first": values.transpose(2, 0, 1), "plane": values[..., 0]}
        value = arranged[self._layout]
        return {self._port.name: value[None] if self._port.shape is None else value}

    def _fit(self, image: Image.Image) -> Image.Image:
        height, width = self._size
        method = Image.Resampling[(self._settings.interpolation or "bilinear").upper()]
        if self._settings.fit == "stretch":
            return image.resize((width, height), method)
        if self._settings.fit == "pad":
            zoom = min(width / image.width, height / image.height)
            inner = image.resize((max(round(image.width * zoom), 1), max(round(image.height * zoom), 1)), method)
            canvas = Image.new(image.mode, (width, height))
            canvas.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
            return canvas
        resize = self._settings.resize
        if resize:
            # Resizing just the box that is kept costs the same for a panorama as for a square.
            shorter = min(image.size)
            left = (image.width - width * shorter / resize) / 2
            top = (image.height - height * shorter / resize) / 2
            return image.resize((width, height), method, box=(left, top, image.width - left, image.height - top))
        return ImageOps.fit(image, (width, height), method)


def _decode(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits, and on white where it is transparent."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            image = Image.fromarray(np.rint(np.clip(np.asarray(image) / 257, 0, 255)).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode == "F":
            raise ValueError("its pixels are floats, which have no fixed range; save them as .npy")
        return image.convert("RGB")
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise DataError(f"{path} is damaged, or is not an image that can be read ({error}). Remove it.") from error


def _axes(port: Port, settings: CalibrationSet) -> tuple[str, tuple[int | None, ...]]:
    """The layout, and the channels, height and width that the model states."""
    shape = (None,) * 4 if port.shape is None else port.shape
    if len(shape) not in (3, 4):
        raise DataError(f"The data is images, and the model's input {show_ports([port])} does not take an image.")
    first, middle, last = shape[-3:]
    if len(shape) == 3 and last not in (1, 3) and first != 3 and settings.layout is None:
        return "plane", (1, middle, last)
    # Where the model states neither, a wrong choice cannot go unnoticed: its first convolution refuses it.
    layout = settings.layout or ("channels_last" if last in (1, 3) and first not in (1, 3) else "channels_first")
    return layout, (first, middle, last) if layout == "channels_first" else (last, first, middle)


def _size(port: Port, stated: tuple[int | None, ...], settings: CalibrationSet) -> tuple[int, int]:
    asked = (settings.size, settings.size) if not isinstance(settings.size, tuple) else settings.size
    height, width = (own or given for own, given in zip(stated, asked, strict=True))
    if height is None or width is None:
        raise DataError(
            f"The model's input {show_ports([port])} does not state the size of an image. "
            "Give the size that it will see in use, as --size 224, or as size in a calibration set."
        )
    if settings.size is not None and asked != (height, width):
        raise DataError(f"size asks for {asked[0]}x{asked[1]}, and the model takes {show_ports([port])}. Drop size.")
    if height * width > MAX_MODEL_PIXELS:
        raise DataError(f"An input of {height}x{width} has more than {MAX_MODEL_PIXELS:,} pixels. Check the size.")
    return height, width


def _channels(port: Port, stated: int | None, settings: CalibrationSet) -> str:
    own = CHANNEL_ORDERS.get(settings.normalize or "")
    channels = settings.channels or own or ("grey" if stated == 1 else "rgb")
    if own not in (None, channels):
        raise DataError(f'normalize = "{settings.normalize}" is for {own} images. Give scale, mean and deviation.')
    if stated not in (None, 1 if channels == "grey" else 3):
        raise DataError(f"The images are read as {channels}, which does not fit the input {show_ports([port])}.")
    return channels


def _normalization(port: Port, channels: str, settings: CalibrationSet) -> tuple[float, Array, Array]:
    spelt_out = [key for key in ("scale", "mean", "deviation") if getattr(settings, key) is not None]
    if settings.normalize and spelt_out:
        raise DataError(f"normalize already sets {spelt_out[0]}. Give normalize, or else scale, mean and deviation.")
    if spelt_out and settings.scale is None:
        raise DataError(f"{spelt_out[0]} needs scale: 0.00392156862745 if it is for 0..1, or 1 if it is for 0..255.")
    name = settings.normalize or ("none" if port.dtype == np.uint8 else "")
    if settings.scale is not None:
        scale = settings.scale
        mean = np.atleast_1d(settings.mean or 0.0)
        deviation = np.atleast_1d(1.0 if settings.deviation is None else settings.deviation)
    elif name in NORMALIZATIONS:
        scale, means, deviations = NORMALIZATIONS[name]
        mean = np.array(means)
        deviation = np.array(deviations)
    else:
        raise DataError(
            "Say how the model's pixels are normalized, with --normalize or in a calibration set: imagenet "
            "(torchvision, timm), unit (0..1), signed (-1..1), none (0..255), caffe or clip. "
            "Use what the model was trained with."
        )
    if not {mean.size, deviation.size} <= {1, 1 if channels == "grey" else 3}:
        raise DataError(f"mean and deviation take one number, or one for each channel of a {channels} image.")
    if not (np.isfinite([scale, *mean, *deviation]).all() and (deviation > 0).all()):
        raise DataError("scale, mean and deviation must be finite, and deviation above 0.")
    return scale, mean, deviation
