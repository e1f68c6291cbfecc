"""Reads a file, a folder or a calibration set, with the reader for its medium."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from quantkit.data.files.arrays import archive_labels, read_arrays
from quantkit.data.files.file_labels import file_labels
from quantkit.data.files.folder_sound import folder_sound_reader
from quantkit.data.files.listing import Medium, list_samples
from quantkit.data.files.model_folder import ModelFolder, note_on, remark_on
from quantkit.data.files.running_text import Windows
from quantkit.data.files.sets import CalibrationSet, DataPath, is_of_version_1, resolve_set
from quantkit.data.files.sound import SoundReader, is_rate, waveform_axes
from quantkit.data.files.texts import TextRow, file_holds_text, read_texts
from quantkit.data.files.tokenizer import Tokenizer, tokenizer_files
from quantkit.data.files.tokens import continues_text, takes_text, text_encoder, tokenizes_by_folder
from quantkit.data.item import FileLabel, Item, Survey, Warn, pick, required, show_ports
from quantkit.data.masks import is_mask
from quantkit.data.options import applicable_keys, choose, is_text
from quantkit.errors import DataError
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Encoding, Port

if TYPE_CHECKING:
    from quantkit.data.tabular.samples import TableSamples

DEFAULT_COUNT = 128  # of images, texts and long windows of sound; arrays were made for the purpose, so all are taken
DEFAULT_ROWS = 10_000  # of a table: they are cheap, and its rare values set the ranges
_DEFAULT_FRAMES = 2**21  # of sound in short windows: two minutes at 16 kHz
_MOST_WINDOWS = 2048
_PIXEL_MASK = "pixel_mask"  # Hugging Face's: 1 where an image is not padded
_STREAMED_SECONDS, _FEWEST_STREAMS = 180, 8


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The samples that were chosen from a path, before any is decoded."""

    path: Path
    medium: Medium
    settings: CalibrationSet
    places: Sequence[tuple[Path, int]]  # a file, and which of its texts, rows or windows
    lead: Path  # the first file chosen, which gives all images their depth
    rows: slice | None = None  # of a stack
    files: frozenset[Path] = frozenset()  # all that it was chosen from, and those that say how to read it
    applied: frozenset[str] = frozenset()  # the options that bear on these files
    streams: bool = False  # the model has state, so sound is read in long pieces, to be cut into frames
    is_scaled: bool = False  # by its own calibration set, and not by a flag that may be for other data
    remark: str = ""  # on the settings that came from the model's metadata
    labels: Mapping[Path, FileLabel] = field(default_factory=dict)
    offered: Sequence[Path] = ()  # all the files of samples, if only some of their samples were chosen
    folder: ModelFolder = field(default_factory=ModelFolder)
    windows: Sequence[TextRow] = ()  # of running text, one for each place: only tokenizing it shows where they lie
    padder: Tokenizer | None = None  # of those; it is not sent to other machines

    @property
    def stacked(self) -> bool:
        return self.medium == Medium.ARRAYS and self.lead == self.path

    def part(self, span: slice) -> "Selection":
        bare = replace(self, files=frozenset(), offered=(), padder=None)
        if self.stacked:
            return replace(bare, rows=span)
        places = self.places[span]
        labels = {file: self.labels[file] for file, _ in places if file in self.labels}
        return replace(bare, places=places, labels=labels, windows=self.windows[span])


