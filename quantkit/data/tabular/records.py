"""Finds where the rows of a CSV file start and end, so that Arrow gets rows of one width and errors name their line."""

import io
import re
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple

from quantkit.data.files.lines import MAX_LINE
from quantkit.data.tabular.arrow import csv, pa
from quantkit.errors import DataError

NO_SEPARATOR = "\x1f"  # for a lone column, which needs no quotes around its commas


class Record(NamedTuple):
    line: int
    text: str
    width: int
    spare: int  # empty cells at its end


class Dialect:
    def __init__(self, separator: str, *, quoted: bool = True) -> None:
        self.separator = separator
        self.quoted = quoted
        mark = re.escape(separator)
        spaces = "" if separator == " " else " *+"
        start = rf"(?:^|(?<={mark})){spaces}"
        self._closed = re.compile(rf'{start}("(?:[^"]++|"")*+"){spaces}(?={mark}|\Z)')
        self._open = re.compile(rf'{start}"(?:[^"]++|"")*+\Z')
        self._stray = re.compile(rf'{start}"')
        self._blank = f' \t\xa0"{separator}'

    def records(self, lines: Iterable[tuple[int, str]], origin: str) -> Generator[Record, None, None]:
        """Rows without any value are left out."""
        held: list[str] = []  # the lines of a row whose quoted cell goes on
        size = 0
        for number, line in lines:
            text = line.removesuffix("\n")
            if held or (self.quoted and '"' in text):
                held.append(text)
                size += len(text)
                if size <= MAX_LINE and self._goes_on(text if len(held) == 1 else '"' + text):
                    continue
                number -= len(held) - 1
                text, held, size = "\n".join(held), [], 0
                bare = self._closed.sub("_", text)
                if self._stray.search(bare):
                    raise _quote_error(origin, number)
                text = self._closed.sub(r"\1", text)  # Arrow takes a quote only straight after a separator
            else:
                bare = text
            if text.strip(self._blank):
                spare = bare[len(bare.rstrip(f" {self.separator}")) :].count(self.separator)
                yield Record(number, text, bare.count(self.separator) + 1, spare)
        if held:
            raise _quote_error(origin, number - len(held) + 1)

    def parse(self, records: Sequence[Record], width: int, columns: Sequence[int]) -> list[Any]:
        """The columns as text. Rows may lack their last cells, or have empty ones after them."""
        content = "".join(self._of_width(record, width) + "\n" for record in records).encode()
        names = [str(place) for place in range(width)]
        wanted = list(dict.fromkeys(names[place] for place in columns))
        table = csv.read_csv(
            io.BytesIO(content),
            csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
            csv.ParseOptions(
                delimiter=self.separator, quote_char='"' if self.quoted else False, newlines_in_values=True
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted),
        )
        return [table[names[place]].combine_chunks() for place in columns]

    def cells(self, records: Sequence[Record], width: int) -> list[list[str]]:
        columns = [column.to_pylist() for column in self.parse(records, width, range(width))] if records else []
        return [[cell.strip() for cell in row] for row in zip(*columns, strict=True)]

    def _goes_on(self, text: str) -> bool:
        return self._open.search(self._closed.sub("_", text)) is not None

    def _of_width(self, record: Record, width: int) -> str:
        if record.width > width:
            return record.text.rsplit(self.separator, record.width - width)[0]
        return record.text + self.separator * (width - record.width)


def _quote_error(origin: str, line: int) -> DataError:
    return DataError(f"{origin}, line {line}: a quoted cell does not end with its quote. Check the quotes from there.")
