"""Temporary folders. They go when the call that made them ends, however it ends, and a full one is a clear error."""

import errno
import os
import shutil
import signal
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar, cast

from quantkit.errors import OutputError

ENDING_SIGNALS = tuple(number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP"))
_NO_ROOM = tuple(map(os.strerror, (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)))
_Made = TypeVar("_Made")

_of_this_call: ContextVar[list[Path]] = ContextVar("scratch folders")
_shared_in_this_call: ContextVar[dict[object, object]] = ContextVar("made once")
_of_all_threads: dict[Path, int] = {}  # with the process that made each, which a forked one is not


class Scratch:
    """A folder that lasts as long as this object, and no longer than the `cleaning_up` in which it was made."""

    def __init__(self, parent: Path | None = None, prefix: str = "quantkit-") -> None:
        # Named before it is made, so that no signal finds a folder that is not listed.
        self.path = (parent or _temp_folder()).absolute() / f"{prefix}{uuid.uuid4().hex[:16]}"
        _of_this_call.get([]).append(self.path)
        _of_all_threads[self.path] = os.getpid()
        self.remove = weakref.finalize(self, _remove, self.path)
        with nullcontext() if parent else needing_room():
            self.path.mkdir(mode=0o700)


def for_this_call(make: Callable[[], _Made]) -> _Made:
    """What `make` gives, made once within a `cleaning_up`. So it may hold a `Scratch` that serves the whole call."""
    shared = _shared_in_this_call.get({})
    if make not in shared:
        shared[make] = make()
    return cast(_Made, shared[make])


@contextmanager
def scratch_folder() -> Iterator[Path]:
    scratch = Scratch()
    try:
        with needing_room(scratch.path):
            yield scratch.path
    finally:
        scratch.remove()


@contextmanager
def needing_room(folder: Path | None = None) -> Iterator[None]:
    """Names a full disk as the cause of a failure. A runtime that writes to `folder` need not admit to it."""
    try:
        yield
    except OutputError:
        raise
    except Exception as error:
        cause = _lack_of_room(error) or (folder and _probe(folder))
        if cause:
            raise OutputError(
                f"Cannot write temporary files to {_temp_folder()}: {cause}. Set TMPDIR to a folder that has room."
            ) from error
        raise


@contextmanager
def cleaning_up() -> Iterator[None]:
    """Removes the folders that are made within. A signal that would end the process at once still ends it, after."""
    owner, received, made = os.getpid(), list[int](), list[Path]()
    in_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in ENDING_SIGNALS if in_main and signal.getsignal(number) is signal.SIG_DFL]
    working = True

    def unwind(number: int, _: object) -> None:
        if os.getpid() != owner:  # forked by a data loader, which inherits the handler
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        received.append(number)
        if working:
            raise SystemExit(128 + number)

    token, shared = _of_this_call.set(made), _shared_in_this_call.set({})
    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        working = False
        _of_this_call.reset(token)
        _shared_in_this_call.reset(shared)
        for path in list(_of_all_threads) if received else made:
            _remove(path)
        for number in taken:
            if signal.getsignal(number) is unwind:
                signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _remove(path: Path) -> None:
    if _of_all_threads.get(path) == os.getpid():
        shutil.rmtree(path, ignore_errors=True)
        if not path.exists():  # Windows keeps a mapped file, so there is a second try
            _of_all_threads.pop(path, None)


def _temp_folder() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError as error:  # each candidate is full or read-only
        raise OutputError(f"{error.strerror}. Set TMPDIR to a folder that has room.") from error


def _lack_of_room(error: BaseException | None) -> str | None:
    """By the system's words, since native libraries and child processes hand on no number."""
    while error is not None:
        for words in _NO_ROOM:
            if words in str(error):
                return words
        error = error.__cause__
    return None


def _probe(folder: Path) -> str | None:
    """Whether the files in `folder`, which are of no more use, can still grow."""
    for path in [folder / "probe", *filter(Path.is_file, folder.rglob("*"))]:
        try:
            with path.open("ab") as file:
                file.write(b"\0")
        except OSError as error:
            if error.strerror in _NO_ROOM:
                return error.strerror
    return None
