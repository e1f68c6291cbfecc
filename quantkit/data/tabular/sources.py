"""Opens a table: a CSV, Parquet or JSON Lines file, a DataFrame, columns by name, or records."""

import bisect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from quantkit.data.files.lines import read_lines
from quantkit.data.tabular.arrow import json, pa, parquet
from quantkit.data.tabular.layout import Expected, find_layout
from quantkit.data.tabular.numbers import is_word
from quantkit.data.tabular.records import Record
from quantkit.data.tabular.table import Cells, Table
from quantkit.errors import DataError

MAX_JSON_BYTES = 2**30
_PIECE_ROWS = 4096
_PIECE_CHARACTERS = 2**24
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)


def open_file(path: Path, expected: Expected) -> Table:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return _Parquet(path)
    if suffix not in (".jsonl", ".ndjson"):
        return _Delimited(path, expected)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise DataError(f"{path} is larger than {MAX_JSON_BYTES // 2**30} GiB. Give a part of it, or Parquet.")
    with _reading(f"{path} as JSON Lines", "Put one object on each line, in UTF-8."):
        return open_object(json.read_json(path, json.ReadOptions(block_size=_PIECE_CHARACTERS)), str(path))


def open_object(value: Any, origin: str) -> Table:
    if isinstance(value, Mapping):
        return _Columns(list(value.items()), origin)
    if hasattr(value, "iloc"):  # pandas: its index is no column, and one that Arrow refuses may not be needed
        return _Columns([(name, value.iloc[:, place]) for place, name in enumerate(value.columns)], origin)
    if isinstance(value, list):
        names = dict.fromkeys(itertools.chain.from_iterable(value))
        return _Columns([(name, [record.get(name) for record in value]) for name in names], origin)
    table = pa.table(value)
    return _Columns(list(zip(table.column_names, table.columns, strict=True)), origin)


class _Columns:
    separator = ""

    def __init__(self, columns: Sequence[tuple[object, Any]], origin: str) -> None:
        self.origin = origin
        self.names: Sequence[str] = [str(name) for name, _ in columns]
        self._columns = [values for _, values in columns]
        heights = set(map(len, self._columns))
        if len(heights) > 1:
            raise DataError(f"The columns of {origin} differ in length: {sorted(heights)}. Give whole rows.")
        self.height = max(heights, default=0)

    def read(self, columns: Sequence[int], rows: Sequence[int] | None = None) -> Iterator[Cells]:
        wanted = _within(rows, 0, self.height)
        if wanted:
            places = pa.array(wanted, pa.int64())
            yield Cells([self._take(at, places) for at in columns], [f"row {row} of {self.origin}" for row in wanted])

    def _take(self, column: int, rows: Any) -> Any:
        with _reading(f"the column {self.names[column]!r} of {self.origin}", "Give it one type."):
            values = self._columns[column]
            values = values if isinstance(values, pa.ChunkedArray) else pa.array(values, from_pandas=True)
            if values.type == pa.string_view():
                values = values.cast(pa.large_string())
            taken = values.take(rows)
            return taken.combine_chunks() if isinstance(taken, pa.ChunkedArray) else taken


class _Parquet:
    separator = ""

    def __init__(self, path: Path) -> None:
        self.origin = str(path)
        with self._opened() as file:
            index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
            self.names: Sequence[str] = [name for name in file.schema_arrow.names if name not in index]
            self.height: int = file.metadata.num_rows

    def read(self, columns: Sequence[int], rows: Sequence[int] | None = None) -> Iterator[Cells]:
        names = [self.names[place] for place in columns]
        start = 0
        with self._opened() as file:
            for batch in file.iter_batches(_PIECE_ROWS, columns=list(dict.fromkeys(names))):
                wanted = _within(rows, start, start + len(batch))
                if wanted:
                    taken = batch.take([row - start for row in wanted])
                    yield Cells([taken[name] for name in names], [f"row {row} of {self.origin}" for row in wanted])
                start += len(batch)
                if rows is not None and not (rows and start <= rows[-1]):
                    return

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with _reading(f"{self.origin} as Parquet", "Save it again."), parquet.ParquetFile(self.origin) as file:
            yield file


class _Delimited:
    def __init__(self, path: Path, expected: Expected) -> None:
        self._path = path
        self._layout = find_layout(path, expected)
        self.origin = str(path)
        self.names: Sequence[str] = self._layout.names
        self.separator = self._layout.dialect.separator

    @cached_property
    def height(self) -> int:
        height, last = 0, None
        for record in self._records():
            height, last = height + 1, record
        if last and height > 1:
            self._refuse_totals(last)
        return height

    def read(self, columns: Sequence[int], rows: Sequence[int] | None = None) -> Iterator[Cells]:
        records = self._records()
        if rows is not None:
            wanted = set(rows)
            numbered = enumerate(itertools.islice(records, max(wanted, default=-1) + 1))
            records = (record for row, record in numbered if row in wanted)
        for piece in _pieces(records):
            with _reading(self.origin, "Check its quotes and separators."):
                cells = self._layout.dialect.parse(piece, len(self.names), columns)
            yield Cells(cells, [f"line {record.line} of {self.origin}" for record in piece])

    def _records(self) -> Iterator[Record]:
        width = len(self.names)
        with closing(read_lines(self._path)) as lines:
            body = itertools.islice(enumerate(lines, 1), self._layout.start - 1, None)
            for record in self._layout.dialect.records(body, self.origin):
                # A row may leave out its last cells, but in a table of several columns a lone cell is no row.
                if record.width - record.spare > width or record.width < min(width, 2):
                    raise DataError(
                        f"{self.origin}, line {record.line} does not have the table's {width} cells, but "
                        f"{record.width}. Put quotes around a cell that holds {self.separator!r}, and remove lines "
                        "that are not rows."
                    )
                yield record

    def _refuse_totals(self, last: Record) -> None:
        (cells,) = self._layout.dialect.cells([last], len(self.names))
        place, first = next(((place, cell) for place, cell in enumerate(cells) if cell), (0, ""))
        if _TOTAL.fullmatch(first) or (place in self._layout.numeric and is_word(first)):
            raise DataError(
                f"{self.origin}, line {last.line} starts with {first[:40]!r}: it may be a row of totals and no sample. "
                "Remove that line."
            )


def _pieces(records: Iterator[Record]) -> Iterator[list[Record]]:
    piece: list[Record] = []
    size = 0
    for record in records:
        piece.append(record)
        size += len(record.text)
        if len(piece) == _PIECE_ROWS or size > _PIECE_CHARACTERS:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


def _within(rows: Sequence[int] | None, start: int, stop: int) -> Sequence[int]:
    return (
        range(start, stop) if rows is None else rows[bisect.bisect_left(rows, start) : bisect.bisect_left(rows, stop)]
    )


@contextmanager
def _reading(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise DataError(f"There is not enough memory to read {what}. Give a part of it.") from error
    except (pa.ArrowException, OSError, ValueError, TypeError, OverflowError) as error:
        raise DataError(f"Cannot read {what}: {str(error).strip().rstrip('.')}. {remedy}") from error
