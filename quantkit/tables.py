"""Reads the TOML files that users write, recipes and calibration sets, into typed settings."""

import dataclasses
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin

import msgspec

from quantkit.errors import QuantkitError, did_you_mean

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Settings = TypeVar("Settings", bound="DataclassInstance")
MAX_BYTES = 4 * 2**20
# tomllib's time and memory grow with the square of a dotted key's depth. This finds one of over 32 parts.
KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
DEEP_KEY = re.compile(rf"(?:^|[{{,\[])[ \t]*+(?:{KEY_PART}[ \t]*+\.[ \t]*+){{32}}", re.MULTILINE)


def read_table(path: Path, version: int, where: str, error: type[QuantkitError]) -> dict[str, Any]:
    """The file's keys, without `version`."""
    return read_versioned(path, version, where, error)[0]


def read_versioned(path: Path, version: int, where: str, error: type[QuantkitError]) -> tuple[dict[str, Any], int]:
    """The same with the file's version. One that states none is of version 1."""
    text = ""
    not_utf8 = f"{where} is not UTF-8 text. Save it as UTF-8."
    try:
        if path.exists() and not path.is_file():
            raise error(f"{where} is not a plain file. Check the path.")
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise error(f"{where} is larger than {MAX_BYTES // 2**20} MiB. Is it the right file?")
        text = content.decode("utf-8-sig")
        if "\0" in text:  # valid UTF-8, but no text holds it
            raise error(not_utf8)
        if DEEP_KEY.search(text):
            raise RecursionError
        table = tomllib.loads(text)
    except OSError as cause:
        raise error(f"{where} cannot be read: {cause.strerror}. Check the path.") from cause
    except UnicodeDecodeError as cause:
        raise error(not_utf8) from cause
    except RecursionError as cause:
        raise error(f"{where} is nested too deeply. Is it the right file?") from cause
    except ValueError as cause:
        raise error(f'{where} is not valid TOML: {cause}.{_quote_line(text, cause)} Write: key = "value"') from cause
    if not table:
        raise error(f"{where} is empty. It starts with the line: version = {version}")
    stated = table.pop("version", 1)
    if type(stated) is not int or stated < 1:
        raise error(f"{where}: {stated!r} is not a version. Write: version = {version}")
    if stated > version:
        raise error(f"{where} is of version {stated}, and this quantkit reads up to {version}. Upgrade quantkit.")
    return table, stated


def convert_table(
    table: Mapping[str, object],
    into: type[Settings],
    where: str,
    error: type[QuantkitError],
    also_known: Collection[str] = (),
) -> Settings:
    """Checks each key against the field of that name. `also_known` are keys that the caller has taken out."""
    types = {field.name: field.type for field in dataclasses.fields(into)}
    values = {}
    for key, value in table.items():
        if key not in types:
            known = [*also_known, *types]
            hint = did_you_mean(str(key), known) or f" The keys are: {', '.join(known)}."
            raise error(f"{where}: unknown key {key!r}.{hint}")
        try:
            values[key] = msgspec.convert(value, types[key])
        except msgspec.ValidationError as cause:
            choices = _choices(types[key])
            if choices:
                hint = did_you_mean(value, choices) if isinstance(value, str) else ""
                raise error(f"{where}: {key} cannot be {value!r}.{hint} It takes: {', '.join(choices)}.") from cause
            raise error(f"{where}: {key} cannot be {value!r}. {cause}.") from cause
    return into(**values)


def _quote_line(text: str, cause: ValueError) -> str:
    """The faulty line with its odd characters spelt out, since a no-break space or a curly quote is hard to see."""
    found = re.search(r"at line (\d+)", str(cause))
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    return f" The line is {line[:80]!a}." if line else ""


def _choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]
