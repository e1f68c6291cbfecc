"""Images and sound that are read by the model's folder, held against transformers' own preprocessing."""

import json

import numpy as np
import pytest
import soundfile
from PIL import Image

from quantkit.errors import DataError
from tests.data.spooling import column, port, samples, spooled

transformers = pytest.importorskip("transformers")

PIXELS = port(shape=(None, 3, None, None))
SCALING = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3]}
VIT = {"image_processor_type": "ViTImageProcessor", "size": 16, **SCALING}
CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 16, "crop_pct": 0.8, "resample": 3, **SCALING}
DETR = {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 16, "longest_edge": 24}, **SCALING}
WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor", "sampling_rate": 16000, "chunk_length": 1}


def folder_with(path, config, name="preprocessor_config.json"):
    (path / name).write_text(json.dumps(config))
    return path


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (31, 53, 3), np.uint8)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def tone(rate, seconds):
    times = np.arange(int(rate * seconds)) / rate
    return (0.3 * np.sin(2 * np.pi * 440 * times * (1 + times))).astype(np.float32)


@pytest.mark.parametrize(
    "config",
    [
        VIT,
        {**VIT, "size": {"height": 12, "width": 20}, "do_normalize": False, "resample": 3},
        {**VIT, "do_resize": False},
        CONVNEXT,
        {**CONVNEXT, "size": {"shortest_edge": 384}},
        {"image_processor_type": "CLIPImageProcessor", "size": 17, "crop_size": 16},
        {"image_processor_type": "CLIPImageProcessor", "size": 17, "do_center_crop": False},
        {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 20}, "crop_size": 15, **SCALING},
        {"image_processor_type": "DeiTImageProcessor", "size": 20, "crop_size": 16},
        DETR,
    ],
)
def test_images_are_those_of_the_models_processor(photo, config):
    folder = folder_with(photo.parent, config)
    with Image.open(photo) as image:
        expected = transformers.AutoImageProcessor.from_pretrained(folder)(image)["pixel_values"]
        for data in (photo, [{"image": image, "label": 3}]):
            np.testing.assert_allclose(column(data, PIXELS, folder=folder)[0], expected, atol=0.03)


def test_timm_states_its_preprocessing_in_the_config(photo):
    own = {"input_size": [3, 16, 16], "crop_pct": 0.8, "interpolation": "bilinear", "mean": [0.5] * 3, "std": [2] * 3}
    folder = folder_with(photo.parent, {"pretrained_cfg": own}, "config.json")
    with Image.open(photo) as image:
        cut = np.asarray(image.resize((34, 20), Image.Resampling.BILINEAR))[2:18, 9:25].transpose(2, 0, 1)
    np.testing.assert_allclose(column(photo, PIXELS, folder=folder)[0][0], (cut / 255 - 0.5) / 2, atol=0.003)


@pytest.mark.parametrize("config", [VIT, DETR])
def test_options_overrule_the_folder(photo, config):
    folder = folder_with(photo.parent, config)
    (unit,) = column(photo, PIXELS, size=8, fit="pad", normalize="unit")
    mean, deviation = (np.reshape(values, (3, 1, 1)) for values in SCALING.values())
    (sized,) = column(photo, PIXELS, folder=folder, size=8, fit="pad")
    np.testing.assert_allclose(sized, (unit - mean) / deviation, atol=1e-5)
    (own,), (scaled,) = (column(photo, PIXELS, folder=folder, **flags) for flags in ({}, {"normalize": "unit"}))
    np.testing.assert_allclose(own, (scaled - mean) / deviation, atol=1e-5)


