import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.data.windows import count_windows, window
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
    assert column(tmp_path, OPEN, sample_rate=16000, normalize="none")[0].tolist() == [[0, 100, -32768]]
    (standard,) = column(tmp_path, OPEN, sample_rate=16000, normalize="standard")
    np.testing.assert_allclose([standard.mean(), standard.std()], [0, 1], atol=1e-4)
    with pytest.raises(DataError, match="`normalize=`"):
        spooled(tmp_path, OPEN)


def test_a_short_recording_is_padded_and_masked(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(2, 0.5), 16000)
    ports = port(shape=(1, 1, 3)), port("attention_mask", (1, 3), "int64"), port("key_padding_mask", (1, 3), bool)
    (feeds,), _ = spooled(tmp_path, *ports, normalize="signed", sample_rate=16000)
    assert feeds["x"].tolist() == [[[0.5, 0.5, 0]]]
    assert feeds["attention_mask"].tolist() == [[1, 1, 0]]
    assert feeds["key_padding_mask"].tolist() == [[False, False, True]]


@pytest.mark.parametrize(("shape", "flags"), [((1, 4), {}), ((4,), {}), ((1, None), {"length": 4})])
def test_a_long_recording_is_read_in_windows_to_its_end(tmp_path, shape, flags):
    soundfile.write(tmp_path / "a.wav", np.arange(10, dtype=np.int16), 16000)
    windows = column(tmp_path, port(shape=shape), normalize="none", sample_rate=16000, **flags)
    assert [each.ravel().tolist() for each in windows] == [[0, 1, 2, 3], [4, 5, 6, 7], [6, 7, 8, 9]]


def test_a_few_windows_come_from_all_over_the_recording(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.arange(4000, dtype=np.int16), 16000)
    windows = column(tmp_path, port(shape=(1, 4)), normalize="none", sample_rate=16000, count=32)
    assert {each[0, 0] // 1000 for each in windows} == {0, 1, 2, 3}


def test_resampled_windows_join_up(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(44100), 44100)
    windows = column(tmp_path, port(shape=(1, 400)), normalize="signed", sample_rate=16000)
    np.testing.assert_allclose(np.ravel(windows)[50:-50], tone(16000)[50:-50], atol=0.02)


@settings(max_examples=50, derandomize=True)
@given(st.integers(1, 200), st.integers(1, 50))
def test_windows_cover_every_frame_and_are_full(total, length):
    spans = [window(total, length, index) for index in range(count_windows(total, length))]
    assert set().union(*spans) == set(range(total))
    assert {len(span) for span in spans} == {min(total, length)}


def test_the_rate_is_never_guessed(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(44100), 44100)
    with pytest.raises(DataError, match=r"own rate or at another.*`sample_rate=16000`"):
        spooled(tmp_path, OPEN, normalize="signed")


def test_a_damaged_recording_is_named(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(16000), 16000)
    whole = path.read_bytes()
    for content in (whole[:20], b""):
        path.write_bytes(content)
        with pytest.raises(DataError, match=r"a\.wav is damaged"):
            spooled(tmp_path, OPEN, sample_rate=16000, normalize="signed")


def test_a_wav_file_that_ends_early_gives_the_sound_that_it_holds(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, tone(16000), 16000, "PCM_16")
    (whole,) = column(tmp_path, OPEN, sample_rate=16000, normalize="signed")
    path.write_bytes(path.read_bytes()[: 44 + 2 * 500 + 1])  # the header, 500 frames and half of the next
    (start,) = column(tmp_path, OPEN, sample_rate=16000, normalize="signed")
    np.testing.assert_array_equal(start, whole[:, :500])


@pytest.mark.parametrize("rate", [1, 2**31 - 1])
def test_a_header_that_claims_an_absurd_rate(tmp_path, rate):
    soundfile.write(path := tmp_path / "a.wav", tone(16000), 16000)
    path.write_bytes(path.read_bytes()[:24] + rate.to_bytes(4, "little") + path.read_bytes()[28:])
    with pytest.raises(DataError, match=rf"a\.wav is damaged.*{rate} Hz"):
        spooled(tmp_path, OPEN, sample_rate=16000, normalize="signed")


def test_a_model_that_takes_a_spectrogram(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(16000), 16000)
    with pytest.raises(DataError, match="spectrogram"):
        spooled(tmp_path, port(shape=(1, 49, 10, 1)), normalize="signed")


def test_a_codec_that_cannot_seek(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(8000, 0.16), 8000, "GSM610")
    whole, _ = soundfile.read(tmp_path / "a.wav", 1280, dtype="float32")
    windows = column(tmp_path, port(shape=(1, 320)), normalize="signed", sample_rate=8000)
    np.testing.assert_array_equal(np.ravel(windows)[:1280], whole)
