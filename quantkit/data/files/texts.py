"""Reads texts from plain lines, JSON Lines and tables."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from quantkit.data.files.lines import read_lines
from quantkit.data.files.sets import CalibrationSet, listed
from quantkit.data.item import fold, show_names
from quantkit.data.labels import is_label_key
from quantkit.data.tabular.table import HEAD_ROWS, Table, describe_columns, find_column, head
from quantkit.errors import DataError

Text = tuple[str, ...]  # one text, or a pair
TEXT_NAMES = ("text", "sentence", "content", "prompt", "review", "question", "document")
_PARTNER = re.compile(rf"({'|'.join(TEXT_NAMES)}|context|passage|answer|premise|hypothesis|query)(_?([12ab]|pair))?")
_PROSE = re.compile(r"[^\W\d]\S*+\s++\S*?[^\W\d]|[^\W\x00-\u052f]{4}")  # two words, or a script without spaces


def read_texts(path: Path, settings: CalibrationSet) -> Iterator[tuple[str, Text]]:
    """Each text with its origin. Empty ones are left out."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return record_texts(_json_records(path), settings)
    if suffix == ".txt" and not settings.column:
        lines = enumerate(read_lines(path), 1)
        return record_texts(((f"line {number} of {path}", line) for number, line in lines), settings)
    from quantkit.data.tabular.layout import Expected
    from quantkit.data.tabular.sources import open_file

    wanted = listed(settings.column)
    names = {fold(column) for column in wanted if isinstance(column, str)}
    header = False if wanted and not names and settings.header is None else settings.header
    expected = Expected(names=names, likely_names=() if wanted else TEXT_NAMES, header=header)
    return table_texts(open_file(path, expected), settings)


def table_texts(table: Table, settings: CalibrationSet) -> Iterator[tuple[str, Text]]:
    columns = () if settings.column else head(table, range(len(table.names)))
    places = _text_columns(table.origin, table.names, columns, settings)
    for piece in table.read(places):
        rows = zip(*(column.to_pylist() for column in piece.columns), strict=True)
        for origin, cells in zip(piece.origins, rows, strict=True):
            text = _as_text(cells, origin)
            if any(text):
                yield origin, text


def record_texts(records: Iterable[tuple[str, object]], settings: CalibrationSet) -> Iterator[tuple[str, Text]]:
    """Takes strings, or tuples and dicts that have a text among their values."""
    records = iter(records)
    top = list(itertools.islice(records, HEAD_ROWS))
    keys: list[str] = []
    for origin, record in itertools.chain(top, records):
        if isinstance(record, Mapping):
            names = list(record)
            if not keys:
                columns = [[each.get(name) for _, each in top if isinstance(each, Mapping)] for name in names]
                keys = [names[place] for place in _text_columns(origin, list(map(str, names)), columns, settings)]
            cells = [record[key if key in record else names[find_column(origin, names, key)]] for key in keys]
        elif isinstance(record, tuple | list):
            cells = _texts_by_place(record, origin, settings)
        elif settings.column or settings.drop_column:
            raise DataError(f"{origin} is one text, so it has no columns to choose from. Name none.")
        else:
            cells = [record]
        text = _as_text(cells, origin)
        if any(text):
            yield origin, text


def _texts_by_place(record: Sequence[object], origin: str, settings: CalibrationSet) -> list[object]:
    unnamed = [""] * len(record)
    if settings.column:
        return [record[place] for place in _text_columns(origin, unnamed, (), settings)]
    dropped = {find_column(origin, unnamed, column) for column in listed(settings.drop_column)}
    texts = [cell for place, cell in enumerate(record) if isinstance(cell, str | bytes) and place not in dropped]
    if len(texts) != 1:
        raise DataError(
            f"{origin} holds {len(texts)} strings, which may be a pair of texts, a text and its label, or a batch. "
            "Give one sample at a time, and its texts' places from 1 as `column=`."
        )
    return list(texts)


def _json_records(path: Path) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        where = f"line {number} of {path}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{where} is not valid JSON ({error}). Put one object on each line.") from error
        if not isinstance(record, dict | str):
            raise DataError(f"{where} is not a JSON object or string. Put one on each line, with no array around them.")
        yield where, record


def _as_text(cells: Sequence[object], origin: str) -> Text:
    texts = []
    for cell in cells:
        try:
            text = cell.decode() if isinstance(cell, bytes) else cell
        except UnicodeError as error:
            raise DataError(f"{origin} is not UTF-8 text. Decode it first.") from error
        if not (text is None or isinstance(text, str)):
            raise DataError(f"{origin} holds {type(text).__name__}, which is not a string. Choose with `column=`.")
        texts.append((text or "").strip())
    return tuple(texts)


def _text_columns(
    origin: str, names: Sequence[str], columns: Sequence[Sequence[object]], settings: CalibrationSet
) -> list[int]:
    """Those that the user names, or else the only one that holds text. `columns` are the first values of each."""
    wanted = listed(settings.column)
    if len(wanted) > 2:
        raise DataError(f"A text is one column or a pair, and column names {len(wanted)}.")
    if wanted:
        return [find_column(origin, names, column) for column in wanted]
    dropped = {find_column(origin, names, column) for column in listed(settings.drop_column)}
    kept = [place for place in range(len(names)) if place not in dropped]
    known = [place for place in kept if fold(names[place]) in TEXT_NAMES]
    remedy = "Name the text's column with `column=`, or give its number if there is no header."
    if not known:
        raise DataError(f"{origin} has no column named text or sentence. {describe_columns(names)} {remedy}")
    name = names[known[0]]
    if sum(isinstance(cell, str) and fold(cell) == fold(name) for cell in columns[known[0]]) > 1:
        raise DataError(f"{origin} has {name!r} in its first row and below it: a heading, or a value. {remedy}")
    texts = [names[place] for place in kept if place in known or _is_text(names[place], columns[place])]
    if len(texts) > 1:
        raise DataError(
            f"{origin} has several columns of text, {show_names(texts)}, and the model may take one or a pair. "
            "Name the one, or both in their order, with `column=`."
        )
    return known


def _is_text(name: str, cells: Sequence[object]) -> bool:
    texts = [cell[:200] for cell in cells if isinstance(cell, str) and cell.strip()]
    if not texts or is_label_key(name):
        return False
    return bool(_PARTNER.fullmatch(fold(name))) or 2 * sum(bool(_PROSE.search(text)) for text in texts) > len(texts)
