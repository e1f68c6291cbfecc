"""Shows on a terminal which step a long call is in, and what is left of it. Anywhere else it shows nothing."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Never, TypeVar

from tqdm import tqdm

_DELAY = 0.5  # seconds, before which a bar would only flicker
_Item = TypeVar("_Item")


@dataclass
class _Line:
    bar: "tqdm[Never]"
    names: list[str]
    current: str

    def draw(self, detail: str = "") -> None:
        place = self.names.index(self.current) + 1
        left = f"; then {', '.join(self.names[place:])}" if self.names[place:] else ""
        self.bar.set_description_str(f"Step {place} of {len(self.names)}: {self.current}{detail}{left}")


_line: ContextVar[_Line | None] = ContextVar("progress", default=None)


@contextmanager
def showing(names: Sequence[str], *, progress: bool) -> Iterator[None]:
    """A line for the whole call, whose steps have these `names`. It starts in the first."""
    with tqdm(bar_format="[{elapsed}] {desc}", leave=False, disable=None if progress else True) as bar:
        token = _line.set(None if bar.disable else _Line(bar, list(names), names[0]))
        try:
            step(names[0])
            yield
        finally:
            _line.reset(token)


def step(name: str) -> None:
    """Says that the call has come to this step. One that the call does not list is not shown."""
    line = _line.get()
    if line and name in line.names:
        line.current = name
        line.draw()


def within_step(what: str) -> None:
    if line := _line.get():
        line.draw(f" ({what})")


def skip_step(name: str) -> None:
    """For one that is yet to come."""
    if line := _line.get():
        line.names.remove(name)


def counting(items: Iterable[_Item], what: str, unit: str) -> Iterator[_Item]:
    """The same items, with a bar under that line."""
    line = _line.get()
    if line is None:
        yield from items
        return
    with tqdm(items, what, unit=unit, leave=False, delay=_DELAY) as bar:
        drawn = bar.n
        for item in bar:
            yield item
            if bar.n != drawn:  # the line's clock runs with the bar
                drawn = bar.n
                line.bar.refresh()