def test_an_image_has_no_padding_to_mask(photo):
    (feeds,), _ = spooled(
        photo, PIXELS, port("pixel_mask", (None,) * 3, "int64"), folder=folder_with(photo.parent, DETR)
    )
    assert feeds["pixel_mask"].shape[1:] == feeds["x"].shape[2:]
    assert feeds["pixel_mask"].all()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (VIT, "may be another model's"),
        ([1], "cannot be read"),
        ({**VIT, "size": "large"}, "size"),
        (SCALING, "not name"),
    ],
)
def test_an_odd_config_is_refused_unless_the_options_say_everything(photo, config, cause):
    folder, fixed = folder_with(photo.parent, config), port(shape=(1, 3, 8, 8))
    with pytest.raises(DataError, match=cause):
        column(photo, fixed, folder=folder)
    found, expected = (column(photo, fixed, normalize="unit", folder=each) for each in (folder, None))
    np.testing.assert_array_equal(found, expected)


def test_a_folders_own_code_is_not_run(photo):
    (photo.parent / "own.py").write_text("raise SystemExit")
    folder = folder_with(photo.parent, {"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "own.Own"}})
    with pytest.raises(DataError, match="transformers cannot preprocess"):
        column(photo, PIXELS, folder=folder)


@pytest.mark.parametrize("bins", [80, 128])
def test_a_long_recording_gives_whispers_features_for_each_window(tmp_path, bins):
    folder, wave = folder_with(tmp_path, {**WHISPER, "feature_size": bins}), tone(16000, 1.5)
    soundfile.write(tmp_path / "talk.wav", wave, 16000, "FLOAT")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    expected = extractor([wave[:16000], wave[8000:]], sampling_rate=16000)["input_features"]
    for data in (tmp_path / "talk.wav", [{"audio": {"array": wave, "sampling_rate": 16000}, "text": "a"}]):
        found = column(data, port(shape=(None, bins, 100)), folder=folder)
        np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-5)


@pytest.mark.parametrize("suffix", ["wav", "ogg", "mp3"])
def test_stereo_at_another_rate_gives_the_same_features(tmp_path, suffix):
    folder, takes = (
        folder_with(tmp_path, {"feature_extractor": WHISPER}, "processor_config.json"),
        port(shape=(1, 80, 100)),
    )
    (tmp_path / "config.json").write_text('{"model_type": "whisper"}')
    soundfile.write(tmp_path / "mono.wav", tone(16000, 0.5), 16000)
    soundfile.write(tmp_path / f"stereo.{suffix}", np.stack([tone(44100, 0.5)] * 2, 1), 44100)
    (mono,), (stereo,) = (column(tmp_path / name, takes, folder=folder) for name in ("mono.wav", f"stereo.{suffix}"))
    assert np.abs(mono - stereo).mean() < 0.03
    with pytest.raises(DataError, match="is for 16000 Hz"):
        column(tmp_path / "mono.wav", takes, folder=folder, sample_rate=44100)


@pytest.mark.parametrize("normalizes", [True, False])
def test_a_waveform_is_that_of_the_models_extractor(tmp_path, normalizes):
    extractor, wave = transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000, do_normalize=normalizes), tone(8000, 1)
    extractor.save_pretrained(tmp_path)
    soundfile.write(tmp_path / "talk.wav", wave, 8000, "FLOAT")
    (sample,), _ = samples(tmp_path / "talk.wav", port(shape=(None, None)), folder=tmp_path)
    np.testing.assert_allclose(sample.feeds["x"], extractor(wave, sampling_rate=8000)["input_values"], atol=1e-5)
    assert "8000 Hz" in sample.encoding.note


def test_an_image_from_python_keeps_a_label_that_is_a_number(tmp_path):
    image, folder = Image.new("CMYK", (5, 5)), folder_with(tmp_path, VIT)
    found, warnings = samples([(image, 3), (image.resize((9, 9)), "cat")], PIXELS, folder=folder)
    assert found[0].labels.tolist() == [3]
    assert "takes one number as its label" in warnings[0]


def test_a_damaged_sample_from_python_is_named_by_its_number(tmp_path):
    sound = {"array": np.zeros(0, np.float32), "sampling_rate": 8000}
    with pytest.raises(DataError, match=r"^sample 0 holds no sound"):
        column([sound], port(shape=(None, None)), sample_rate=8000, normalize="signed")
