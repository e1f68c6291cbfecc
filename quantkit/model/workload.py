"""How a model is used. This is the plainest way, one call from fresh state; `workloads/` has the others."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.model.arithmetic import Array

if TYPE_CHECKING:
    from quantkit.model.signature import Sample

Outputs = Mapping[str, Array]
Run = Callable[["Sample"], Outputs]  # makes one call in a session


@dataclass(frozen=True, kw_only=True, eq=False)
class Phase:
    """A part of an episode that is timed by itself, such as reading a prompt."""

    name: str = ""
    calls: Sequence["Sample"]  # each can be made alone
    tokens: int = 0  # that those calls read or write
    repeats: int = 1  # in the whole episode


@dataclass(frozen=True, kw_only=True, eq=False)
class Workload:
    """It turns a sample, an episode of one or more calls, into those calls and their answer. It can be pickled."""

    caches: frozenset[str] = frozenset()  # outputs that only the model itself reads, on its next call
    records: frozenset[str] = frozenset()  # entries of an answer that are no outputs, but tell how the episode went
    task: str = ""  # where this way of use leaves no doubt about it
    notes: Sequence[str] = ()  # for the report

    def opening(self, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        """The feeds of an episode's first call, with those that the data need not fill."""
        return feeds

    def calls(self, episode: "Sample", run: Run) -> Iterator["Sample"]:
        """Each call with all its feeds. `run` is used only where they depend on earlier answers."""
        yield episode

    def answer(self, episode: "Sample", run: Run) -> Outputs:
        return run(episode)

    def typical_calls(self, episode: "Sample", run: Run) -> list["Sample"]:
        """One of each kind. They can be made alone, and show the model at work."""
        return [episode]

    def phases(self, episode: "Sample", run: Run) -> list[Phase]:
        return [Phase(calls=[episode])]

    def worth(self, episode: "Sample") -> int:
        """As how many samples it counts, where some are kept out of calibration."""
        return 1
