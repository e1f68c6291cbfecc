"""Reads a file, a folder or a calibration set, with the reader for its medium."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from quantkit.data.files.arrays import read_arrays
from quantkit.data.files.listing import Medium, list_samples
from quantkit.data.files.sets import CalibrationSet, DataPath, resolve_set
from quantkit.data.files.texts import read_texts
from quantkit.data.files.tokens import takes_text, text_encoder, tokenizer_file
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


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The samples that were chosen from a path, before any is decoded."""

    path: Path
    medium: Medium
    settings: CalibrationSet
    places: Sequence[tuple[Path, int]]  # a file, and which of its texts
    lead: Path  # the first file chosen, which gives all recordings their rate
    rows: slice | None = None  # of a stack
    files: frozenset[Path] = frozenset()  # all that it was chosen from, and those that say how to read it

    @property
    def stacked(self) -> bool:
        return self.medium == Medium.ARRAYS and self.lead == self.path

    def part(self, span: slice) -> "Selection":
        bare = replace(self, files=frozenset())
        return replace(bare, rows=span) if self.stacked else replace(bare, places=self.places[span])


def select(data: DataPath, ports: Sequence[Port], warn: Warn) -> Selection:
    with _reading(data.path):
        path, pattern, settings = resolve_set(data)
        likely = (Medium.TEXT,) if takes_text(ports) else (Medium.IMAGES, Medium.SOUND)
        medium, files = list_samples(path, pattern, (Medium.ARRAYS, *likely), warn)
        _check_keys(data, medium, settings, warn)
        for file in files:
            if not file.is_file():
                raise DataError(f"{file} is a broken link, or not a plain file. Remove it.")
        counts = (_count_samples(file, medium, settings) for file in files)
        starts = [0, *itertools.accumulate(counts)]
    count = settings.count or (None if medium == Medium.ARRAYS else DEFAULT_COUNT)
    chosen = pick(starts[-1], count)
    if settings.count is None and len(chosen) < starts[-1]:
        warn(f"Took {DEFAULT_COUNT} of the {starts[-1]:,} samples in {path}. Give --count for another number.")
    places = []
    for index in chosen:
        file_number = bisect.bisect(starts, index) - 1
        places.append((files[file_number], index - starts[file_number]))
    side_files = [data.path.expanduser(), *([tokenizer_file(settings.tokenizer)] if settings.tokenizer else [])]
    read = frozenset(file.absolute() for file in (*files, *filter(Path.is_file, side_files)))
    lead = places[0][0] if places else path
    return Selection(path=path, medium=medium, settings=settings, places=places, lead=lead, files=read)


def _count_samples(file: Path, medium: Medium, settings: CalibrationSet) -> int:
    return sum(1 for _ in read_texts(file, settings.column)) if medium == Medium.TEXT else 1


def read_selection(chosen: Selection, ports: Sequence[Port], warn: Warn) -> Iterator[Item]:
    with _reading(chosen.path):
        if chosen.medium == Medium.ARRAYS:
            yield from _array_items(chosen)
        elif chosen.medium == Medium.TEXT:
            yield from _text_items(chosen, ports, warn)
        else:
            yield from _signal_items(chosen, ports, warn)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


def _check_keys(data: DataPath, medium: Medium, settings: CalibrationSet, warn: Warn) -> None:
    """A flag serves both the data to fit and the data to judge on, so one that is idle is only a warning."""
    all_keys = set(itertools.chain.from_iterable(KEYS.values()))
    for key in sorted(all_keys - set(KEYS[medium])):
        if key in data.flags:
            warn(f"--{key.replace('_', '-')} was not applied to {data.path}, which holds {medium}.")
        elif getattr(settings, key) is not None:
            raise DataError(f"The calibration set {data.path} has {key!r}, which does not apply to {medium}. Drop it.")


def _array_items(chosen: Selection) -> Iterator[Item]:
    for file, _ in chosen.places:
        arrays = read_arrays(file)
        yield Item(
            value=arrays, origin=str(file), stacked=chosen.stacked, count=chosen.settings.count, part=chosen.rows
        )


def _text_items(chosen: Selection, ports: Sequence[Port], warn: Warn) -> Iterator[Item]:
    encode = text_encoder(chosen.path, ports, chosen.settings, warn)
    for file, places in itertools.groupby(chosen.places, key=lambda place: place[0]):
        wanted = {index for _, index in places}
        texts = itertools.islice(read_texts(file, chosen.settings.column), max(wanted) + 1)
        for index, (line, text) in enumerate(texts):
            if index in wanted:
                yield Item(value=encode(text), origin=f"{file}, line {line}")


def _signal_items(chosen: Selection, ports: Sequence[Port], warn: Warn) -> Iterator[Item]:
    from quantkit.data.files.images import ImageReader
    from quantkit.data.files.sound import SoundReader

    medium = chosen.medium
    settings = chosen.settings
    needed = required(ports)
    masks = [port for port in needed if medium == Medium.SOUND and "mask" in port.name.casefold()]
    signals = [port for port in needed if port not in masks]
    if len(signals) != 1:
        raise DataError(
            f"{chosen.path} holds {medium}, which fill one input, and the model takes {show_ports(needed)}. "
            "Give .npz files, keyed by input name."
        )
    reader = (
        ImageReader(signals[0], settings) if medium == Medium.IMAGES else SoundReader(signals[0], masks, settings, warn)
    )
    if medium == Medium.SOUND and settings.sample_rate is None:
        reader.read(chosen.lead)
    for file, _ in chosen.places:
        yield Item(value=reader.read(file), origin=str(file))
