"""The files that a run has read, so that no output replaces one. Whoever opens a user's file notes it here."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from quantkit.errors import OutputError

_read: ContextVar[set[Path]] = ContextVar("files read")
_outputs: ContextVar[Collection[Path]] = ContextVar("outputs to come", default=())


@contextmanager
def recording() -> Iterator[None]:
    token = _read.set(set())
    try:
        yield
    finally:
        _read.reset(token)


@contextmanager
def reserving(outputs: Collection[Path]) -> Iterator[None]:
    """Makes a run fail as soon as it reads a file that one of these will replace, and not after its long work."""
    token = _outputs.set(outputs)
    try:
        yield
    finally:
        _outputs.reset(token)


def note_read(files: Iterable[Path]) -> None:
    absolute = [file.absolute() for file in files]
    for output in _outputs.get():
        refuse_destroying(output, absolute)
    _read.get(set()).update(absolute)


def files_read() -> frozenset[Path]:
    return frozenset(_read.get())


def refuse_destroying(output: Path, sources: Iterable[Path]) -> None:
    """Files are told apart as the system does it, so that no link or other spelling hides one."""
    replaced = {_identity(path) for path in (output, *output.rglob("*"))} - {None}
    if not replaced:
        return
    for source in sorted(sources):
        if _identity(source) in replaced:
            raise OutputError(f"Writing {output} would destroy {source}, which this run reads. Choose another name.")


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
