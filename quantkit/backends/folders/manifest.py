"""Lists the files of a result's folder, so that a later run can tell them from those that the user put there."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import msgspec

from quantkit.files import plain_files

NAME = Path("quantkit_files.json")


class _Manifest(msgspec.Struct):
    version: Literal[1]
    graphs: list[str]  # with their weights. They have no hash, so that a new graph alone replaces an old one.
    side_files: dict[str, str]  # the SHA-256 of each


def write_manifest(folder: Path, side_files: Collection[Path]) -> None:
    graphs = [name.as_posix() for name in plain_files(folder) if name not in side_files]
    hashes = {name.as_posix(): _hash(folder / name) for name in sorted(side_files)}
    content = msgspec.json.encode(_Manifest(version=1, graphs=graphs, side_files=hashes))
    (folder / NAME).write_bytes(msgspec.json.format(content) + b"\n")


def earlier_files(folder: Path) -> frozenset[Path]:
    """Those that quantkit wrote, without any side file that the user has changed since."""
    try:
        manifest = msgspec.json.decode((folder / NAME).read_bytes(), type=_Manifest)
        listed = (name for name in plain_files(folder) if name.as_posix() in manifest.side_files)
        unchanged = [name for name in listed if _hash(folder / name) == manifest.side_files[name.as_posix()]]
    except (OSError, msgspec.DecodeError):
        return frozenset()
    return frozenset([NAME, *unchanged, *(name for name in plain_files(folder) if name.as_posix() in manifest.graphs)])


def _hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
