"""Reads sound as the model's folder says: as a waveform, or as the features that its own extractor makes of one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantkit.data.files.model_folder import ModelFolder
from quantkit.data.files.preprocessor import Preprocessor, as_feeds, find_preprocessor
from quantkit.data.files.pretrained import failing_as, load_pretrained
from quantkit.data.files.sets import MAX_RATE, MIN_RATE, CalibrationSet
from quantkit.data.files.sound import DEFAULT_SECONDS, SoundReader, takes_waveform
from quantkit.data.item import Feeds, required
from quantkit.data.masks import is_mask
from quantkit.errors import DataError
from quantkit.model.signature import Port

_WAVEFORM = Port(name="waveform", shape=(None,), dtype=np.dtype(np.float32))


def folder_sound_reader(
    signal: Port, ports: Sequence[Port], settings: CalibrationSet, folder: ModelFolder
) -> SoundReader | None:
    """None if the folder says nothing of sound, or if the options leave nothing open."""
    is_waveform = takes_waveform(signal)
    is_scaled = bool(settings.normalize) or signal.dtype.kind != "f"
    found = (
        None if is_waveform and is_scaled and settings.sample_rate else find_preprocessor(folder, "feature_extractor")
    )
    if found is None or "sampling_rate" not in found.config:
        return None
    rate = found.config["sampling_rate"]
    if not (isinstance(rate, int) and MIN_RATE <= rate <= MAX_RATE):
        raise DataError(f"{found.file} has a sampling_rate of {str(rate)[:40]}. Put the model's own file there again.")
    if not is_waveform:
        return FeatureReader(found, ports, settings)
    if found.config.get("feature_size", 1) != 1:  # the model makes its features itself, from a plain waveform
        found.config["do_normalize"] = False
    taken = [] if settings.sample_rate else [f"{rate} Hz"]
    if not is_scaled:
        is_standard = found.config.get("do_normalize", found.kind == "wav2vec2")
        settings = replace(settings, normalize="standard" if is_standard else "signed")
        taken.append(f"normalize {settings.normalize}")
    masks = [port for port in required(ports) if is_mask(port.name)]
    return SoundReader(signal, masks, replace(settings, sample_rate=settings.sample_rate or rate), taken)


class FeatureReader(SoundReader):
    def __init__(self, found: Preprocessor, ports: Sequence[Port], settings: CalibrationSet) -> None:
        rate = found.config["sampling_rate"]
        if settings.sample_rate not in (None, rate):
            raise DataError(f"sample_rate is {settings.sample_rate}, and {found.file} is for {rate} Hz. Drop it.")
        self._file, self._ports = found.file, ports
        self._extractor = load_pretrained("AutoFeatureExtractor", found.file)
        self._extractor.dither = 0.0  # its noise has no seed
        longest = getattr(self._extractor, "n_samples", None)  # Whisper's drops what follows
        length = min(settings.length or longest or DEFAULT_SECONDS * rate, longest or np.inf)
        settings = replace(settings, sample_rate=rate, normalize=settings.normalize or "signed", length=int(length))
        super().__init__(_WAVEFORM, (), settings, [f"{rate} Hz", f"features by {type(self._extractor).__name__}"])

    def read(self, path: Path, index: int) -> Feeds:
        wave = super().read(path, index)[_WAVEFORM.name]
        masked = {"return_attention_mask": True} if any(is_mask(port.name) for port in required(self._ports)) else {}
        with failing_as(self._file):
            made = self._extractor(wave, sampling_rate=self.rate, return_tensors="np", **masked)
        return as_feeds(made, self._ports, self._file)
