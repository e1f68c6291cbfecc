"""Turns image files into a model's input. Size and layout come from the model where it states them."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from quantkit.data.files.letterbox import letterbox
from quantkit.data.files.pictures import Picture, decode
from quantkit.data.files.sets import CalibrationSet
from quantkit.data.item import show_ports
from quantkit.data.normalizing import CHANNEL_ORDERS, PIXEL_CHOICES, Affine, pixel_affine
from quantkit.errors import DataError
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Encoding, Port

MAX_MODEL_PIXELS = 2**26


class ImageReader:
    def __init__(
        self,
        port: Port,
        settings: CalibrationSet,
        lead: Path,
        taken: Sequence[str] = (),
        corner: Callable[[float], int] | None = None,
    ) -> None:
        """`lead` is the first of the chosen files, whose depth the others must have.

        `taken` tells the user which settings came from the model's folder. With a `corner`, the resized image has whole
        pixels, and that function moves the cut onto one.
        """
        self.taken = taken
        self._corner = corner
        self._port = port
        self._settings = settings
        self._layout, stated = _axes(port, settings)
        self._size = _size(port, stated[1:], settings)
        self._channels = _channels(port, stated[0], settings)
        if settings.resize and (settings.fit not in (None, "crop") or settings.resize < max(self._size)):
            raise DataError(
                f"resize = {settings.resize} is the shorter side before {self._size[0]}x{self._size[1]} is cut out. "
                'It must be at least that large, and goes only with fit = "crop".'
            )
        self._lead = lead
        self._takes_deep = settings.scale is not None or (port.dtype == np.uint16 and not settings.normalize)
        self._is_deep = self._takes_deep and self._decode(lead).is_deep
        self._affine = _affine(port, self._channels, settings)
        self.encoding = Encoding(is_bgr=self._channels == "bgr")

    def read(self, path: Path) -> dict[str, Array]:
        picture = self._decode(path)
        if picture.is_deep != self._is_deep:
            raise DataError(f"Only one of {self._lead} and {path} has 8 bits, so no scale fits both. Convert one.")
        grey = self._channels == "grey"
        image = picture.image if picture.is_deep else picture.image.convert("L" if grey else "RGB")
        pixels = np.atleast_3d(np.asarray(self._fit(image), np.float64))
        if picture.is_deep and not grey:
            pixels = pixels.repeat(3, axis=-1)
        if self._channels == "bgr":
            pixels = pixels[..., ::-1]
        values = self._affine.apply(pixels)
        if picture.is_deep and self._port.dtype.kind in "iu":
            values = np.rint(values)
        arranged = {"channels_last": values, "channels_first": values.transpose(2, 0, 1), "plane": values[..., 0]}
        value = arranged[self._layout]
        return {self._port.name: value[None] if self._port.shape is None else value}

    def _decode(self, path: Path) -> Picture:
        picture = decode(path, max(self._settings.resize or 0, *self._size))
        if picture.is_deep and not self._takes_deep:
            raise DataError(
                f"{path} has more than 8 bits: the model may take its values as stored, or brought to 0..255 first. "
                "In place of a named normalization, give scale in a calibration set. It multiplies the stored values: "
                "1 keeps them, and 0.0000152590219 brings 0..65535 to 0..1."
            )
        if picture.lost_bits and self._takes_deep:
            raise DataError(
                f"{path} has 16 bits in each of several channels, of which Pillow reads 8, so scale may be for either. "
                "Save the images with 8 bits, or as .npy."
            )
        return picture

    def _fit(self, image: Image.Image) -> Image.Image:
        height, width = self._size
        method = Image.Resampling[(self._settings.interpolation or "bilinear").upper()]
        if self._settings.fit == "stretch":
            return image.resize((width, height), method)
        if self._settings.fit == "letterbox":
            return letterbox(image, self._size, self._settings.interpolation or "bilinear")
        if self._settings.fit == "pad":
            zoom = min(width / image.width, height / image.height)
            inner = image.resize((max(round(image.width * zoom), 1), max(round(image.height * zoom), 1)), method)
            canvas = Image.new(image.mode, (width, height))
            canvas.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
            return canvas
        resize = self._settings.resize
        if resize and self._corner:
            columns, rows = (int(resize * side / min(image.size)) for side in image.size)
            x, y = self._corner((columns - width) / 2), self._corner((rows - height) / 2)
            box = (x / columns, y / rows, (x + width) / columns, (y + height) / rows)
            left, top, right, bottom = (share * side for share, side in zip(box, image.size * 2, strict=True))
            return image.resize((width, height), method, box=(left, top, right, bottom))
        if resize:
            # Resizing just the box that is kept costs the same for a panorama as for a square.
            shorter = min(image.size)
            left = (image.width - width * shorter / resize) / 2
            top = (image.height - height * shorter / resize) / 2
            return image.resize((width, height), method, box=(left, top, image.width - left, image.height - top))
        return ImageOps.fit(image, (width, height), method)


def stated_size(port: Port, settings: CalibrationSet) -> tuple[int | None, ...]:
    """The height and width, where the model states them."""
    return _axes(port, settings)[1][1:]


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
            "Give the size that it will see in use, as `size=224`."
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


def _affine(port: Port, channels: str, settings: CalibrationSet) -> Affine:
    affine = pixel_affine(settings)
    if affine is None and not settings.normalize and port.dtype in (np.uint8, np.uint16):
        return Affine(1, np.zeros(1), np.ones(1))
    if affine is None:
        raise DataError(
            f"Say how the model's pixels are normalized, with `normalize=`: {PIXEL_CHOICES}. "
            "Use what the model was trained with."
        )
    if not {affine.mean.size, affine.deviation.size} <= {1, 1 if channels == "grey" else 3}:
        raise DataError(f"mean and deviation take one number, or one for each channel of a {channels} image.")
    return affine
