"""Turns recordings into the input of a model that takes a waveform."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantkit.data.files.sets import MAX_RATE, MIN_RATE, CalibrationSet
from quantkit.data.item import Warn, show_ports
from quantkit.errors import DataError, missing_extra
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Port

DEFAULT_SECONDS = 30
MAX_VALUES = 2**28  # read from one file, over all its channels
FULL_SCALE = 2**15


class SoundReader:
    def __init__(self, port: Port, masks: Sequence[Port], settings: CalibrationSet, warn: Warn) -> None:
        self._port = port
        self._masks = masks
        self._warn = warn
        self._rate = settings.sample_rate
        self._resamples = settings.sample_rate is not None
        self._axes, stated = _axes(port)
        if stated and settings.length not in (None, stated):
            raise DataError(f"length is {settings.length}, and the model takes {show_ports([port])}. Drop length.")
        self._padded_length = stated
        self._length = stated or settings.length
        self._normalize = settings.normalize or ("none" if port.dtype == np.int16 else None)
        if self._normalize not in ("signed", "standard", "none"):
            raise DataError(
                "Say how the model's sound is normalized, with --normalize or in a calibration set: signed (-1..1), "
                "standard (mean 0 and deviation 1, as for wav2vec 2.0) or none (the values of 16-bit PCM)."
            )

    def read(self, path: Path) -> dict[str, Array]:
        wave = self._decode(path)
        if self._normalize == "standard":
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        elif self._normalize == "none":
            wave = np.clip(np.rint(wave * FULL_SCALE), -FULL_SCALE, FULL_SCALE - 1)
        padding = (0, (self._padded_length or len(wave)) - len(wave))
        masks = {mask.name: np.pad(np.ones(len(wave), bool), padding) for mask in self._masks}
        return {self._port.name: np.pad(wave, padding).reshape(self._axes), **masks}

    def _decode(self, path: Path) -> Array:
        """The start of the recording in mono, at the model's rate."""
        try:
            import soundfile
            import soxr
        except ImportError as error:
            raise missing_extra("audio", "Reading sound") from error
        try:
            with soundfile.SoundFile(path) as file:
                if not MIN_RATE <= file.samplerate <= MAX_RATE:
                    raise ValueError(f"it claims {file.samplerate} Hz")
                rate = self._rate_for(path, file.samplerate)
                length = self._length or DEFAULT_SECONDS * rate
                frames = min(file.frames, -(-length * file.samplerate // rate))
                if not 0 < frames * file.channels <= MAX_VALUES:
                    raise ValueError("it is empty or too large")
                if frames < file.frames:
                    self._warn(f"Only the first {length / rate:g} s of longer recordings were taken.")
                wave = file.read(frames, dtype="float32", always_2d=True).mean(axis=1)
                if rate != file.samplerate:
                    wave = soxr.resample(wave, file.samplerate, rate)
                return np.asarray(wave)[:length]
        except (RuntimeError, ValueError) as error:
            raise DataError(
                f"{path} is damaged, or is not a recording that can be read ({error}). Remove it."
            ) from error

    def _rate_for(self, path: Path, own: int) -> int:
        if self._rate is None:
            self._rate = own
            self._warn(f"The sound was fed at its own {own} Hz. If the model expects another rate, give --sample-rate.")
        if own != self._rate and not self._resamples:
            raise DataError(
                f"{path} has {own} Hz, and earlier files have {self._rate} Hz. "
                "Give the model's rate, as --sample-rate 16000, or as sample_rate in a calibration set."
            )
        return self._rate


def _axes(port: Port) -> tuple[tuple[int, ...], int | None]:
    """The shape of one sample with -1 for time, and the length that the model states."""
    shape = (None, None) if port.shape is None else port.shape
    batch = (1,) if len(shape) > 1 else ()
    rest = shape[len(batch) :]
    timed = [size for size in rest if size != 1]
    if len(timed) != 1:
        raise DataError(
            f"The data is sound, and the model's input {show_ports([port])} does not take a mono waveform. "
            "Compute its features, such as a spectrogram, and give them as .npy files."
        )
    return (*batch, *(1 if size == 1 else -1 for size in rest)), timed[0]
