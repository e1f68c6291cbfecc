"""Lists a result's files in its graph, so that a later run can tell them from those that the user put there."""

import hashlib
from pathlib import Path
from typing import Any

from quantkit.files import plain_files

_KEY = "quantkit_files"
_GRAPH = Path("saved_model.pb")


def add_manifest(meta: Any, folder: Path) -> None:
    """`folder` holds all files but the graph."""
    entries = [_entry(folder, name) for name in plain_files(folder)]
    meta.collection_def[_KEY].bytes_list.value.extend([_GRAPH.name.encode(), *entries])


def has_manifest(meta: Any) -> bool:
    return _KEY in meta.collection_def


def files_written(meta: Any, folder: Path) -> frozenset[Path]:
    """Those that are still as quantkit wrote them, relative to `folder`. Without a list, those that the graph needs."""
    if not has_manifest(meta):
        assets = {Path("assets", asset.filename) for asset in meta.asset_file_def}
        return frozenset(
            name for name in plain_files(folder) if name in (_GRAPH, *assets) or name.match("variables/variables.*")
        )
    entries = set(meta.collection_def[_KEY].bytes_list.value)
    names = {entry.partition(b" ")[2] for entry in entries}
    listed = [name for name in plain_files(folder) if _spelled(name) in names]
    return frozenset([_GRAPH, *(name for name in listed if _entry(folder, name) in entries)])


def _entry(folder: Path, name: Path) -> bytes:
    with (folder / name).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode() + b" " + _spelled(name)


def _spelled(name: Path) -> bytes:
    return name.as_posix().encode(errors="surrogateescape")