def select(
    data: DataPath, ports: Sequence[Port], warn: Warn, *, judged: bool = False, streams: bool = False
) -> Selection:
    """Of data that is only `judged`, all is taken unless it has a count."""
    with _reading(data.path):
        path, pattern, settings = resolve_set(data)
        likely = (Medium.TEXT,) if takes_text(ports) else (Medium.IMAGES, Medium.SOUND)
        medium, files, label_tables = list_samples(path, pattern, (Medium.ARRAYS, *likely), warn)
        for file in files:
            if not file.is_file():
                raise DataError(f"{file} is a broken link, or not a plain file. Remove it.")
        is_plain_text = takes_text(ports) and files[0].suffix.lower() == ".txt"
        if medium == Medium.TEXT and not (is_plain_text or _holds_text(files[0], ports, settings, data.folder)):
            medium = Medium.TABLES
        applied = applicable_keys(medium, ports)
        _check_keys(data, medium, settings, applied)
        settings, remark = _with_metadata(data, ports, settings) if medium == Medium.IMAGES else (settings, "")
        is_running = medium == Medium.TEXT and continues_text(ports, data.folder)
        cutter = Windows(str(path), ports, settings, data.folder, warn) if is_running else None
        windows = cutter.of_any_files(files, None if judged else DEFAULT_COUNT) if cutter else []
        places, is_whole = [(file, number) for number, (file, _) in enumerate(windows)], True
        if not is_running:
            places, is_whole = _choose_places(files, medium, ports, settings, data.folder, warn, judged, streams)
        # The folders of tables are more often years or sources than classes.
        has_file_labels = (is_plain_text and not is_running) or medium not in (Medium.TEXT, Medium.TABLES)
        labels = file_labels(path, files, dict(places), label_tables, warn) if has_file_labels else {}
        side_files = [data.path.expanduser(), *(tokenizer_files(settings.tokenizer) if settings.tokenizer else [])]
        side_files += data.folder.files
        read = frozenset(file.absolute() for file in (*files, *filter(Path.is_file, (*side_files, *label_tables))))
    lead = places[0][0] if places else path
    if medium == Medium.ARRAYS:  # only reading them shows whether they need it
        applied -= {"normalize"}
    is_named = settings.normalize not in (None, "none") and "normalize" not in data.flags
    is_scaled = is_named or any(key is not None for key in (settings.scale, settings.mean, settings.deviation))
    return Selection(
        path=path,
        medium=medium,
        settings=settings,
        places=places,
        lead=lead,
        files=read,
        applied=applied,
        streams=streams,
        is_scaled=is_scaled,
        remark=remark,
        labels=labels,
        offered=() if is_whole else files,
        folder=data.folder,
        windows=[row for _, row in windows],
        padder=cutter.padder if cutter else None,
    )


def read_selection(chosen: Selection, ports: Sequence[Port], warn: Warn) -> Iterator[Item]:
    with _reading(chosen.path):
        yield from _READERS[chosen.medium](chosen, ports, warn)


def _with_metadata(data: DataPath, ports: Sequence[Port], settings: CalibrationSet) -> tuple[CalibrationSet, str]:
    from quantkit.data.files.ultralytics import with_exported

    port = _image_input(data.path, ports)
    if is_of_version_1(data) and (settings.states_scaling or port.dtype.kind == "u"):
        # Such a set could be read before the metadata was, and must keep giving the same samples.
        settings = replace(settings, fit=settings.fit or "crop")
    return with_exported(settings, port, data.metadata)


def _holds_text(table: Path, ports: Sequence[Port], settings: CalibrationSet, folder: ModelFolder) -> bool:
    return is_text(ports, settings) or (tokenizes_by_folder(ports, settings, folder) and file_holds_text(table, ports))


