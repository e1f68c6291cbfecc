"""Writes a result beside its place, and puts it there in one step. At any moment the old or the new one is whole."""

import ctypes
import errno
import filecmp
import gc
import mmap
import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from quantkit.errors import OutputError
from quantkit.scratch import Scratch, cleaning_up
from quantkit.sources import refuse_destroying

_DIGITS = 16
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # of Linux's renameat2


def weights_name(path: Path, digest: str) -> str:
    """New weights get a new name, so the old graph keeps its own until the new graph takes its place."""
    return f"{path.name}.{digest[:_DIGITS]}.data"


def plain_files(folder: Path) -> list[Path]:
    """At any depth and without links, relative to the folder."""
    return sorted(file.relative_to(folder) for file in folder.rglob("*") if file.is_file() and not file.is_symlink())


def check_writable(path: Path, earlier: Collection[Path] | None = None) -> None:
    """Fails now, before long work, if `path` could not be written later."""
    with _staging_folder(path):
        _refuse_foreign(path, earlier)


@contextmanager
def replacing(path: Path, sources: Collection[Path] = (), earlier: Collection[Path] | None = None) -> Iterator[Path]:
    """Yields a path of the same name to write a file or a folder to, and moves it to `path` on success.

    Weights that are written next to the yielded path move too. None of the `sources` is replaced. For a result that is
    a folder, `earlier` has the files in it that quantkit wrote, as relative paths: all others stay.
    """
    with _staging_folder(path) as folder:
        _refuse_foreign(path, earlier)
        refuse_destroying(path, sources)
        staged = folder / path.name
        yield staged
        _flush(folder)
        if path.exists():
            gc.collect()  # a graph that an earlier call dropped may hold it open, and then Windows refuses
        if staged.is_dir():
            _replace_folder(staged, path, earlier or ())
        else:
            _replace_file(staged, path, sources)


@contextmanager
def replacing_together(paths: Sequence[Path], sources: Collection[Path]) -> Iterator[list[Path]]:
    """The same for files of fixed names in one folder. All are on disk before the first moves, in this order.

    No system renames two files in one step, so the caller orders the moves, and may name a path twice, such that each
    leaves a whole result. If a move fails or is interrupted, the earlier ones are taken back.
    """
    with _staging_folder(paths[-1]) as folder:
        for path in paths:
            _refuse_foreign(path, None)
            refuse_destroying(path, sources)
        staged = [folder / f"{step}.new" for step in range(len(paths))]
        yield staged
        _flush(folder)
        moves = [(file, path, file.with_suffix(".old")) for file, path in zip(staged, paths, strict=True)]
        try:
            for file, path, old in moves:
                if path.exists() and file is not staged[-1]:
                    shutil.copy2(path, old)
                file.replace(path)
        finally:
            for file, path, old in reversed(moves):
                if staged[-1].exists() and not file.exists():
                    old.replace(path) if old.exists() else path.unlink()


def _flush(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb+") as written:
            os.fsync(written.fileno())


@contextmanager
def _staging_folder(path: Path) -> Iterator[Path]:
    try:
        with cleaning_up():
            scratch = Scratch(path.parent, ".quantkit-")
            yield scratch.path
    except OSError as error:
        raise OutputError(
            f"Cannot write {path}: {error.strerror or error}. Choose a writable folder that exists and has room."
        ) from error


def _refuse_foreign(path: Path, earlier: Collection[Path] | None) -> None:
    if path.is_dir():
        if earlier is None or (not earlier and any(path.iterdir())):
            raise OutputError(f"Cannot write {path}: it is a folder that holds no earlier result. Choose another name.")
    elif path.exists() and not path.is_file():
        raise OutputError(f"Cannot write {path}: it is a device or a pipe. Name a file.")


def _replace_file(staged: Path, path: Path, sources: Collection[Path]) -> None:
    incoming = {file: path.with_name(file.name) for file in staged.parent.iterdir() if file != staged}
    for file, place in incoming.items():
        _refuse_other_content(file, place, path)
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{{_DIGITS}}}\.data")
    outgoing = [file for file in _beside(path) if pattern.fullmatch(file.name) and _mentions(path, file)]
    for weights in outgoing:
        refuse_destroying(weights, sources)
    try:
        for file, place in incoming.items():
            file.replace(place)
        staged.replace(path)
    finally:
        # Whichever graph is there now, the weights of the other go, unless the user keeps a copy of that graph.
        for weights in (*outgoing, *incoming.values()):
            graphs = (file for file in _beside(path) if file.suffix.lower() == path.suffix.lower())
            with suppress(OSError):
                if not any(_mentions(graph, weights) for graph in (path, *graphs)):
                    weights.unlink()


def _beside(path: Path) -> list[Path]:
    return list(path.parent.glob("*"))


def _mentions(graph: Path, weights: Path) -> bool:
    if not graph.is_file() or not graph.stat().st_size:
        return False
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(os.fsencode(weights.name)) >= 0


def _replace_folder(staged: Path, path: Path, earlier: Collection[Path]) -> None:
    if path.is_symlink() or path.is_file():  # what a link leads to stays, as it does for a file
        _exchange(staged, path)
        return
    if not earlier:
        with suppress(FileNotFoundError):
            path.rmdir()
        staged.rename(path)
        return
    names = {file.relative_to(staged) for file in staged.rglob("*") if file.is_file()}
    for name in names.difference(earlier):
        _refuse_other_content(staged / name, path / name, path)
    changed = {name for name in names if not _same_content(staged / name, path / name)}
    if len(changed) <= 1 and changed.issubset(earlier) and names.issuperset(earlier):
        for name in changed:  # as a rule just the graph, and one file can be replaced on any system
            (staged / name).replace(path / name)
        return
    _link_other_files(path, staged, earlier)
    _exchange(staged, path)


def _link_other_files(path: Path, staged: Path, earlier: Collection[Path]) -> None:
    """What the user added to the earlier result is in both folders while they change places."""
    for entry in sorted(path.rglob("*")):
        name = entry.relative_to(path)
        if entry.is_dir() and not entry.is_symlink():
            os.listdir(entry)  # noqa: PTH208 - rglob passes over a folder that it may not read, and this raises
            (staged / name).mkdir(exist_ok=True)
        elif name not in earlier and not (staged / name).is_file():
            os.link(entry, staged / name, follow_symlinks=False)


def _exchange(staged: Path, path: Path) -> None:
    """Two renames would leave a moment with no result at all. Python has no call for this."""
    try:
        rename = ctypes.CDLL(None, use_errno=True).renameat2
    except (AttributeError, TypeError):  # not Linux
        cause = errno.ENOSYS
    else:
        if rename(_AT_FDCWD, os.fsencode(staged), _AT_FDCWD, os.fsencode(path), _RENAME_EXCHANGE) == 0:
            return
        cause = ctypes.get_errno()
    raise OutputError(
        f"Cannot replace the folder {path} in one step here ({os.strerror(cause)}). Remove it, or choose another name."
    )


def _refuse_other_content(file: Path, place: Path, path: Path) -> None:
    if os.path.lexists(place) and not _same_content(file, place):
        raise OutputError(
            f"Writing {path} would destroy {place}, which quantkit did not write. Move it, or choose another name."
        )


def _same_content(file: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(file, other, shallow=False)
