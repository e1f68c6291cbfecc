import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from quantkit.errors import DataError
from tests.data.spooling import column, port, spooled

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = PIXELS[..., 0]
LAST = port(shape=(1, 6, 8, 3))


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def read(path, input_port=LAST, normalize="none", **flags):
    (found,) = column(path, input_port, normalize=normalize, **flags)
    return found[0]


def test_layout_and_size_come_from_the_model(photo):
    first = PIXELS.transpose(2, 0, 1)
    np.testing.assert_array_equal(read(photo), PIXELS)
    np.testing.assert_array_equal(read(photo, port(shape=(None, 3, 6, 8))), first)
    np.testing.assert_array_equal(read(photo, port(shape=(None,) * 4), size=(6, 8)), first)
    np.testing.assert_array_equal(read(photo, port(shape=None), size=(6, 8), layout="channels_last"), PIXELS)
    luma = np.asarray(Image.fromarray(PIXELS).convert("L"))
    for shape in ((1, 1, 6, 8), (1, 6, 8, 1), (1, 6, 8)):
        np.testing.assert_array_equal(read(photo, port(shape=shape)), luma.reshape(shape[1:]))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"normalize": "unit"}, PIXELS / 255),
        ({"normalize": "signed"}, PIXELS / 127.5 - 1),
        ({"normalize": "imagenet"}, (PIXELS - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]),
        ({"normalize": "caffe"}, PIXELS[..., ::-1] - [103.939, 116.779, 123.68]),
        ({"normalize": None, "scale": 1, "mean": 127, "deviation": 128}, (PIXELS - 127.0) / 128),
        ({"channels": "bgr"}, PIXELS[..., ::-1]),
    ],
)
def test_normalization(photo, flags, expected):
    np.testing.assert_allclose(read(photo, **flags), expected, atol=1e-4)


def test_only_a_uint8_input_needs_no_normalization(photo):
    np.testing.assert_array_equal(column(photo, port(shape=(1, 6, 8, 3), dtype="uint8"))[0][0], PIXELS, strict=True)
    with pytest.raises(DataError, match="`normalize=`"):
        spooled(photo, LAST)


def test_crop_resize_stretch_and_pad(photo):
    square = port(shape=(1, None, None, 3))
    np.testing.assert_array_equal(read(photo, square, size=6), PIXELS[:, 1:7])
    np.testing.assert_array_equal(read(photo, square, size=4, resize=6), PIXELS[1:5, 2:6])
    np.testing.assert_array_equal(read(photo, square, size=8, fit="pad"), np.pad(PIXELS, [(1, 1), (0, 0), (0, 0)]))
    stretched = read(photo, square, size=(12, 8), fit="stretch", interpolation="nearest")
    np.testing.assert_array_equal(stretched, PIXELS.repeat(2, axis=0))


def test_grey_palette_alpha_and_rotation_read_as_a_viewer_shows_them(tmp_path):
    grey = np.dstack([GREY] * 3)
    palette = Image.fromarray(PIXELS).quantize(64)
    clear = np.dstack([PIXELS, np.where(GREY > 128, 255, 0).astype(np.uint8)])
    exif = Image.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise to view
    for name, image, options, expected in (
        ("grey.BMP", Image.fromarray(GREY), {}, grey),
        ("palette.gif", palette, {}, np.asarray(palette.convert("RGB"))),
        ("alpha.PNG", Image.fromarray(clear), {}, np.where(grey > 128, PIXELS, 255)),
        ("turned.png", Image.fromarray(np.rot90(PIXELS)), {"exif": exif}, PIXELS),
        ("print.tiff", Image.fromarray(PIXELS).convert("CMYK"), {}, PIXELS),
        ("misnamed.JPG", Image.fromarray(PIXELS), {"format": "PNG"}, PIXELS),
    ):
        image.save(tmp_path / name, **options)
        np.testing.assert_array_equal(read(tmp_path / name), expected, err_msg=name)


def test_a_large_folder_is_sampled_from_all_classes_and_says_so(tmp_path):
    for shade, name in enumerate(("cats", "dogs")):
        (tmp_path / name).mkdir()
        for index in range(150):
            Image.new("RGB", (2, 2), (shade, index, 0)).save(tmp_path / name / f"{index}.bmp")
            (tmp_path / name / f"{index}.txt").touch()
    feeds, warnings = spooled(tmp_path, LAST, normalize="none")
    assert len(feeds) == 128
    assert "Skipped 300 stray" in warnings[0]
    assert "128 of the 300" in warnings[1]
    assert {found[0, 0, 0, 0] for found in column(tmp_path, LAST, normalize="none", count=10)} == {0, 1}


