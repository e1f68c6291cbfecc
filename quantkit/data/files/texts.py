"""Reads texts from plain lines, JSON Lines and tables."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.data.files.chats import Chat, chat_in, has_chats
from quantkit.data.files.lines import read_lines
from quantkit.data.files.sets import CalibrationSet, listed
from quantkit.data.item import Warn, fold, show_names
from quantkit.data.labels import dropped_label, dropping, is_label_key, target_place
from quantkit.data.naming import missing_inputs
from quantkit.data.tabular.table import HEAD_ROWS, Table, describe_columns, find_column, head
from quantkit.errors import DataError
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Port

Text = tuple[str, ...]  # one text, or a pair
TEXT_NAMES = ("text", "sentence", "content", "prompt", "review", "question", "document")
_MOST_CELLS = 64  # of a row that is searched for a text
_PARTNER = re.compile(rf"({'|'.join(TEXT_NAMES)}|context|passage|answer|premise|hypothesis|query)(_?([12ab]|pair))?")
_PROSE = re.compile(r"[^\W\d]\S*+\s++\S*?[^\W\d]|[^\W\x00-\u052f]{4}")  # two words, or a script without spaces


class TextRow(NamedTuple):
    origin: str
    text: Text
    label: object = None
    chat: Chat | None = None  # in place of a text
    ids: Sequence[int] = ()  # where it is a window of running text


def read_texts(
    path: Path, settings: CalibrationSet, warn: Warn | None = None, *, chats: bool = False
) -> Iterator[TextRow]:
    """Empty texts are left out. Labels are read only with a `warn`, which hears of odd ones."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return record_texts(_json_records(path), settings, warn, chats=chats)
    if suffix == ".txt" and not settings.column:
        lines = enumerate(read_lines(path), 1)
        return record_texts(((f"line {number} of {path}", line) for number, line in lines), settings, warn)
    from quantkit.data.tabular.layout import Expected
    from quantkit.data.tabular.sources import open_file

    wanted = listed(settings.column)
    names = {fold(column) for column in wanted if isinstance(column, str)}
    header = False if wanted and not names and settings.header is None else settings.header
    expected = Expected(names=names, likely_names=() if wanted else TEXT_NAMES, header=header)
    return table_texts(open_file(path, expected), settings, warn, chats=chats)


def file_holds_text(path: Path, ports: Sequence[Port]) -> bool:
    """Whether a table has words, and not the token ids that were made of them."""
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return any(holds_text(record, ports) for _, record in itertools.islice(_json_records(path), 1))
    from quantkit.data.tabular.layout import Expected
    from quantkit.data.tabular.sources import open_file

    try:
        return table_holds_text(open_file(path, Expected(likely_names=TEXT_NAMES)), ports)
    except DataError:  # reading it for its text tells what is wrong, with the user's options
        return True


def table_holds_text(table: Table, ports: Sequence[Port]) -> bool:
    if not missing_inputs(table.names, ports):
        return False
    columns = zip(table.names, head(table, range(len(table.names))), strict=True)
    return has_chats(table.names) or any(fold(name) in TEXT_NAMES or _is_text(name, cells) for name, cells in columns)


def holds_text(record: object, ports: Sequence[Port]) -> bool:
    """Whether it is a text or a chat, or has one and lacks the model's inputs."""
    if isinstance(record, Mapping):
        return bool(missing_inputs(record, ports)) and any(holds_text(part, ports) for part in record.values())
    if isinstance(record, tuple | list):
        return any(holds_text(part, ports) for part in record[:_MOST_CELLS])
    return isinstance(record, str | bytes)


def table_texts(
    table: Table, settings: CalibrationSet, warn: Warn | None, given: Array | None = None, *, chats: bool = False
) -> Iterator[TextRow]:
    """`given` are labels for all the rows, from outside the table."""
    if chats and not settings.column and has_chats(table.names):
        yield from record_texts(_table_records(table), settings, None, chats=True)
        return
    columns = () if settings.column else head(table, range(len(table.names)))
    places = _text_columns(table.origin, table.names, columns, settings)
    found = _column_of_labels(table, places, settings, warn) if given is None and warn else given
    labels = itertools.repeat(None) if found is None else iter(found)
    for piece in table.read(places):
        rows = zip(*(column.to_pylist() for column in piece.columns), strict=True)
        for origin, cells in zip(piece.origins, rows, strict=True):
            text, label = _as_text(cells, origin), next(labels, None)
            if any(text):
                yield TextRow(origin, text, label)


