"""Turns recordings into the input of a model that takes a waveform."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.files.sets import MAX_RATE, MIN_RATE, CalibrationSet
from quantkit.data.item import fold, show_ports
from quantkit.data.normalizing import SOUND, SOUND_CHOICES, normalize_wave
from quantkit.data.windows import count_windows, window
from quantkit.errors import DataError, missing_extra
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Port

DEFAULT_SECONDS = 30
MAX_VALUES = 2**28  # read for one window, over all its channels
_BLOCK = 2**16
_MARGIN = 256  # frames on each side of a window, so that resampling does not ring at its ends


class SoundReader:
    def __init__(self, port: Port, masks: Sequence[Port], settings: CalibrationSet, taken: Sequence[str] = ()) -> None:
        """`taken` tells the user which settings came from the model's folder."""
        self.taken = taken
        self._port = port
        self._masks = masks
        self._axes, self._padded_length = waveform_axes(port)
        if self._padded_length and settings.length not in (None, self._padded_length):
            raise DataError(f"length is {settings.length}, and the model takes {show_ports([port])}. Drop length.")
        self._normalize = settings.normalize or ("none" if port.dtype == np.int16 else "")
        if self._normalize not in SOUND:
            raise DataError(f"Say how the model's sound is normalized, with `normalize=`: {SOUND_CHOICES}.")
        if settings.sample_rate is None:
            raise DataError(
                "The model may expect sound at the files' own rate or at another. "
                "Give the rate that it was trained at, as `sample_rate=16000`."
            )
        self.rate = settings.sample_rate
        self.length = self._padded_length or settings.length or DEFAULT_SECONDS * self.rate

    def count(self, path: Path) -> int:
        with _opened(path) as file:
            return count_windows(self._frames(file), self.length)

    def seconds(self, path: Path) -> float:
        with _opened(path) as file:
            return float(file.frames / file.samplerate)

    def read(self, path: Path, index: int) -> dict[str, Array]:
        wave = normalize_wave(self._decode(path, index), self._normalize)
        padding = (0, (self._padded_length or len(wave)) - len(wave))
        masks = {mask.name: np.pad(np.ones(len(wave), bool), padding) for mask in self._masks}
        return {self._port.name: np.pad(wave, padding).reshape(self._axes), **masks}

    def _frames(self, file: Any) -> int:
        """At the model's rate."""
        return max(int(file.frames * self.rate // file.samplerate), 1)

    def _decode(self, path: Path, index: int) -> Array:
        """One window in mono, at the model's rate."""
        with _opened(path) as file:
            import soxr

            span = window(self._frames(file), self.length, index)
            ratio = file.samplerate / self.rate
            margin = 0 if ratio == 1 else _MARGIN
            lead = min(margin, span.start)
            frames = int(np.ceil((lead + len(span) + margin) * ratio))
            if frames * file.channels > MAX_VALUES:
                raise DataError(f"A window of {path} has over {MAX_VALUES:,} values. Give a smaller `length=`.")
            _skip(file, round((span.start - lead) * ratio))
            wave = file.read(frames, dtype="float32", always_2d=True).mean(axis=1)
            if ratio != 1:
                wave = soxr.resample(wave, file.samplerate, self.rate)
            if len(wave) <= lead:
                raise ValueError("it ends before its header says")
            return np.asarray(wave)[lead : lead + len(span)]


def _skip(file: Any, frames: int) -> None:
    if file.seekable():
        file.seek(frames)
        return
    for start in range(0, frames, _BLOCK):  # telephone codecs, such as GSM, are only read from the start
        if not len(file.read(min(_BLOCK, frames - start), dtype="int16")):
            return


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import soundfile

        with soundfile.SoundFile(path) as file:
            if not MIN_RATE <= file.samplerate <= MAX_RATE:
                raise ValueError(f"it claims {file.samplerate} Hz")
            if not file.frames:
                raise DataError(f"{path} holds no sound. Remove it.")
            yield file
    except ImportError as error:
        raise missing_extra("audio", "Reading sound") from error
    except (RuntimeError, ValueError) as error:
        raise DataError(f"{path} is damaged, or is not a recording that can be read ({error}). Remove it.") from error


def is_rate(port: Port) -> bool:
    """An input that takes the sound's sample rate."""
    return port.shape in ((), (1,)) and re.fullmatch("sr|fs|(sampl(e|ing)_?)?rate", fold(port.name)) is not None


def takes_waveform(port: Port) -> bool:
    shape = (None, None) if port.shape is None else port.shape
    return sum(size != 1 for size in shape[len(shape) > 1 :]) == 1


def waveform_axes(port: Port) -> tuple[tuple[int, ...], int | None]:
    """The shape of one sample with -1 for time, and the length that the model states."""
    shape = (None, None) if port.shape is None else port.shape
    batch = (1,) if len(shape) > 1 else ()
    rest = shape[len(batch) :]
    if not takes_waveform(port):
        raise DataError(
            f"The data is sound, and the model's input {show_ports([port])} does not take a mono waveform. "
            "Put its preprocessor_config.json beside it, or compute its features, such as a spectrogram, "
            "and give them as .npy files."
        )
    return (*batch, *(1 if size == 1 else -1 for size in rest)), next(size for size in rest if size != 1)
