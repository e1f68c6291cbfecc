"""Reads images as the model's folder says: by its numbers for the usual kinds, and else with its own processor."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from quantkit.data.files.images import ImageReader, stated_size
from quantkit.data.files.model_folder import ModelFolder
from quantkit.data.files.pictures import decode
from quantkit.data.files.preprocessor import Preprocessor, as_feeds, find_preprocessor
from quantkit.data.files.pretrained import failing_as, load_pretrained
from quantkit.data.files.sets import CalibrationSet
from quantkit.data.item import Feeds, show_ports
from quantkit.data.normalizing import PIXELS, pixel_affine
from quantkit.errors import DataError
from quantkit.model.signature import Encoding, Port
from quantkit.tables import convert_table

Settings = dict[str, Any]  # keys of a calibration set
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_LARGEST_SIDE = 2048  # that a processor is likely to keep: a huge JPEG is decoded at twice as much
_SCALING = ("scale", "mean", "deviation")


def leaves_open(port: Port, settings: CalibrationSet) -> bool:
    """Whether the model and the options leave the size or the normalization to the folder."""
    is_sized = settings.size is not None or all(stated_size(port, settings))
    return not (is_sized and (settings.states_scaling or port.dtype.kind != "f"))


def folder_image_reader(
    port: Port, settings: CalibrationSet, folder: ModelFolder, lead: Path
) -> "ImageReader | ProcessorReader | None":
    """None if the folder says nothing of images, or if nothing is left to it."""
    found = image_preprocessor(folder) if leaves_open(port, settings) else None
    if found is None:
        return None
    if not _is_usual(found):
        return ProcessorReader(found, port, settings, lead)
    try:
        own = _KINDS[found.kind](found.config)
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise DataError(
            f"{found.file} does not say how images are made ({error!r}). "
            "Put the model's own there again, or give `size=` and `normalize=`."
        ) from error
    stated = convert_table(own, CalibrationSet, str(found.file), DataError)
    taken = _left_open({key: getattr(stated, key) for key in own}, port, settings, found.file)
    shown = [f"{key} {_shown(value, 'x' if key == 'size' else ' ')}" for key, value in taken.items()]
    # timm cuts as torchvision does, which rounds where transformers goes down.
    corner: Callable[[float], int] = round if found.kind == "timm" else math.floor
    return ImageReader(port, replace(settings, **taken), lead, shown, corner if "resize" in taken else None)


def image_preprocessor(folder: ModelFolder) -> Preprocessor | None:
    found = find_preprocessor(folder, "image_processor")
    if found:
        return None if "sampling_rate" in found.config else found
    file, config = folder.find("config.json"), folder.config("config.json").get("pretrained_cfg")
    return Preprocessor(file, config, "timm") if file and isinstance(config, dict) else None


def _is_usual(found: Preprocessor) -> bool:
    """Whether it is of a known kind, and takes that kind's usual steps."""
    config, crops = found.config, found.kind in ("clip", "bit")
    size = config.get("size")
    has_other_size = isinstance(size, dict) and ("shortest_edge" in size) == (found.kind == "vit")
    is_changed = has_other_size or not config.get("do_resize", True) or config.get("do_center_crop", crops) != crops
    return found.kind in _KINDS and not is_changed


def _left_open(own: Settings, port: Port, settings: CalibrationSet, file: Path) -> Settings:
    stated = stated_size(port, settings)
    fits = all(side in (None, given) for side, given in zip(stated, own["size"], strict=True))
    if not (fits or settings.size or settings.states_scaling):
        raise DataError(
            f"{file} is for images of {_shown(own['size'], 'x')}, and the model takes {show_ports([port])}, so it "
            "may be another model's. Give `normalize=`, or the model's own `size=` to take the rest from the file."
        )
    if settings.states_scaling or port.dtype.kind != "f":
        own = {key: value for key, value in own.items() if key not in _SCALING}
    if settings.resize or settings.fit not in (None, own.get("fit")):
        own = {key: value for key, value in own.items() if key not in ("fit", "resize")}
    if settings.size and "resize" in own:  # the same share of the image is kept
        own["resize"] = int(np.max(settings.size)) * own["resize"] // max(own["size"])
    return {key: value for key, value in own.items() if getattr(settings, key) is None}


