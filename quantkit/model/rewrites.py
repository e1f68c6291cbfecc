"""Names the float rewrites that a model can do without, so that a faulty one can be left out."""

import copy
from collections.abc import Callable, Collection, Iterable
from typing import ParamSpec, TypeVar

from quantkit.model.trimming import Trimming

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")
Opened = TypeVar("Opened")
Rewrite = TypeVar("Rewrite", bound=Callable[..., object])


class Rewrites:
    """A backend's prepare step asks it before each rewrite. A rewrite is named after its file and its function."""

    def __init__(self, allowed: Collection[str] | None = None) -> None:
        self.allowed = allowed  # None allows all
        self.names: list[str] = []  # of all that were asked about, in order
        self.trimming: Trimming | None = None  # where two of them have left tensors with fewer values

    def allows(self, rewrite: Callable[..., object]) -> bool:
        name = f"{rewrite.__module__.rpartition('.')[2]}.{rewrite.__name__.lstrip('_')}"
        if name not in self.names:
            self.names.append(name)
        return self.allowed is None or name in self.allowed

    def without(self, names: Collection[str]) -> list[str]:
        """The names of the others that it has allowed."""
        return [name for name in self.names if name not in names and (self.allowed is None or name in self.allowed)]

    def among(self, rewrites: Iterable[Rewrite]) -> list[Rewrite]:
        return [rewrite for rewrite in rewrites if self.allows(rewrite)]

    def apply(
        self, rewrite: Callable[Arguments, Outcome], *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Outcome | None:
        return rewrite(*arguments, **keywords) if self.allows(rewrite) else None


def unprepared(backend: Opened, allowed: Collection[str] | None, *cached: str) -> Opened:
    """A copy of a backend with other `rewrites`, and without the `cached` properties that prepare fills."""
    other = copy.copy(backend)
    for name in cached:
        vars(other).pop(name, None)
    vars(other)["rewrites"] = Rewrites(allowed)
    return other
