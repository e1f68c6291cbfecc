"""A flatbuffer on disk, which is how the runtime's process gets it."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from quantkit.backends.tflite.load.flatbuffer import load_program
from quantkit.backends.tflite.program import Program
from quantkit.backends.tflite.storage import MAX_INLINE_BYTES, write_program
from quantkit.errors import OutputError


class ModelFile:
    def __init__(self, path: Path, called: str) -> None:
        self.path = path.absolute()
        self._called = called

    @classmethod
    def temporary(cls, write: Callable[[Path], object], called: str = "the model") -> "ModelFile":
        """A file that lasts as long as the object."""
        with _room_needed():
            folder = tempfile.mkdtemp(prefix="quantkit-")
            made = cls(Path(folder) / "model.tflite", called)
            weakref.finalize(made, _remove, folder, os.getpid())
            write(made.path)
        return made

    @classmethod
    def of(cls, program: Program, *, scratch: bool = False) -> "ModelFile":
        """A `scratch` file streams its weights out after the tables, which takes no copy of them in memory."""
        limit = 0 if scratch else MAX_INLINE_BYTES
        return cls.temporary(lambda path: write_program(program, path, max_inline_bytes=limit))

    @cached_property
    def program(self) -> Program:
        """The file as it was read. Whoever edits it takes `load` instead."""
        return self.load()

    def load(self) -> Program:
        return load_program(self.path, self._called)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _room_needed() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write a temporary model: {error.strerror}. Set TMPDIR to a folder that has room."
        ) from error
