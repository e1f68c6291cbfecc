"""Reads texts from plain lines, CSV, TSV and JSON Lines."""

import csv
import itertools
import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

from quantkit.errors import DataError, did_you_mean

Text = tuple[str, ...]  # one text, or a pair
Columns = int | str | tuple[int | str, ...] | None
TEXT_NAMES = ("text", "sentence", "content", "prompt", "review", "question", "document")
SEPARATORS = "\t,;|"
MAX_LINE = 2**24
MAX_TITLE_LINES = 50


def read_texts(path: Path, column: Columns) -> Iterator[tuple[int, Text]]:
    """Each text with its line number. Empty ones are left out."""
    wanted = _as_tuple(column)
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        texts = _json_texts(path, wanted)
    elif suffix == ".txt" and not wanted:
        texts = ((number, (line,)) for number, line in enumerate(_lines(path), 1))
    else:
        texts = _table_texts(path, wanted)
    for number, text in texts:
        stripped = tuple(part.strip() for part in text)
        if any(stripped):
            yield number, stripped


def _as_tuple(column: Columns) -> tuple[int | str, ...]:
    if column is None:
        return ()
    return column if isinstance(column, tuple) else (column,)


def _lines(path: Path) -> Generator[str, None, None]:
    not_utf8 = f"{path} is not UTF-8 text. Save it as UTF-8."
    try:
        with path.open(encoding="utf-8-sig") as file:
            while line := file.readline(MAX_LINE + 1):
                if len(line) > MAX_LINE:
                    raise DataError(
                        f"{path} has a line of over {MAX_LINE:,} characters. Put each text on its own line."
                    )
                if "\0" in line:  # valid UTF-8, but no text holds it
                    raise DataError(not_utf8)
                yield line
    except UnicodeError as error:
        raise DataError(not_utf8) from error


def _json_texts(path: Path, wanted: Sequence[int | str]) -> Iterator[tuple[int, Text]]:
    keys: list[str] = []
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{where} is not valid JSON ({error}). Put one object on each line.") from error
        if isinstance(record, str):
            yield number, (record,)
            continue
        if not isinstance(record, dict):
            raise DataError(f"{where} is not a JSON object or string. Put one on each line, with no array around them.")
        names = list(record)
        values = list(record.values())
        places = _places(names, keys or wanted, where)
        if places is None:
            raise _no_column(where, names, keys or wanted)
        keys = [names[place] for place in places]
        text = tuple("" if values[place] is None else values[place] for place in places)
        if not all(isinstance(part, str) for part in text):
            raise DataError(f"{where}: {' or '.join(map(repr, keys))} is not a string. Choose another with --column.")
        yield number, tuple(map(str, text))


def _table_texts(path: Path, wanted: Sequence[int | str]) -> Iterator[tuple[int, Text]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    skip, separator, width, places = _find_header(path, wanted)
    quoted = separator != "\t" or _tabs_are_quoted(path, skip)
    lines = itertools.islice(_lines(path), skip, None)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=width > 1, strict=True)
    # A row may leave out its last cells, but in a table of several columns a lone cell is no row.
    fewest_cells = max(max(places) + 1, min(width, 2))
    try:
        for cells in rows:
            number = skip + rows.line_num
            if not _filled(cells):
                continue
            if width == 1:  # a lone column needs no quotes around its commas
                cells = [separator.join(cells)]
            if len(cells) < fewest_cells or _filled(cells[width:]):
                raise DataError(
                    f"{path}, line {number} does not have the first row's {width} cells, but {len(cells)}. "
                    f"Put quotes around a text that holds {separator!r}, and remove lines that are not rows."
                )
            yield number, tuple(cells[place] for place in places)
    except csv.Error as error:
        raise DataError(f"{path}, line {skip + rows.line_num}: {error}. Check the quotes up to there.") from error


def _find_header(path: Path, wanted: Sequence[int | str]) -> tuple[int, str, int, list[int]]:
    """The lines to skip, the separator, the number of columns, and the places of the wanted ones."""
    with closing(_lines(path)) as lines:
        top = list(itertools.islice(lines, MAX_TITLE_LINES))
    headless = len(wanted) > 0 and all(isinstance(column, int) for column in wanted)
    separators = "," if path.suffix.lower() == ".csv" else "\t"
    if not headless:
        separators += SEPARATORS
    first: list[str] = []
    widest = dict.fromkeys(separators, 0)
    for number, line in enumerate(top, 1):
        if not line.strip():
            continue
        splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in separators}
        first = first or max(splits.values(), key=len)
        for separator, cells in splits.items():
            # Below a line of as many cells, a cell that says "review" is data and no heading.
            is_row = 1 < _filled(cells) <= widest[separator]
            widest[separator] = max(widest[separator], _filled(cells))
            if is_row and not wanted:
                continue
            places = _places(cells, wanted, f"{path}, line {number}")
            if places is not None:
                skip = number - 1 if headless else number
                return skip, separator, len(cells), places
        if headless:
            break
    raise _no_column(str(path), first, wanted)


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _tabs_are_quoted(path: Path, skip: int) -> bool:
    """Spreadsheets quote a TSV file's cells. Data sets such as GLUE do not, and their quotes are part of the text."""
    try:
        with closing(_lines(path)) as lines:
            rows = csv.reader(itertools.islice(lines, skip, None), delimiter="\t", skipinitialspace=True, strict=True)
            cells = itertools.chain.from_iterable(rows)
            return not any("\t" in cell and "\n" in cell for cell in cells)
    except csv.Error:
        return False


def _places(names: Sequence[str], wanted: Sequence[int | str], where: str) -> list[int] | None:
    folded = [_fold(name) for name in names]
    if not wanted:
        wanted = [name for name in folded if name in TEXT_NAMES]
        if len(set(wanted)) > 1:
            raise DataError(f"{where} has several columns of text: {', '.join(wanted)}. Choose with --column.")
    places = []
    for column in wanted:
        if isinstance(column, int):
            found = [column - 1] if column <= len(names) else []
        else:
            found = [index for index, name in enumerate(folded) if name == _fold(column)]
        if len(found) > 1:
            raise DataError(f"{where} has two columns named {column!r}. Rename one.")
        places += found
    return places if wanted and len(places) == len(wanted) else None


def _fold(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _no_column(where: str, names: Sequence[str], wanted: Sequence[int | str]) -> DataError:
    if not names:
        return DataError(f"{where} is empty. Give some samples.")
    asked = " and ".join(map(repr, wanted)) or f"named {' or '.join(TEXT_NAMES[:2])}"
    shown = [name[:40] for name in names[:12]]
    near = did_you_mean(str(wanted[0]), shown) if wanted else ""
    return DataError(
        f"{where} has no column {asked}. It starts with {shown}.{near} "
        "Name the text's column with --column, or give its number if there is no header."
    )
