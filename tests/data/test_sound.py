import numpy as np
import pytest
import soundfile

from quantkit.errors import DataError
from tests.data.spooling import column, port, spooled

OPEN = port(shape=(None, None))


def tone(rate, seconds=0.1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("rate", "subtype", "channels"),
    [(16000, "PCM_16", 1), (44100, "PCM_24", 2), (8000, "FLOAT", 1), (16000, "PCM_U8", 1)],
)
def test_any_rate_depth_and_channel_count_gives_the_same_wave(tmp_path, rate, subtype, channels):
    soundfile.write(tmp_path / "a.WAV", np.tile(tone(rate)[:, None], channels), rate, subtype)
    (wave,) = column(tmp_path, OPEN, sample_rate=16000, normalize="signed")
    np.testing.assert_allclose(wave[0, 50:-50], tone(16000)[50:-50], atol=0.01)


def test_normalizations(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.array([0, 100, -32768], np.int16), 16000)
    assert column(tmp_path, OPEN, normalize="none")[0].tolist() == [[0, 100, -32768]]
    (standard,) = column(tmp_path, OPEN, normalize="standard")
    np.testing.assert_allclose([standard.mean(), standard.std()], [0, 1], atol=1e-4)
    with pytest.raises(DataError, match="--normalize"):
        spooled(tmp_path, OPEN)


def test_a_stated_length_pads_and_cuts(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(2, 0.5), 16000)
    soundfile.write(tmp_path / "b.wav", np.full(9, 0.25), 16000)
    ports = port(shape=(1, 1, 3)), port("attention_mask", (1, 3), "int64")
    feeds, (warning,) = spooled(tmp_path, *ports, normalize="signed", sample_rate=16000)
    assert [sample["x"].tolist() for sample in feeds] == [[[[0.5, 0.5, 0]]], [[[0.25] * 3]]]
    assert feeds[0]["attention_mask"].tolist() == [[1, 1, 0]]
    assert "Only the first" in warning


def test_the_rate_is_never_guessed_silently(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(44100), 44100)
    assert "its own 44100 Hz" in spooled(tmp_path, OPEN, normalize="signed")[1][0]
    soundfile.write(tmp_path / "b.wav", tone(8000), 8000)
    with pytest.raises(DataError, match=r"b\.wav has 8000 Hz.*--sample-rate"):
        spooled(tmp_path, OPEN, normalize="signed")


def test_a_damaged_recording_is_named(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(16000), 16000)
    whole = path.read_bytes()
    for content in (whole[:44], whole[:20], b""):
        path.write_bytes(content)
        with pytest.raises(DataError, match=r"a\.wav is damaged"):
            spooled(tmp_path, OPEN, normalize="signed")


def test_a_wav_file_that_ends_early_gives_the_sound_that_it_holds(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, tone(16000), 16000, "PCM_16")
    (whole,) = column(tmp_path, OPEN, normalize="signed")
    path.write_bytes(path.read_bytes()[: 44 + 2 * 500 + 1])  # the header, 500 frames and half of the next
    (start,) = column(tmp_path, OPEN, normalize="signed")
    np.testing.assert_array_equal(start, whole[:, :500])


@pytest.mark.parametrize("rate", [1, 2**31 - 1])
def test_a_header_that_claims_an_absurd_rate(tmp_path, rate):
    soundfile.write(path := tmp_path / "a.wav", tone(16000), 16000)
    path.write_bytes(path.read_bytes()[:24] + rate.to_bytes(4, "little") + path.read_bytes()[28:])
    with pytest.raises(DataError, match=rf"a\.wav is damaged.*{rate} Hz"):
        spooled(tmp_path, OPEN, normalize="signed", sample_rate=16000)


def test_a_model_that_takes_a_spectrogram(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(16000), 16000)
    with pytest.raises(DataError, match="spectrogram"):
        spooled(tmp_path, port(shape=(1, 49, 10, 1)), normalize="signed")
