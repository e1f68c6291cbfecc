"""Decodes an image file as a viewer shows it: upright, and on white where it is transparent."""

from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, UnidentifiedImageError

from quantkit.errors import DataError

FORMATS = ("PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")  # never one that starts another program, as EPS does
MAX_JPEG_PIXELS = 2**29
_JPEG_START = b"\xff\xd8\xff"
_MOST_DECODED_PIXELS = 2**26  # a larger JPEG is decoded at a fraction of its size
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Picture(NamedTuple):
    image: Image.Image  # in RGB, or else in floats that are the stored values
    lost_bits: bool = False  # it is stored with 16 bits in each colour

    @property
    def is_deep(self) -> bool:
        return self.image.mode == "F"


def decode(path: Path, side: int) -> Picture:
    """`side` is the most pixels that the model needs in either direction."""
    try:
        with path.open("rb") as file, _open(file, side) as stored:
            return _as_shown(stored)
    except PermissionError:
        raise
    except MemoryError as error:
        raise DataError(f"There is not enough memory to decode {path}. Scale it down.") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise DataError(f"{path} has too many pixels to decode. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise DataError(f"{path} is damaged, or is not an image that can be read. Remove it.") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise DataError(f"{path} is damaged, or is not an image that can be read ({error}). Remove it.") from error


def _open(file: IO[bytes], side: int) -> ImageFile.ImageFile:
    is_jpeg = file.read(len(_JPEG_START)) == _JPEG_START
    file.seek(0)
    if not is_jpeg:
        return Image.open(file, formats=FORMATS)
    # Image.open would hold a phone's photo to Pillow's limit, which can only be raised for the whole process.
    photo = JpegImagePlugin.JpegImageFile(file)
    if photo.width * photo.height > MAX_JPEG_PIXELS:
        raise Image.DecompressionBombError
    if photo.width * photo.height > _MOST_DECODED_PIXELS:
        photo.draft(None, (2 * side, 2 * side))
    return photo


def _as_shown(stored: ImageFile.ImageFile) -> Picture:
    codec, _, _, arguments = stored.tile[0] if stored.tile else ("", None, 0, None)
    stored.load()
    image: Image.Image = stored
    if stored.mode.startswith(("I", "F")):
        values = np.asarray(stored, np.float32)
        if codec.startswith("ppm") and isinstance(arguments, tuple):  # Pillow stretches its greatest value to 65535
            values = np.rint(values * (arguments[-1] / 65535))
        image = Image.fromarray(values)
    elif stored.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", stored.size, "white"), stored.convert("RGBA")).convert("RGB")
    else:
        image = stored.convert("RGB")
    turn = _turn(stored)
    lost_bits = image.mode == "RGB" and stored.format in ("PNG", "TIFF") and ";16" in str(arguments)
    return Picture(image if turn is None else image.transpose(turn), lost_bits)


def _turn(stored: Image.Image) -> Image.Transpose | None:
    """ImageOps.exif_transpose would also write the other tags anew, and fail on a faulty one."""
    with suppress(Exception):  # a viewer shows a photo whose EXIF is broken as it is stored
        return _TURNS.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
    return None
