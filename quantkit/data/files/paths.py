"""Reads a file or a folder of samples."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from quantkit.data.files.arrays import SUFFIXES, read_arrays
from quantkit.data.item import Item, Warn
from quantkit.errors import DataError
from quantkit.model.signature import Port


def read_path(path: Path, ports: Sequence[Port], warn: Warn) -> Iterator[Item]:
    if not path.exists():
        raise DataError(f"The data {path} does not exist. Check the path.")
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.suffix.lower() in SUFFIXES:
            yield Item(value=read_arrays(file), origin=str(file), stacked=file == path)