def _table_records(table: Table) -> Iterator[tuple[str, object]]:
    for piece in table.read(range(len(table.names))):
        rows = zip(*(column.to_pylist() for column in piece.columns), strict=True)
        yield from zip(piece.origins, (dict(zip(table.names, row, strict=True)) for row in rows), strict=True)


def _column_of_labels(table: Table, texts: Sequence[int], settings: CalibrationSet, warn: Warn) -> Array | None:
    from quantkit.data.tabular.label_column import find_label_column, read_labels

    with dropping(warn):
        place = find_label_column(table, texts, settings)
        return None if place is None else read_labels(table, place, None, settings.decimal)
    return None


def record_texts(
    records: Iterable[tuple[str, object]], settings: CalibrationSet, warn: Warn | None, *, chats: bool = False
) -> Iterator[TextRow]:
    """Takes strings, or tuples and dicts that have a text among their values. With `chats`, those too."""
    records = iter(records)
    top = list(itertools.islice(records, HEAD_ROWS))
    keys: list[str] = []
    label_key = None
    for origin, record in itertools.chain(top, records):
        label = None
        chat = chat_in(record, origin) if chats and not settings.column else None
        if chat:
            yield from [TextRow(origin, (), chat=chat)] if chat["messages"] else []
            continue
        if isinstance(record, Mapping):
            names = list(record)
            if not keys:
                columns = [[each.get(name) for _, each in top if isinstance(each, Mapping)] for name in names]
                places = _text_columns(origin, list(map(str, names)), columns, settings)
                keys = [names[place] for place in places]
                label_key = _key_of_labels(names, columns, places, settings, warn) if warn else None
            cells = [record[key if key in record else names[find_column(origin, names, key)]] for key in keys]
            label = record.get(label_key)
        elif isinstance(record, tuple | list):
            places = _text_places(record, origin, settings)
            cells = [record[place] for place in places]
            label = record[-1] if len(record) == len(places) + 1 and len(record) - 1 not in places else None
        elif settings.column or settings.drop_column:
            raise DataError(f"{origin} is one text, so it has no columns to choose from. Name none.")
        else:
            cells = [record]
        text = _as_text(cells, origin)
        if any(text):
            yield TextRow(origin, text, label)


def _key_of_labels(
    keys: Sequence[Any], columns: Sequence[Sequence[object]], texts: Sequence[int], settings: CalibrationSet, warn: Warn
) -> Any:
    names = list(map(str, keys))
    dropped = {fold(str(column)) for column in listed(settings.drop_column)}
    with dropping(warn):
        place = target_place(names, texts)
        if place is None:
            place = dropped_label(names, {at: columns[at] for at, name in enumerate(names) if fold(name) in dropped})
        return None if place is None else keys[place]
    return None


def _text_places(record: Sequence[object], origin: str, settings: CalibrationSet) -> list[int]:
    unnamed = [""] * len(record)
    if settings.column:
        return _text_columns(origin, unnamed, (), settings)
    dropped = {find_column(origin, unnamed, column) for column in listed(settings.drop_column)}
    texts = [place for place, cell in enumerate(record) if isinstance(cell, str | bytes) and place not in dropped]
    if len(texts) != 1:
        raise DataError(
            f"{origin} holds {len(texts)} strings, which may be a pair of texts, a text and its label, or a batch. "
            "Give one sample at a time, and its texts' places from 1 as `column=`."
        )
    return texts


def _json_records(path: Path) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        where = f"line {number} of {path}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{where} is not valid JSON ({error}). Put one object on each line.") from error
        is_chat = isinstance(record, list) and all(isinstance(turn, dict) and "role" in turn for turn in record)
        if not (isinstance(record, dict | str) or is_chat):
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
