"""Shows on a terminal which step a long call is in, and what is left of it. Anywhere else it shows nothing."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Never, TypeVar

from tqdm import tqdm

_Item = TypeVar("_Item")
_shown: ContextVar["tuple[tqdm[Never], Sequence[str]] | None"] = ContextVar("progress", default=None)


@contextmanager
def showing(names: Sequence[str], *, progress: bool) -> Iterator[None]:
    """A line for the whole call, whose steps have these `names`. It starts in the first."""
    with tqdm(bar_format="[{elapsed}] {desc}", leave=False, disable=None if progress else True) as line:
        token = _shown.set((line, names) if progress else None)
        try:
            step(names[0])
            yield
        finally:
            _shown.reset(token)


def step(name: str, detail: str = "") -> None:
    """Says that the call has come to this step. One that the call does not list is not shown."""
    line, names = _shown.get() or (None, ())
    if line is not None and name in names:
        place = names.index(name) + 1
        left = f"; then {', '.join(names[place:])}" if names[place:] else ""
        line.set_description_str(f"Step {place} of {len(names)}: {name}{detail and f' ({detail})'}{left}")


def steps(items: Iterable[_Item], what: str, unit: str, total: int | None = None) -> Iterator[_Item]:
    """The same items, with a bar under that line."""
    shown = _shown.get()
    with tqdm(items, what, total, unit=unit, leave=False, disable=None if shown else True) as bar:
        for item in bar:
            yield item
            if shown:
                shown[0].refresh()
