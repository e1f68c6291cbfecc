"""Reads a file, a folder or a calibration set, with the reader for its medium."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from quantkit.data.files.arrays import read_arrays
from quantkit.data.files.listing import Medium, list_samples
from quantkit.data.files.sets import CalibrationSet, DataPath, resolve_set
from quantkit.data.files.texts import read_texts
from quantkit.data.files.tokens import takes_text, text_encoder
from quantkit.data.item import Item, Warn, pick, required, show_ports
from quantkit.errors import DataError
from quantkit.model.signature import Port

DEFAULT_COUNT = 128  # of images, texts and recordings; arrays were made for the purpose, so all are taken
KEYS = {
    Medium.ARRAYS: (),
    Medium.IMAGES: (
        *("normalize", "scale", "mean", "deviation"),
        *("size", "resize", "fit", "interpolation", "channels", "layout"),
    ),
    Medium.SOUND: ("normalize", "sample_rate", "length"),
    Medium.TEXT: ("tokenizer", "column", "length"),
}


def read_path(data: DataPath, ports: Sequence[Port], warn: Warn) -> Iterator[Item]:
    try:
        path, pattern, settings = resolve_set(data)
        likely = (Medium.TEXT,) if takes_text(ports) else (Medium.IMAGES, Medium.SOUND)
        medium, files = list_samples(path, pattern, (Medium.ARRAYS, *likely), warn)
        _check_keys(data, medium, settings, warn)
        if special := next((file for file in files if not file.is_file()), None):
            raise DataError(f"{special} is a broken link, or not a plain file. Remove it.")
        if medium == Medium.ARRAYS:
            yield from _array_items(files, files == [path], settings)
        elif medium == Medium.TEXT:
            yield from _text_items(path, files, ports, settings, warn)
        else:
            yield from _signal_items(path, files, medium, ports, settings, warn)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or data.path}: {error.strerror or error}.") from error


def _check_keys(data: DataPath, medium: Medium, settings: CalibrationSet, warn: Warn) -> None:
    """A flag serves both the data to fit and the data to judge on, so one that is idle is only a warning."""
    for key in sorted({key for keys in KEYS.values() for key in keys} - set(KEYS[medium])):
        if key in data.flags:
            warn(f"--{key.replace('_', '-')} was not applied to {data.path}, which holds {medium}.")
        elif getattr(settings, key) is not None:
            raise DataError(f"The calibration set {data.path} has {key!r}, which does not apply to {medium}. Drop it.")


def _array_items(files: Sequence[Path], stacked: bool, settings: CalibrationSet) -> Iterator[Item]:
    for index in pick(len(files), settings.count):
        yield Item(value=read_arrays(files[index]), origin=str(files[index]), stacked=stacked, count=settings.count)


def _text_items(
    path: Path, files: Sequence[Path], ports: Sequence[Port], settings: CalibrationSet, warn: Warn
) -> Iterator[Item]:
    encode = text_encoder(path, ports, settings, warn)
    total = sum(1 for file in files for _ in read_texts(file, settings.column))
    chosen = set(_choose(path, total, settings, warn))
    texts = ((file, *numbered) for file in files for numbered in read_texts(file, settings.column))
    for index, (file, line, text) in enumerate(texts):
        if index in chosen:
            yield Item(value=encode(text), origin=f"{file}, line {line}")


def _signal_items(
    path: Path, files: Sequence[Path], medium: Medium, ports: Sequence[Port], settings: CalibrationSet, warn: Warn
) -> Iterator[Item]:
    from quantkit.data.files.images import ImageReader
    from quantkit.data.files.sound import SoundReader

    needed = required(ports)
    masks = [port for port in needed if medium == Medium.SOUND and "mask" in port.name.casefold()]
    signals = [port for port in needed if port not in masks]
    if len(signals) != 1:
        raise DataError(
            f"{path} holds {medium}, which fill one input, and the model takes {show_ports(needed)}. "
            "Give .npz files, keyed by input name."
        )
    reader = (
        ImageReader(signals[0], settings) if medium == Medium.IMAGES else SoundReader(signals[0], masks, settings, warn)
    )
    for index in _choose(path, len(files), settings, warn):
        yield Item(value=reader.read(files[index]), origin=str(files[index]))


def _choose(path: Path, total: int, settings: CalibrationSet, warn: Warn) -> Sequence[int]:
    if settings.count is None and total > DEFAULT_COUNT:
        warn(f"Took {DEFAULT_COUNT} of the {total:,} samples in {path}. Give --count for another number.")
    return pick(total, settings.count or DEFAULT_COUNT)