def test_a_damaged_or_huge_image_is_named(photo):
    Image.fromarray(PIXELS.repeat(20, 0).repeat(20, 1)).save(jpeg := photo.with_name("b.jpg"))
    whole = photo.read_bytes()
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + whole[24:29]
    huge = whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]
    for content in (jpeg.read_bytes()[:-900], b"", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 6\n"):
        jpeg.write_bytes(content)
        with pytest.raises(DataError, match=r"b\.jpg is damaged"):
            spooled(photo.parent, LAST, normalize="none")
    jpeg.write_bytes(huge)
    with pytest.raises(DataError, match=r"b\.jpg has too many pixels"):
        spooled(photo.parent, LAST, normalize="none")


@pytest.mark.parametrize(
    ("shape", "flags", "message"),
    [
        ((1, 3, None, None), {}, "`size=224`"),
        ((1, 3, 6, 8), {"size": 224}, "size asks for 224x224"),
        ((1, 3, 6, 8), {"normalize": "imagnet"}, "Did you mean 'imagenet'"),
        ((1, 3, 6, 8), {"mean": 0.5}, "already sets mean"),
        ((1, 3, 6, 8), {"normalize": None, "mean": 0.5}, "needs scale"),
        ((1, 3, 6, 8), {"normalize": None, "scale": 1, "deviation": 0}, "above 0"),
        ((1, 3, 6, 8), {"normalize": None, "scale": 1, "mean": (1, 2)}, "one for each channel"),
        ((1, 3, 6, 8), {"resize": 4}, "at least that large"),
        ((1, 3, 6, 8), {"normalize": "caffe", "channels": "rgb"}, "is for bgr"),
        ((1, 5, 6, 8), {}, "does not fit"),
        ((1, 3, 10**6, 10**6), {}, "pixels"),
        ((1, 48), {}, "does not take an image"),
    ],
)
def test_settings_that_do_not_fit(photo, shape, flags, message):
    with pytest.raises(DataError, match=message):
        read(photo, port(shape=shape), **flags)


def test_a_folder_of_two_media_is_ambiguous(photo):
    np.save(photo.with_name("b.npy"), PIXELS)
    with pytest.raises(DataError, match="holds both"):
        spooled(photo.parent, LAST, normalize="none")


DEPTHS = np.arange(48, dtype=np.uint16).reshape(6, 8) * 85
PLANE = port(shape=(1, 6, 8))


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
def test_deep_images_keep_their_stored_values(tmp_path, name):
    Image.fromarray(DEPTHS).save(tmp_path / name)
    np.testing.assert_allclose(read(tmp_path, PLANE, None, scale=0.001), DEPTHS / 1000, rtol=1e-6)
    np.testing.assert_array_equal(read(tmp_path, port(shape=(1, 6, 8), dtype="uint16"), None), DEPTHS, strict=True)
    with pytest.raises(DataError, match=r"as stored, or brought to 0\.\.255"):
        read(tmp_path, PLANE, "unit")


def test_one_scale_is_not_laid_over_two_depths(photo):
    Image.fromarray(DEPTHS).save(photo.with_name("b.png"))
    with pytest.raises(DataError, match="no scale fits both"):
        spooled(photo.parent, PLANE, scale=0.001)


def test_a_photo_with_a_faulty_exif_tag_is_still_turned(tmp_path):
    tags = struct.pack(">HHIHH", 0x0112, 3, 1, 3, 0) + struct.pack(">HHI4s", 0x011B, 2, 4, b"300")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + tags + bytes(4)
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as stored:
        np.testing.assert_array_equal(read(tmp_path), np.asarray(stored)[::-1, ::-1])


@pytest.mark.parametrize(("sample", "target"), [("images/7.png", "masks/7.png"), ("7.png", "7_depth.png")])
def test_targets_in_the_folder_are_not_taken_for_samples(tmp_path, sample, target):
    for name in (sample, target):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(PIXELS).save(tmp_path / name)
    with pytest.raises(DataError, match="both may be samples, or the second the first one's label"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["unit", "signed", "imagenet", "caffe", "none"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_stored_pixels_in_arrays_are_normalized_as_in_files(photo, name, axes):
    pixels = PIXELS.transpose(axes)
    image = port(shape=(1, *pixels.shape))
    np.testing.assert_allclose(read([pixels], image, name), read(photo, image, name), atol=1e-5)
