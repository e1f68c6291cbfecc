"""Finds the separator and the header of a CSV file, and the title lines above it."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from quantkit.data.files.lines import read_lines
from quantkit.data.item import fold, show_names
from quantkit.data.tabular.numbers import is_number, is_word
from quantkit.data.tabular.records import NO_SEPARATOR, Dialect, Record
from quantkit.data.tabular.table import HEAD_ROWS, MAX_COLUMNS
from quantkit.errors import DataError

SEPARATORS = "\t;|,"  # the comma is last, since it also stands in numbers
MAX_TITLE_LINES = 50
_HEAD_CHARACTERS = 2**20


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What the model and the user say about a table."""

    names: Collection[str] = ()  # folded; a row that holds one is the header
    likely_names: Collection[str] = ()  # the same, unless a full row stands above it
    header: bool | None = None
    numbers: bool = False  # its cells are numbers, not texts
    lone: bool = False  # the model may take a single column


@dataclass(frozen=True, kw_only=True)
class Layout:
    dialect: Dialect
    names: list[str]
    start: int  # the first line below the header
    numeric: Sequence[int]  # the columns that mostly hold numbers


def find_layout(path: Path, expected: Expected) -> Layout:
    lines = _top_lines(path)
    if not lines:
        raise DataError(f"{path} is empty. Give some samples.")
    dialect, width = _find_dialect(path, lines, expected)
    if width > MAX_COLUMNS:
        raise DataError(f"{path} has over {MAX_COLUMNS:,} columns. Save its rows as .npy.")
    records = [record for record in _records(dialect, lines) if record.width - record.spare <= width]
    rows = dialect.cells(records, width)
    lower = rows[len(rows) // 2 :]
    numeric = [at for at in range(width) if _mostly_numbers([row[at] for row in lower])]
    header, first = _find_header(rows, numeric, expected)
    if header is None and expected.header is None and expected.numbers:
        _refuse_numbers_as_names(path, rows[first:])
    names = [""] * width if header is None else rows[header]
    names[0] = names[0].removeprefix("# ")  # as np.savetxt writes it
    if header is None:
        # A longer line above the first row may be a row too, so it is kept for the check of widths.
        start = records[first - 1].line + 1 if first else lines[0][0]
    else:
        start = records[first - 1].line + records[first - 1].text.count("\n") + 1
    return Layout(dialect=dialect, names=names, start=start, numeric=numeric)


def _top_lines(path: Path) -> list[tuple[int, str]]:
    top: list[tuple[int, str]] = []
    size = 0
    with closing(read_lines(path)) as lines:
        for number, line in enumerate(lines, 1):
            if len(top) >= HEAD_ROWS or (size > _HEAD_CHARACTERS and len(top) > 8):
                break
            if line.strip() and (top or not line.casefold().startswith("sep=")):  # Excel's line for the separator
                top.append((number, line))
                size += len(line)
    return top


def _records(dialect: Dialect, lines: Sequence[tuple[int, str]]) -> list[Record]:
    """Up to the first fault in the quotes, which may be the end of these lines or a wrong separator."""
    records: list[Record] = []
    with suppress(DataError):
        for record in dialect.records(lines, ""):
            records.append(record)
    return records


def _find_dialect(path: Path, lines: Sequence[tuple[int, str]], expected: Expected) -> tuple[Dialect, int]:
    """The separator that gives most rows one width, unless only another sets a known name apart."""
    separators = SEPARATORS + " " if expected.numbers and path.suffix.lower() == ".txt" else SEPARATORS
    dialects = [Dialect(separator) for separator in separators]
    if any("\t" in line for _, line in lines) and not _tabs_are_quoted(path):
        dialects[0] = Dialect("\t", quoted=False)
    dialects.append(Dialect(NO_SEPARATOR))
    records = {dialect: _records(dialect, lines) for dialect in dialects}
    usual = {dialect: _usual_width(found) for dialect, found in records.items()}
    best = max(dialects, key=lambda dialect: usual[dialect][0] if usual[dialect][1] > 1 else 0)
    rows, width = usual[best]
    if width == 1 or 2 * rows < len(records[best]) - min(MAX_TITLE_LINES, 2 * rows):
        best, width = dialects[-1], 1
    known = set() if expected.header is False else {*expected.names, *expected.likely_names}
    named = list(_named_records(records, known))
    if any(dialect is best and record.width == width for dialect, record in named) or not (named or expected.lone):
        return best, width
    if named:
        dialect, record = min(named, key=lambda found: found[1].line)
        return dialect, record.width
    # Below a lone heading, 1,5 is one number.
    is_lone = best.separator == "," and records[best][0].width == 1 and all(is_number(line) for _, line in lines[1:])
    return (dialects[-1], 1) if is_lone else (best, width)


def _usual_width(records: Sequence[Record]) -> tuple[int, int]:
    """How many rows have it, and the width. Title lines are narrow, so a tie goes to the wider."""
    widths = Counter(record.width for record in records)
    wide = [(rows, width) for width, rows in widths.items() if width > 1 and width >= records[-1].width - 1]
    is_table = bool(wide) and any(record.width > 1 for record in records[-2:])
    return max(wide) if is_table else (widths[1], 1)


def _named_records(records: dict[Dialect, list[Record]], known: Collection[str]) -> Iterator[tuple[Dialect, Record]]:
    for dialect, found in records.items():
        for record in found[:MAX_TITLE_LINES] if known else ():
            is_split = record.width > 1 or dialect.separator == NO_SEPARATOR
            if is_split and any(fold(cell) in known for cell in record.text.split(dialect.separator)):
                yield dialect, record


def _tabs_are_quoted(path: Path) -> bool:
    """Spreadsheets quote a TSV file's cells. Data sets such as GLUE do not, and their quotes are part of the text."""
    with closing(read_lines(path)) as lines:
        try:
            texts = (record.text for record in Dialect("\t").records(enumerate(lines, 1), "") if "\n" in record.text)
            cells = itertools.chain.from_iterable(text.split('"')[1::2] for text in texts)
            return not any("\t" in cell and "\n" in cell for cell in cells)
        except DataError:
            return False


def _mostly_numbers(cells: Sequence[str]) -> bool:
    return sum(map(is_number, cells)) > sum(map(is_word, cells))


def _find_header(rows: Sequence[list[str]], numeric: Sequence[int], expected: Expected) -> tuple[int | None, int]:
    """The header's row, if there is one, and the first row of data."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = sorted(filled)[len(filled) // 2] if filled else 0
    top = range(min(len(rows), MAX_TITLE_LINES))
    least = min(usual, max(2, (3 * usual + 3) // 4))
    full = [at for at in top if filled[at] >= least or _has_only_numbers(rows[at])] or [0]
    if expected.header is False or not rows:
        return None, full[0]
    header = next((at for at in top if any(fold(cell) in expected.names for cell in rows[at])), None)
    if header is None:
        likely = (at for at in top if any(fold(cell) in expected.likely_names for cell in rows[at]))
        candidates = [at for at in likely if at <= full[0] or len(rows[at]) == 1 or _has_words(rows[at], numeric)]
        header = max(candidates, key=filled.__getitem__, default=None)
    if header is None:
        header = full[0]
        if numeric and not expected.header and not _is_heading(rows[header : header + 2], numeric):
            return None, header
    first = header + 1
    while expected.numbers and first < len(rows) and _has_words(rows[first], numeric):
        if any(map(is_number, rows[first])):
            break
        # Of several rows of headings, as groups above names or units below them, the names are all different.
        if len(set(rows[first]) - {""}) > len(set(rows[header]) - {""}):
            header = first
        first += 1
    return header, first


def _has_only_numbers(row: Sequence[str]) -> bool:
    """Such a row is no title, whatever gaps it has."""
    return sum(map(is_number, row)) > 1 and not any(map(is_word, row))


def _has_words(row: Sequence[str], numeric: Sequence[int]) -> bool:
    return any(is_word(row[at]) for at in numeric)


def _is_heading(rows: Sequence[list[str]], numeric: Sequence[int]) -> bool:
    """Whether the first row has words above numbers, or counts from 0 as pandas names its columns."""
    numbers = [cell for cell in rows[0] if is_number(cell)]
    in_order = sorted(set(numbers), key=lambda cell: (len(cell), cell))
    if 2 * len(numbers) > len(rows[0]) and numbers not in (in_order, in_order[::-1]):
        return False  # years as names are sorted, so this is a row with a faulty cell
    counts = bool(numbers) and numbers == [str(number) for number in range(len(numbers))]
    has_fractions = not all(re.fullmatch(r"-?\d+", rows[-1][at]) for at in numeric)
    return _has_words(rows[0], numeric) or (counts and (has_fractions or len(numbers) > 3))


def _refuse_numbers_as_names(path: Path, rows: Sequence[list[str]]) -> None:
    """Years or wavelengths as names rise from column to column, and lie far from the values below them."""
    try:
        first, *others = [[float(cell.replace(",", ".")) for cell in row if cell] for row in rows]
    except ValueError:
        return
    values = list(itertools.chain.from_iterable(others))
    if len(first) < 3 or len(others) < 4 or first != sorted(set(first)):
        return
    span = max(values) - min(values)
    if first[-1] > max(values) + span:
        raise DataError(
            f"The first row of {path}, {show_names(rows[0], 4)}, may be names or a sample far from all others. "
            "Say which with header = true or false in a calibration set."
        )
