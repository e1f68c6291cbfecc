"""The options for reading data: which apply to what, and the refusal of one that applies to nothing."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantkit.data.files.listing import Medium
from quantkit.data.files.sets import CalibrationSet, settings_of
from quantkit.data.files.tokens import takes_strings
from quantkit.data.item import MAX_SAMPLES, Warn, pick
from quantkit.errors import READING_OPTIONS, DataError
from quantkit.model.signature import Port

_SCALING = ("normalize", "scale", "mean", "deviation", "layout")
_COLUMNS = ("column", "drop_column", "header", "length")
_KEYS = {
    Medium.ARRAYS: _SCALING,
    Medium.IMAGES: (*_SCALING, "size", "resize", "fit", "interpolation", "channels"),
    Medium.SOUND: ("normalize", "sample_rate", "length", "hop"),
    Medium.TABLES: (*_COLUMNS, "decimal", "layout"),
    Medium.TEXT: (*_COLUMNS, "tokenizer"),
}
_PURPOSES = {
    "normalize": "images, sound, and arrays of uint8, uint16 or int16 for a float input",
    "size": "image files",
    "fit": "image files",
    "tokenizer": "text, where the model takes token ids",
    "column": "tables",
    "drop_column": "tables",
    "length": "text, sound files and tables",
    "sample_rate": "sound files",
    "count": "samples",
}


@dataclass(eq=False)
class Described:
    """Any dataset, with the caller's options for reading it."""

    dataset: object  # whoever looks into a stream puts one here that starts with the same items
    flags: Mapping[str, object]


def given_options(arguments: Mapping[str, Any]) -> dict[str, object]:
    """Those of a call's arguments that are options for reading, checked."""
    flags = {name: arguments[name] for name in READING_OPTIONS if arguments.get(name) is not None}
    # NumPy's numbers and a DataFrame's columns become Python's own.
    flags = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in flags.items()}
    if isinstance(flags.get("tokenizer"), os.PathLike):
        flags["tokenizer"] = os.fspath(flags["tokenizer"])
    for name in ("normalize", "fit"):
        if isinstance(flags.get(name), str):
            flags[name] = flags[name].casefold()
    settings_of(flags)
    return flags


def is_text(ports: Sequence[Port], settings: CalibrationSet) -> bool:
    """Whether a table is read for its text, and not for its numbers."""
    return settings.tokenizer is not None or takes_strings(ports)


def applicable_keys(medium: Medium, ports: Sequence[Port]) -> frozenset[str]:
    idle = {"tokenizer", "length"} if medium == Medium.TEXT and takes_strings(ports) else set()
    return frozenset({"count", *_KEYS[medium]} - idle)


def refuse_idle(flags: Collection[str], applied: Collection[str]) -> None:
    for name in flags:
        if name not in applied:
            raise DataError(f"`{name}=` applies to none of the data. It is for {_PURPOSES[name]}. Drop it.")


def refuse_too_many(total: int) -> None:
    if total > MAX_SAMPLES:
        raise DataError(f"The data has {total:,} samples, over {MAX_SAMPLES:,}. Give a few hundred, or `count=`.")


def choose(total: int, count: int | None, default: int | None, warn: Warn) -> Sequence[int]:
    """The places of the samples to take."""
    refuse_too_many(min(total, count or default or total))
    chosen = pick(total, count or default)
    if count is None and len(chosen) < total:
        warn(f"Took {len(chosen):,} of the {total:,} samples. The option count takes another number.")
    return chosen