def _shown(value: object, separator: str) -> str:
    if isinstance(value, tuple):
        return separator.join(_shown(part, separator) for part in value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _scaling(config: Mapping[str, Any], usual: str) -> Settings:
    """`usual` names the normalization of its kind."""
    _, mean, deviation = PIXELS[usual]
    own = {"scale": config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1}
    if config.get("do_normalize", True):
        own |= {"mean": config.get("image_mean", mean), "deviation": config.get("image_std", deviation)}
    return own


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _stretched(config: Mapping[str, Any]) -> Settings:
    size, method = _sides(config.get("size", 224)), _FILTERS[config.get("resample", 2)]
    return {"size": size, "fit": "stretch", "interpolation": method, **_scaling(config, "signed")}


def _with_margin(config: Mapping[str, Any]) -> Settings:
    size = config.get("size", 384)
    side = size["shortest_edge"] if isinstance(size, dict) else size
    own = _stretched({"resample": 3, **config, "size": side})
    return own if side >= 384 else own | {"fit": "crop", "resize": int(side / config.get("crop_pct", 224 / 256))}


def _cropped(config: Mapping[str, Any]) -> Settings:
    size = config.get("size", 224)
    return {
        "size": _sides(config.get("crop_size", 224)),
        "fit": "crop",
        "resize": size["shortest_edge"] if isinstance(size, dict) else size,
        "interpolation": _FILTERS[config.get("resample", 3)],
        **_scaling(config, "clip"),
    }


def _timm(config: Mapping[str, Any]) -> Settings:
    _, height, width = config["input_size"]
    own = {"size": (height, width), "interpolation": config.get("interpolation", "bicubic"), "scale": 1 / 255}
    own |= {"mean": config["mean"], "deviation": config["std"]}
    if config.get("crop_mode", "center") != "center":
        return own | {"fit": "stretch" if config["crop_mode"] == "squash" else "pad"}
    return own | {"fit": "crop", "resize": max(int(max(height, width) / config.get("crop_pct", 0.875)), height, width)}


_KINDS: dict[str, Callable[[Mapping[str, Any]], Settings]] = {
    "vit": _stretched,
    "convnext": _with_margin,
    "clip": _cropped,
    "bit": _cropped,
    "timm": _timm,
}


class ProcessorReader:
    """For the kinds that do more than resize, cut and normalize, such as DETR's, whose images keep their shape."""

    encoding = Encoding()

    def __init__(self, found: Preprocessor, port: Port, settings: CalibrationSet, lead: Path) -> None:
        if not found.kind:
            raise DataError(
                f"{found.file} does not name its processor. Put the model's config.json beside it, "
                "or give `size=` and `normalize=`."
            )
        self._file, self._port = found.file, port
        self._processor = load_pretrained("AutoImageProcessor", found.file)
        self._affine = pixel_affine(settings)
        self._is_bgr = settings.normalize == "caffe"
        self._sizer = None  # where the user says how images get their size
        self._skipped: tuple[str, ...] = ()  # the processor's steps
        if any((settings.size, settings.fit, settings.resize, settings.interpolation, settings.channels)):
            unscaled = replace(settings, normalize="none", scale=None, mean=None, deviation=None)
            self._sizer = ImageReader(port, unscaled, lead)
            self._skipped += ("do_resize", "do_center_crop")
        if self._affine or port.dtype.kind != "f":
            self._skipped += ("do_rescale", "do_normalize")
        part = "normalization" if self._sizer else "size" if self._skipped else "size and normalization"
        self.taken = [f"{part} by {type(self._processor).__name__}"]

    def read(self, path: Path) -> Feeds:
        name = self._port.name
        skipped = {step: False for step in self._skipped if hasattr(self._processor, step)}
        image = self._image(path)
        with failing_as(self._file):
            pixels = as_feeds(self._processor(image, **skipped), [self._port], self._file)[name]
        if self._affine:
            last = np.moveaxis(pixels, -3, -1)
            pixels = np.moveaxis(self._affine.apply(last[..., ::-1] if self._is_bgr else last), -1, -3)
        return {name: pixels if pixels.dtype.kind == "f" else pixels.astype(self._port.dtype)}

    def _image(self, path: Path) -> Image.Image:
        if self._sizer:
            planes = self._sizer.read(path)[self._port.name]
            return Image.fromarray(np.moveaxis(planes.reshape(planes.shape[-3:]), 0, -1).astype(np.uint8))
        picture = decode(path, _LARGEST_SIDE)
        if picture.is_deep:
            raise DataError(f"{path} has more than 8 bits, and {self._file} is for 8. Save the images with 8 bits.")
        return picture.image
