"""Writes results beside their place and then renames them, so that a failure damages nothing."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantkit.errors import OutputError


def check_writable(path: Path) -> None:
    """Fails now, before long work, if `path` could not be written later."""
    with _staging_folder(path):
        _refuse_foreign_folder(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path of the same name to write a file or a folder to, and moves it to `path` on success.

    Files written next to the yielded path, such as external weights, move too, before the main one.
    """
    with _staging_folder(path) as folder:
        _refuse_foreign_folder(path)
        staged = folder / "new" / path.name
        staged.parent.mkdir()
        yield staged
        for file in staged.parent.rglob("*"):
            if file.is_file():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        for companion in sorted(set(staged.parent.iterdir()) - {staged}):
            companion.replace(path.with_name(companion.name))
        if staged.is_dir() and path.exists():
            _swap_folder(staged, path, aside=folder / "old")
        else:
            staged.replace(path)


@contextmanager
def _staging_folder(path: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=".quantkit-", dir=path.parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise OutputError(
            f"Cannot write {path}: {error.strerror or error}. Choose a writable folder that exists and has room."
        ) from error


def _refuse_foreign_folder(path: Path) -> None:
    replaceable = path.suffix.lower() == ".savedmodel"
    if path.is_dir() and not (replaceable and ((path / "saved_model.pb").exists() or not any(path.iterdir()))):
        raise OutputError(f"Cannot write {path}: it is a folder that holds no earlier result. Choose another name.")


def _swap_folder(staged: Path, path: Path, aside: Path) -> None:
    path.rename(aside)
    try:
        staged.rename(path)
    except BaseException:
        aside.rename(path)
        raise
