"""What a table offers, wherever it lies."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from quantkit.data.item import fold, show_names
from quantkit.errors import DataError, did_you_mean

HEAD_ROWS = 200  # that show what a column holds
MAX_COLUMNS = 2**16


class Cells(NamedTuple):
    """Some rows of some columns."""

    columns: Sequence[Any]  # Arrow's arrays
    origins: Sequence[str]  # of each row, such as "line 7 of a.csv"


class Table(Protocol):
    origin: str
    names: Sequence[str]  # all empty if it has no header
    separator: str  # empty unless it is a text file

    @property
    def height(self) -> int: ...

    def read(self, columns: Sequence[int], rows: Sequence[int] | None = None) -> Iterator[Cells]:
        """In pieces of bounded size. `rows` are in rising order, and may reach past the end."""


def head(table: Table, columns: Sequence[int]) -> list[list[Any]]:
    """The first values of each column."""
    pieces = list(table.read(columns, range(HEAD_ROWS)))
    return [[cell for piece in pieces for cell in piece.columns[at].to_pylist()] for at in range(len(columns))]


def find_column(origin: str, names: Sequence[str], wanted: int | str) -> int:
    """By its name, or its number from 1."""
    if isinstance(wanted, int):
        named = [place for place, name in enumerate(names) if name == str(wanted)]
        found = [wanted - 1] if wanted <= len(names) else named
        if named and named != found:
            raise DataError(
                f"In {origin}, {wanted} may be the column of that name, or the one at that place from 1. "
                f'Give a name as a string, "{wanted}", in Python or in a calibration set.'
            )
    else:
        found = [place for place, name in enumerate(names) if name == wanted]
        found = found or [place for place, name in enumerate(names) if fold(name) == fold(wanted)]
    if len(found) > 1:
        raise DataError(f"{origin} has two columns named {wanted!r}. Rename one.")
    if not found:
        near = did_you_mean(str(wanted), filter(None, names))
        raise DataError(f"{origin} has no column {wanted!r}. {describe_columns(names)}{near}")
    return found[0]


def describe_columns(names: Sequence[str]) -> str:
    if any(names):
        return f"Its columns are {show_names(names)}."
    return f"It has no header, so its columns go by their numbers, 1 to {len(names)}."
