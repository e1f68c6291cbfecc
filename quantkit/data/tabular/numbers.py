"""Turns the cells of a column into an array, with numbers as any locale writes them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from quantkit.data.casting import as_array
from quantkit.data.tabular.arrow import compute, pa
from quantkit.errors import DataError
from quantkit.model.arithmetic import Array

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?")
_MINUS = "\u2212"
_SPACES = " \xa0\u202f'"  # between thousands


def _pattern(decimal: str) -> str:
    thousands = f"[{_SPACES}{',' if decimal == '.' else '.'}]"
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{thousands}[0-9]{{3}})+)"
    digits = f"(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:e[-+]?[0-9]+)?"
    return f"^(?:[-+{_MINUS}]?(?:{digits}|inf|infinity)|true|false)$"


_NUMBERS = {decimal: re.compile(_pattern(decimal), re.IGNORECASE) for decimal in ".,"}


def is_number(cell: str) -> bool:
    return any(pattern.match(cell) for pattern in _NUMBERS.values())


def is_word(cell: str) -> bool:
    return cell.casefold() not in _MISSING and not is_number(cell)


def decimal_marks(cells: Iterable[object]) -> set[str]:
    """The marks that these cells prove. 1,234 proves none, and 1,5 or 1.234,5 the comma."""
    marks = set[str]()
    for cell in cells:
        if isinstance(cell, str):
            possible = [decimal for decimal, pattern in _NUMBERS.items() if pattern.match(cell.strip())]
            marks.update(possible if len(possible) == 1 else ())
    return marks


def is_nested(column: Any) -> bool:
    return bool(pa.types.is_nested(column.type))


def as_texts(column: Any, name: str) -> Array:
    try:
        texts = column.cast(pa.large_string())
    except pa.ArrowException as error:
        raise DataError(f"The column {name} holds {column.type}, and the model takes strings.") from error
    return np.array([(text or "").strip() for text in texts.to_pylist()], object)


def as_numbers(column: Any, name: str, origins: Sequence[str], decimal: str | None, remedy: str) -> Array:
    """Empty cells are NaN. Without a `decimal` mark, a number that depends on it is an error."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if is_nested(column):
        return as_array(column.to_pylist(), f"The column {name}")
    if column.type in (pa.string(), pa.large_string(), pa.string_view()):
        column = _plain_numbers(column.cast(pa.large_string()), name, origins, decimal, remedy)
        is_whole = compute.all(compute.match_substring_regex(column, "^-?[0-9]{1,18}$")).as_py()
    elif pa.types.is_temporal(column.type) or pa.types.is_binary(column.type):
        raise DataError(f"The column {name} holds {column.type}, and the model takes numbers. {remedy}")
    else:
        is_whole = pa.types.is_integer(column.type) and not column.null_count
    return np.asarray(column.cast(pa.int64() if is_whole else pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _plain_numbers(column: Any, name: str, origins: Sequence[str], decimal: str | None, remedy: str) -> Any:
    cells = compute.utf8_lower(compute.utf8_trim_whitespace(column.fill_null("")))
    missing = compute.is_in(cells, pa.array(_MISSING, cells.type))
    valid = compute.or_(missing, compute.match_substring_regex(cells, _pattern(decimal or ".")))
    if decimal is None:
        valid = compute.and_not(valid, compute.match_substring_regex(cells, "^[^0-9]?[1-9][0-9]{0,2}[.,][0-9]{3}$"))
    wrong = compute.index(valid, False).as_py()
    if wrong >= 0:
        cell = column[wrong].as_py().strip()
        where = f"The column {name} has {cell[:40]!r} in {origins[wrong]}"
        if is_number(cell):
            raise DataError(
                f"{where}, and the table does not show whether its decimal mark is the point or the comma. "
                'Write all numbers one way, or give decimal = "." or "," in a calibration set.'
            )
        raise DataError(f"{where}, which is not a plain number. {remedy}")
    cells = compute.replace_substring_regex(cells, f"^[+]|[{_SPACES}{'.' if decimal == ',' else ','}]", "")
    for written, plain in {",": ".", _MINUS: "-", "true": "1", "false": "0"}.items():
        cells = compute.replace_substring(cells, written, plain)
    return compute.if_else(missing, pa.scalar("nan", cells.type), cells)
