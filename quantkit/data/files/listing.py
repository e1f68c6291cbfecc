"""Finds the files of samples in a folder, and counts the strays."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from quantkit.data.files.file_labels import find_label_tables
from quantkit.data.item import Warn
from quantkit.data.labels import annotated_pair, is_label_file
from quantkit.data.preview import tell
from quantkit.errors import DataError


class Medium(StrEnum):
    ARRAYS = "arrays"
    IMAGES = "images"
    SOUND = "sound"
    TEXT = "text"
    TABLES = "tables"  # the same files as text, for a model that takes none


SUFFIXES = {
    Medium.ARRAYS: (".npy", ".npz"),
    Medium.IMAGES: (
        *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
        *(".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
    ),
    Medium.SOUND: (".wav", ".flac", ".mp3", ".ogg", ".opus"),
    Medium.TEXT: (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq"),
}
MEDIA = {suffix: medium for medium, suffixes in SUFFIXES.items() for suffix in suffixes}
SIDE_FILES = frozenset({"readme", "license", "licence", "vocab", "merges"})
MAX_FILES = 5_000_000
MAX_STRAYS_OF_A_MEDIUM = 2  # more files than this of a second medium are not strays, unless they are under a tenth


class Listing(NamedTuple):
    medium: Medium
    files: list[Path]
    label_tables: list[Path]


def list_samples(path: Path, pattern: str, likely: Collection[Medium], warn: Warn) -> Listing:
    """The files in order of their names. In a mixed folder, the media that are `likely` for the model come first."""
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long
        raise DataError(f"The data {path} does not exist. Check the path.")
    if not path.is_dir():
        if not path.is_file() or path.suffix.lower() not in MEDIA:
            raise DataError(f"The data {path} is not a kind of file that quantkit reads. {_offer_suffixes()}")
        medium = MEDIA[path.suffix.lower()]
        is_one_sample = medium in (Medium.IMAGES, Medium.SOUND)
        return Listing(medium, [path], find_label_tables(path, ()) if is_one_sample else [])
    files = sorted(_matching(path, pattern) if pattern else _walk(path))
    by_medium = defaultdict(list)
    for file in files:
        own = MEDIA.get(file.suffix.lower())
        if own and not _is_stray(file.relative_to(path), own):
            by_medium[own].append(file)
    if not by_medium:
        found = f"holds no samples, only {_name_some(files)}" if files else "is empty"
        raise DataError(f"The data {path / pattern} {found}. {_offer_suffixes()}")
    media = [medium for medium in by_medium if medium in likely] or list(by_medium)
    first, *others = sorted(media, key=lambda medium: -len(by_medium[medium]))
    samples = by_medium[first]
    most_strays = max(min(MAX_STRAYS_OF_A_MEDIUM, len(samples) - 1), len(samples) // 10)
    if others and len(by_medium[others[0]]) > most_strays:
        raise DataError(
            f"The data {path} holds both {first} and {others[0]}. Move one of them away, "
            f'or choose in a calibration set, as in: files = "{path.name}/*{samples[0].suffix}"'
        )
    pair = annotated_pair([file.relative_to(path) for file in samples])
    if pair:
        raise DataError(
            f"The data {path} holds {pair[0]} and {pair[1]}: both may be samples, or the second the first one's label. "
            "Name just the samples' folders, or give files a pattern in a calibration set."
        )
    strays = sorted(set(files) - set(samples))
    label_tables = [] if first == Medium.TEXT else find_label_tables(path, strays)
    strays = [file for file in strays if file not in label_tables]
    if strays:
        noun = "file" if len(strays) == 1 else "files"
        warn(f"Skipped {len(strays)} stray {noun} beside the samples.")
        tell(f"Skipped in {path}: {_name_some(strays)}.")
    return Listing(first, samples, label_tables)


def _matching(folder: Path, pattern: str) -> list[Path]:
    try:
        return [file for file in folder.glob(pattern.replace("[", "[[]")) if not file.is_dir()]
    except ValueError as error:
        raise DataError(f"The pattern {pattern!r} is wrong: {error}.") from error


def _walk(folder: Path) -> Iterator[Path]:
    """Follows links to folders, each folder once."""
    seen = {folder.resolve()}
    waiting = [folder]
    count = 0
    while waiting:
        for entry in sorted(waiting.pop().iterdir()):
            if not entry.is_dir():
                count += 1
                yield entry
            elif not entry.name.startswith(".") and entry.resolve() not in seen:
                seen.add(entry.resolve())
                waiting.append(entry)
        if count > MAX_FILES:
            raise DataError(f"The data {folder} holds more than {MAX_FILES:,} files. Give one of its subfolders.")


def _is_stray(relative: Path, medium: Medium) -> bool:
    is_side_file = medium in (Medium.ARRAYS, Medium.TEXT) and (
        relative.stem.casefold() in SIDE_FILES or is_label_file(relative)
    )
    return is_side_file or any(part.startswith(".") and part != ".." for part in relative.parts)


def _name_some(files: Sequence[Path]) -> str:
    return ", ".join(file.name for file in files[:3]) + (" and others" if len(files) > 3 else "")


def _offer_suffixes() -> str:
    return f"Give a calibration set (.toml), or files that end in: {' '.join(MEDIA)}"
