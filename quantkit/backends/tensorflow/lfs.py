"""Refuses a model whose files are still Git LFS pointers."""

from pathlib import Path

from quantkit.backends.tensorflow.library import failing_as
from quantkit.errors import ModelError

_LFS_MARK = b"version https://git-lfs"


def refuse_pointers(path: Path) -> None:
    """A clone without Git LFS has small text files in place of the large ones."""
    files = [*path.glob("saved_model.pb"), *path.glob("variables/*")] if path.is_dir() else [path]
    for file in files:
        with failing_as(f"Cannot read {file}", "Check the path."), file.open("rb") as content:
            if content.read(len(_LFS_MARK)) == _LFS_MARK:
                raise ModelError(f"{file} is a Git LFS pointer, not the model. Fetch it with `git lfs pull`.")
