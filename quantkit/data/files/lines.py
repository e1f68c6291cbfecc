"""Reads a text file line by line, or in blocks."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from quantkit.errors import DataError

MAX_LINE = 2**24


def read_lines(path: Path) -> Generator[str, None, None]:
    with reading_utf8(path), path.open(encoding="utf-8-sig") as file:
        for line in iter(lambda: file.readline(MAX_LINE + 1), ""):
            if len(line) > MAX_LINE:
                raise DataError(f"{path} has a line of over {MAX_LINE:,} characters. Put each sample on its own line.")
            yield without_nul(line)


def read_blocks(path: Path, size: int) -> Iterator[str]:
    with reading_utf8(path), path.open(encoding="utf-8-sig") as file:
        yield from map(without_nul, iter(lambda: file.read(size), ""))


@contextmanager
def reading_utf8(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def without_nul(text: str) -> str:
    if "\0" in text:  # valid UTF-8, but no text holds it
        raise UnicodeError
    return text
