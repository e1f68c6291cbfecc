"""Reads a text file line by line."""

from collections.abc import Generator
from pathlib import Path

from quantkit.errors import DataError

MAX_LINE = 2**24


def read_lines(path: Path) -> Generator[str, None, None]:
    not_utf8 = f"{path} is not UTF-8 text. Save it as UTF-8."
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in iter(lambda: file.readline(MAX_LINE + 1), ""):
                if len(line) > MAX_LINE:
                    raise DataError(
                        f"{path} has a line of over {MAX_LINE:,} characters. Put each sample on its own line."
                    )
                if "\0" in line:  # valid UTF-8, but no text holds it
                    raise DataError(not_utf8)
                yield line
    except UnicodeError as error:
        raise DataError(not_utf8) from error
