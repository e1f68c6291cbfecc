"""A flatbuffer on disk, which is how the runtime's process gets it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from quantkit.backends.tflite.load.flatbuffer import load_program
from quantkit.backends.tflite.program import Program
from quantkit.backends.tflite.storage import MAX_INLINE_BYTES, write_program
from quantkit.scratch import Scratch, needing_room


class ModelFile:
    def __init__(self, path: Path, called: str, scratch: Scratch | None = None) -> None:
        self.path = path.absolute()
        self.notes: Sequence[str] = ()  # for the report: where a converted model differs from its source
        self._called = called
        self._scratch = scratch
        self.unordered: frozenset[str] = frozenset()  # the signatures whose order of inputs is not the user's

    @classmethod
    def temporary(cls, write: Callable[[Path], object], called: str = "the model") -> "ModelFile":
        """A file that lasts as long as the object."""
        scratch = Scratch()
        made = cls(scratch.path / "model.tflite", called, scratch)
        with needing_room(scratch.path):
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
