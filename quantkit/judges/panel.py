"""The judges of one model. The search and the report ask the same panel."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from quantkit.judges.exhibits.glimpse import Glimpse, glimpse_of
from quantkit.judges.exhibits.outputs import exhibit_of_output
from quantkit.judges.figures import DB_FLOOR, Figure, of_sums
from quantkit.judges.judge import Exhibit, Judge, Pair, Task
from quantkit.judges.sqnr import Reading, View
from quantkit.model.arithmetic import Array
from quantkit.model.fidelity import MAX_DB, decibels
from quantkit.model.padding import IdlePadding
from quantkit.model.signature import Sample
from quantkit.model.workload import Outputs

_MOST_GROUPS = 24  # of samples, whose powers are kept apart for an interval
_EARLY, _LATE = "early in the stream", "late in the stream"
_FEWEST_CALLS = 6
Key = tuple[str, str]  # a signature, and one of its outputs


@dataclass(frozen=True, kw_only=True, eq=False)
class Panel:
    judges: Mapping[str, Sequence[Judge]]  # by signature; the first one's task is the model's
    others: Mapping[Key, View]  # the outputs that no judge takes, and that SQNR alone judges
    caches: frozenset[Key] = frozenset()  # those of them that only the model itself reads, on its next call
    padding: IdlePadding | None = None  # tells the rows of the outputs that nobody reads

    @property
    def first(self) -> Judge | None:
        return next(self.all_judges(), None)

    @property
    def task(self) -> Task:
        return self.first.task if self.first else Task.OTHER

    @property
    def has_rare_events(self) -> bool:
        return any(judge.has_rare_events for judge in self.all_judges())

    def all_judges(self) -> Iterator[Judge]:
        return (judge for judges in self.judges.values() for judge in judges)

    def views(self, signature: str) -> dict[str, View]:
        own = {name: view for judge in self.judges.get(signature, ()) for name, view in judge.views.items()}
        return own | {name: view for (its, name), view in self.others.items() if its == signature}

    def score(self, samples: Iterable[Sample], expected: Iterable[Outputs], actual: Iterable[Outputs]) -> "Scorecard":
        card = Scorecard(self)
        for each in zip(samples, expected, actual, strict=True):
            card.add(Pair(*each))
        return card

    def signal(self, sample: Sample, expected: Outputs) -> float:
        """How much of a rare event the float model finds in a sample."""
        judges = (judge for judge in self.judges.get(sample.signature, ()) if judge.has_rare_events)
        pair = Pair(sample, expected, expected)
        return sum(float(judge.tally(pair)[0]) for judge in judges if judge.takes(pair))


@dataclass(frozen=True, order=True)
class Miss:
    """One of the samples on which the two models differ most. It is small, since a report keeps it."""

    size: float
    earliness: int  # breaks ties
    glimpse: Glimpse = field(compare=False, repr=False)
    exhibit: Exhibit = field(compare=False, repr=False)

    @property
    def number(self) -> int:
        """Among the judged samples, from 1."""
        return -self.earliness


class Scorecard:
    """What a panel makes of a row of samples. It keeps no answer, but for those of the `most_misses` worst samples."""

    def __init__(self, panel: Panel, most_misses: int = 0) -> None:
        self.panel, self.samples, self.calls = panel, 0, 0
        self._phases: dict[str, Scorecard] = {}  # of the streams' first and last calls
        self._most_misses = most_misses
        self._misses: list[Miss] = []
        self._tallies: dict[Judge, list[Array]] = {}
        self._powers: dict[Key, list[Array]] = {}
        self._counts: dict[Key, int] = {}
        self._broken: set[Key] = set()
        self.of_other_uses: list[Figure] = []
        self._broken_in_other_uses: set[str] = set()

    def add(self, pair: Pair) -> None:
        if self.panel.padding:
            sample, cleared = pair.sample, self.panel.padding.cleared
            pair = Pair(sample, cleared(sample, pair.expected), cleared(sample, pair.actual))
        signature, aligned = pair.sample.signature, pair
        self.samples += 1
        self.calls += 1 + len(pair.sample.later)
        for phase, part in _phases_of(pair).items():
            self._phases.setdefault(phase, Scorecard(self.panel)).add(part)
        judges = [judge for judge in self.panel.judges.get(signature, ()) if judge.takes(pair)]
        for judge in judges:
            self._tallies.setdefault(judge, []).append(judge.tally(pair))
            aligned = judge.aligned(aligned)
        for name, view in self.panel.views(signature).items():
            self._add_powers((signature, name), view.powers(aligned.expected[name], aligned.actual[name]))
            if _non_finite(pair.actual[name]) > _non_finite(pair.expected[name]):
                self._broken.add((signature, name))
        if self._most_misses:
            self._keep_if_worst(pair, judges[0] if judges else None)

    def add_use(self, use: str, figures: Iterable[Figure], broken: Iterable[str]) -> None:
        """What other calls than the samples gave. `use` says which, such as "in padded batches"."""
        self.of_other_uses += [replace(figure, name=f"{figure.name}, {use}") for figure in figures]
        self._broken_in_other_uses.update(f"{name}, {use}" for name in broken if name not in self.broken)

    def outputs(self) -> dict[str, float]:
        """The SQNR of each, in dB."""
        return {self._name(key): self._decibels(key) for key in self._powers}

    @property
    def sqnr_db(self) -> float:
        """Of the worst output that the user reads."""
        return min((self._decibels(key) for key in self._powers if key not in self.panel.caches), default=MAX_DB)

    @property
    def distortion_db(self) -> float:
        """What the search raises: the lesser of the judges' own measures and the SQNR that the floor rests on."""
        own = (decibels(*judge.powers(tallies)) for judge, tallies in self._tallies.items())
        return min((*own, *map(self._decibels, self._searched())), default=MAX_DB)

    @property
    def broken(self) -> list[str]:
        """The outputs with NaN or infinity that float does not give."""
        return sorted([*map(self._name, self._broken), *self._broken_in_other_uses])

    def figures(self) -> list[Figure]:
        """Each judge's, and then the SQNR of the worst output that needs one."""
        figures = []
        for signature, judges in self.panel.judges.items():
            for judge in filter(self._tallies.__contains__, judges):
                output = self._name((signature, next(iter(judge.views))))
                for figure in judge.figures(self._tallies[judge]):
                    is_batched = figure.count > len(self._tallies[judge])
                    counted = (
                        figure.counted.replace("samples", "calls" if self._phases else "rows")
                        if is_batched
                        else figure.counted
                    )
                    figures.append(replace(figure, output=output, counted=counted))
        key = min(self._floored(), key=self._decibels, default=None)
        if key:
            value_of = partial(View.decibels, self.panel.views(key[0])[key[1]])
            records, count = np.stack(self._powers[key]), self._counts[key]
            figure = of_sums("SQNR", records, value_of, "dB", count=count, floor=DB_FLOOR)
            figures.append(replace(figure, output=self._name(key), counted="streams" if self._phases else "samples"))
        return figures + [figure for phase in self._phases for figure in self._of_phase(phase)]

    def _of_phase(self, phase: str) -> Iterator[Figure]:
        """Its shares, and its error against the signal of the whole streams: a part of one may barely move."""
        card, floored = self._phases[phase], self._floored()
        for figure in card.figures():
            if figure.floor is not None and figure.unit != "dB":
                yield replace(figure, name=f"{figure.name}, {phase}", counted=figure.counted.replace("rows", "calls"))
        key = min((key for key in card._powers if key not in self.panel.caches), key=self._decibels)
        whole, part = (np.sum(each._powers[key], 0) for each in (self, card))
        whole[:, 3] = part[:, 3] * whole[:, 0] / np.maximum(part[:, 0], 1)
        value, floor = self.panel.views(key[0])[key[1]].decibels(whole), DB_FLOOR if key in floored else None
        name, output = f"SQNR, {phase}", self._name(key)
        yield Figure(
            name=name, output=output, value=value, unit="dB", count=card.samples, counted="streams", floor=floor
        )

    def misses(self) -> list[Miss]:
        """The worst first."""
        return sorted(self._misses, reverse=True)

    def _floored(self) -> list[Key]:
        judged = self._of_judges(lambda judge, _: judge.needs_sqnr or judge.is_guess)
        return [key for key in self._powers if key in judged or key in self.panel.others.keys() - self.panel.caches]

    def _searched(self) -> list[Key]:
        """A confident classifier hides the error of its logits, until a sample comes that it is unsure of."""
        logits = self._of_judges(lambda _, view: view.reading is Reading.LOGITS)
        return [*self._floored(), *(key for key in logits if key in self._powers)]

    def _of_judges(self, counts: Callable[[Judge, View], bool]) -> set[Key]:
        return {
            (signature, name)
            for signature, judges in self.panel.judges.items()
            for judge in judges
            for name, view in judge.views.items()
            if counts(judge, view)
        }

    def _add_powers(self, key: Key, powers: Array) -> None:
        groups, count = self._powers.setdefault(key, []), self._counts.get(key, 0)
        if count < _MOST_GROUPS:
            groups.append(powers)
        else:
            groups[count % _MOST_GROUPS] += powers
        self._counts[key] = count + 1

    def _decibels(self, key: Key) -> float:
        return self.panel.views(key[0])[key[1]].decibels(np.sum(self._powers[key], 0))

    def _name(self, key: Key) -> str:
        return "/".join(key) if len(self.panel.judges) > 1 else key[1]

    def _keep_if_worst(self, pair: Pair, judge: Judge | None) -> None:
        if judge:
            size, exhibit_of = judge.miss(self._tallies[judge][-1]), judge.exhibit
        else:
            signature = pair.sample.signature
            sqnrs = {
                name: view.sqnr(pair.expected[name], pair.actual[name])
                for name, view in self.panel.views(signature).items()
                if (signature, name) not in self.panel.caches
            }
            if not sqnrs:
                return
            name = min(sqnrs, key=sqnrs.__getitem__)
            size, exhibit_of = -sqnrs[name], partial(exhibit_of_output, name=name, sqnr_db=sqnrs[name])
        # The card has looked for NaN already. Only once it has found some is the search made again.
        broken = (name for its, name in self._broken if its == pair.sample.signature)
        is_broken = any(_non_finite(pair.actual[name]) > _non_finite(pair.expected[name]) for name in broken)
        size = np.inf if is_broken else size
        if len(self._misses) == self._most_misses and not size > self._misses[0].size:
            return
        try:
            with np.errstate(all="ignore"):
                exhibit = exhibit_of(pair)
                glimpse = glimpse_of(pair.sample, exhibit.row)
        except (ArithmeticError, LookupError, TypeError, ValueError):  # the figures must not be lost for a picture
            exhibit = Exhibit(answers=("", ""), remark="This sample has shapes or values that cannot be shown.")
            glimpse = Glimpse()
        if is_broken:
            exhibit = replace(exhibit, remark="The result holds NaN or infinity, so its answer means nothing.")
        heapq.heappush(self._misses, Miss(size, -self.samples, glimpse, exhibit))
        if len(self._misses) > self._most_misses:
            heapq.heappop(self._misses)


def _phases_of(pair: Pair) -> dict[str, Pair]:
    """The first and the last third of a stream, since drift shows only late."""
    calls = 1 + len(pair.sample.later)
    if calls < _FEWEST_CALLS:
        return {}
    sample = replace(pair.sample, later=(), labels=None)

    def part(outputs: Outputs, first: int) -> Outputs:
        return {
            name: x[len(x) * first // 3 : len(x) * (first + 1) // 3] if x.ndim and len(x) >= calls else x
            for name, x in outputs.items()
        }

    return {
        phase: Pair(sample, part(pair.expected, third), part(pair.actual, third))
        for phase, third in ((_EARLY, 0), (_LATE, 2))
    }


def _non_finite(values: Array) -> int:
    return values.size - int(np.count_nonzero(np.isfinite(values))) if values.dtype.kind == "f" else 0
