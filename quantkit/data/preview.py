"""Shows the user what was read. These lines name files and hold samples, so they go into no report."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from tqdm import tqdm

from quantkit.data.item import TEXT_KINDS, show_shape
from quantkit.model.arithmetic import Array

_LINES: ContextVar[list[str] | None] = ContextVar("lines", default=None)
_MOST_INPUTS = 8
_MOST_CHARACTERS = 100


@contextmanager
def collected() -> Iterator[list[str]]:
    """The lines that this thread tells meanwhile, for the command line to print."""
    lines: list[str] = []
    token = _LINES.set(lines)
    try:
        yield lines
    finally:
        _LINES.reset(token)


def tell(line: str, *, progress: bool = False) -> None:
    """A line that nobody collects goes where the progress bars go."""
    lines = _LINES.get()
    if lines is not None:
        lines.append(line)
    elif progress and sys.stderr and sys.stderr.isatty():
        tqdm.write(line, sys.stderr)  # above any bar


def describe(feeds: Mapping[str, Array], text: Sequence[str], remark: str) -> str:
    parts = [_quoted(part) for part in text]
    for name, array in list(feeds.items())[:_MOST_INPUTS]:
        parts.append(f"{name!r} {show_shape(array.shape)}{_content(array)}")
    if len(feeds) > _MOST_INPUTS:
        parts.append(f"and {len(feeds) - _MOST_INPUTS} more inputs")
    return "; ".join([*parts, remark] if remark else parts)


def _content(array: Array) -> str:
    if not array.size:
        return ""
    if array.dtype.kind in TEXT_KINDS:
        return f" = {_quoted(array.flat[0])}"
    low, high = float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None))
    form = ".4g" if array.dtype.kind == "f" else ".0f"
    return f" = {low:.6g}" if low == high or array.size == 1 else f" from {low:{form}} to {high:{form}}"


def _quoted(text: str | bytes) -> str:
    return repr(text[:_MOST_CHARACTERS]) + ("..." if len(text) > _MOST_CHARACTERS else "")