def _choose_places(
    files: Sequence[Path],
    medium: Medium,
    ports: Sequence[Port],
    settings: CalibrationSet,
    folder: ModelFolder,
    warn: Warn,
    judged: bool,
    streams: bool,
) -> tuple[list[tuple[Path, int]], bool]:
    """With whether those are all that the files hold."""
    default = {Medium.ARRAYS: None, Medium.TABLES: DEFAULT_ROWS}.get(medium, DEFAULT_COUNT)
    if streams:  # a draw from all over would tear them up
        default = None
    counts = [1] * len(files)
    if medium == Medium.TEXT:
        counts = [sum(1 for _ in read_texts(file, settings)) for file in files]
    elif medium == Medium.TABLES:
        counts = list(_count_table_samples(files, ports, settings))
    elif medium == Medium.SOUND:
        reader = _sound_reader(files[0], ports, settings, folder, streams)
        default = max(DEFAULT_COUNT, min(_DEFAULT_FRAMES // reader.length, _MOST_WINDOWS))
        files = [
            files[index] for index in pick(len(files), None if judged else max(settings.count or 0, _MOST_WINDOWS))
        ]
        counts = [reader.count(file) for file in files]
        if streams:
            default = max(
                _FEWEST_STREAMS, _STREAMED_SECONDS * sum(counts) // max(int(sum(map(reader.seconds, files))), 1)
            )
    starts = [0, *itertools.accumulate(counts)]
    places = []
    for index in choose(starts[-1], settings.count, None if judged else default, warn):
        file_number = bisect.bisect(starts, index) - 1
        places.append((files[file_number], index - starts[file_number]))
    return places, len(places) == starts[-1]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


def _check_keys(data: DataPath, medium: Medium, settings: CalibrationSet, applied: frozenset[str]) -> None:
    """A flag may be meant for other data of the same call, so those are checked when all is read."""
    for key, value in vars(settings).items():
        if value is not None and key not in {"files", *applied, *data.flags}:
            kind = "a model that takes strings" if medium == Medium.TEXT and key == "tokenizer" else medium
            raise DataError(f"The calibration set {data.path} has {key!r}, which does not apply to {kind}. Drop it.")


def _by_file(chosen: Selection) -> Iterator[tuple[Path, list[int]]]:
    for file, places in itertools.groupby(chosen.places, key=lambda place: place[0]):
        yield file, [index for _, index in places]


def _survey(chosen: Selection, labels_in: Callable[[Path], Iterable[object]]) -> Survey | None:
    return (lambda: itertools.chain.from_iterable(map(labels_in, chosen.offered))) if chosen.offered else None


def _array_items(chosen: Selection, ports: Sequence[Port], warn: Warn) -> Iterator[Item]:
    settings = chosen.settings
    count = settings.count if chosen.stacked else None
    survey = _survey(chosen, lambda file: [archive_labels(file)])
    for file, _ in chosen.places:
        value = read_arrays(file)
        yield Item(
            value=value,
            origin=str(file),
            settings=settings,
            stacked=chosen.stacked,
            count=count,
            part=chosen.rows,
            must_scale=chosen.is_scaled,
            file_label=chosen.labels.get(file),
            survey=survey,
        )


def _text_items(chosen: Selection, ports: Sequence[Port], warn: Warn) -> Iterator[Item]:
    encode = text_encoder(str(chosen.path), ports, chosen.settings, chosen.folder, warn, chosen.padder)
    if chosen.windows:
        yield from map(encode, chosen.windows)
        return
    survey = _survey(chosen, lambda file: (row.label for row in read_texts(file, chosen.settings, warn)))
    for file, indices in _by_file(chosen):
        wanted = set(indices)
        texts = itertools.islice(read_texts(file, chosen.settings, warn), max(wanted) + 1)
        items = (encode(row) for index, row in enumerate(texts) if index in wanted)
        yield from (replace(item, file_label=chosen.labels.get(file), survey=survey) for item in items)


def _table_items(chosen: Selection, ports: Sequence[Port], warn: Warn) -> Iterator[Item]:
    survey = _survey(chosen, lambda file: _table_samples(file, ports, chosen.settings).all_labels())
    for file, indices in _by_file(chosen):
        yield from _table_samples(file, ports, chosen.settings).items(indices, warn, survey)


def _image_items(chosen: Selection, ports: Sequence[Port], warn: Warn) -> Iterator[Item]:
    from quantkit.data.files.folder_images import folder_image_reader
    from quantkit.data.files.images import ImageReader

    port, settings = _image_input(chosen.path, ports), chosen.settings
    reader = folder_image_reader(port, settings, chosen.folder, chosen.lead)
    reader = reader or ImageReader(port, settings, chosen.lead)
    for file, _ in chosen.places:
        label, feeds = chosen.labels.get(file), reader.read(file)
        masks = {each.name: _whole_mask(each, feeds[port.name]) for each in required(ports) if each is not port}
        yield Item(
            value=feeds | masks,
            origin=str(file),
            encoding=replace(reader.encoding, note=note_on(reader.taken)),
            remark="; ".join(filter(None, (chosen.remark, remark_on(reader.taken)))),
            single=True,
            file_label=label,
        )


def _image_input(path: Path, ports: Sequence[Port]) -> Port:
    return _only_input(path, Medium.IMAGES, [port for port in required(ports) if port.name != _PIXEL_MASK])


def _whole_mask(port: Port, image: Array) -> Array:
    """An image on its own has no padding."""
    stated = port.shape[-2:] if port.shape else (None, None)
    return np.ones([1, *(size or own for size, own in zip(stated, image.shape[-2:], strict=False))], port.dtype)


def _sound_items(chosen: Selection, ports: Sequence[Port], warn: Warn) -> Iterator[Item]:
    reader = _sound_reader(chosen.path, ports, chosen.settings, chosen.folder, chosen.streams)
    masks = tuple(port.name for port in required(ports) if is_mask(port.name))
    rates = {p.name: np.full((1,) * len(p.shape or ()), reader.rate, p.dtype) for p in required(ports) if is_rate(p)}
    for file, indices in _by_file(chosen):
        label = chosen.labels.get(file)
        if label and (reader.count(file) > 1 or chosen.streams):
            warn("Labels were left out for recordings that were cut into windows, since a window may not show them.")
            label = None
        for index in indices:
            value = reader.read(file, index) | rates
            item = Item(
                value=value,
                origin=str(file),
                masks=masks,
                encoding=Encoding(note=note_on(reader.taken)),
                remark=remark_on(reader.taken),
                single=True,
                file_label=label,
            )
            yield replace(item, is_recording=True, settings=chosen.settings) if chosen.streams else item


def _count_table_samples(files: Sequence[Path], ports: Sequence[Port], settings: CalibrationSet) -> Iterator[int]:
    orders: dict[frozenset[str], tuple[Path, list[str]]] = {}
    for file in files:
        samples = _table_samples(file, ports, settings)
        first, names = orders.setdefault(frozenset(samples.names), (file, samples.names))
        if names != samples.names:
            raise DataError(
                f"{first} and {file} have their columns in different orders, and the model may take either. "
                "List the features in its order with `column=`."
            )
        yield samples.count


def _table_samples(file: Path, ports: Sequence[Port], settings: CalibrationSet) -> "TableSamples":
    from quantkit.data.tabular.samples import TableSamples, expected_of
    from quantkit.data.tabular.sources import open_file

    return TableSamples(open_file(file, expected_of(ports, settings)), ports, settings)


def _sound_reader(
    path: Path, ports: Sequence[Port], settings: CalibrationSet, folder: ModelFolder, streams: bool
) -> SoundReader:
    masks = [port for port in required(ports) if is_mask(port.name)]
    signal = _only_input(path, Medium.SOUND, [port for port in required(ports) if not (port in masks or is_rate(port))])
    if not streams:
        if settings.hop:
            raise DataError("hop is for a model that streams, and this one keeps no state. Drop it.")
        return folder_sound_reader(signal, ports, settings, folder) or SoundReader(signal, masks, settings)
    waveform_axes(signal)
    # A stream cannot be normalized as a whole, and float frames lie between -1 and 1 unless the user says otherwise.
    normalize = settings.normalize or ("signed" if signal.dtype.kind == "f" else None)
    return SoundReader(replace(signal, shape=(None,)), masks, replace(settings, length=None, normalize=normalize))


def _only_input(path: Path, medium: Medium, ports: Sequence[Port]) -> Port:
    if len(ports) != 1:
        raise DataError(
            f"{path} holds {medium}, which fill one input, and the model takes {show_ports(ports)}. "
            "Give .npz files, keyed by input name."
        )
    return ports[0]


_READERS: dict[Medium, Callable[[Selection, Sequence[Port], Warn], Iterator[Item]]] = {
    Medium.ARRAYS: _array_items,
    Medium.IMAGES: _image_items,
    Medium.SOUND: _sound_items,
    Medium.TABLES: _table_items,
    Medium.TEXT: _text_items,
}
