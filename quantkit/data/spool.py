"""Checks samples and copies them once to a temporary file, which then serves any number of passes."""

import itertools
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import cast, overload

from tqdm import tqdm

from quantkit.data.batching import Batcher
from quantkit.data.datasets import read_dataset
from quantkit.data.episodes import LOOKED_AT, with_optional_state, workload_of
from quantkit.data.files.model_folder import ModelFolder
from quantkit.data.files.tokenizer import token_decoder
from quantkit.data.frames import Framer
from quantkit.data.item import MAX_SAMPLES, Call, Feeds, Item
from quantkit.data.options import Described
from quantkit.data.preview import describe
from quantkit.data.review import Notes, Record, episode_of, review
from quantkit.data.store import Store
from quantkit.data.trials import Run, float_runs
from quantkit.model.backend import Artifact
from quantkit.model.signature import Decode, Sample, Signature
from quantkit.model.workload import Outputs
from quantkit.sources import note_read
from quantkit.workloads.feedback import Loops
from quantkit.workloads.generation import Generation
from quantkit.workloads.stream import with_empty_state

_MOST_STREAMED_CALLS = 20_000  # to calibrate on, unless the user gives a count
_MOST_EPISODE_BYTES = 2**27  # an episode is in memory as a whole, so a longer stream starts over


class Spool(Sequence[Sample]):
    """Checked samples in the user's order. Each is read from disk when it is asked for."""

    def __init__(
        self, store: Store, records: Sequence[Record], warnings: Sequence[str], files: frozenset[Path]
    ) -> None:
        self._store = store
        self.records = records
        self.seeds: Sequence[int] = tuple(record.episode_seed for record in records)
        self.warnings = warnings
        self.files = files  # absolute paths of all the samples on offer, and of the files that say how to read them
        self.applied: frozenset[str] = frozenset()  # the options that bore on them

    def __len__(self) -> int:
        return len(self.records)

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> "Spool": ...

    def __getitem__(self, index: int | slice) -> "Sample | Spool":
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        return self._store.read(self.records[index])

    def __iter__(self) -> Iterator[Sample]:
        return map(self._store.read, self.records)

    def play_as(self, generation: Generation, model: Artifact, decode: Decode | None, progress: bool) -> None:
        """Makes each sample an episode of the `generation`, whose course the float `model` sets."""
        store, name = self._store, generation.data_signature.name
        store.workloads[name] = generation
        ordered = self.subset(sorted(range(len(self)), key=self.seeds.__getitem__))
        bar = tqdm(ordered, "Running float", unit=" samples", leave=False, disable=None if progress else True)
        with model.open() as runner, bar:
            store.workloads[name] = generation.rehearsed(bar, runner.run)
        store.encodings[name] = replace(store.encodings[name], decode=decode or store.encodings[name].decode)

    def subset(self, indices: Iterable[int]) -> "Spool":
        return self.of_records([self.records[index] for index in indices])

    def of_records(self, records: Sequence[Record]) -> "Spool":
        return Spool(self._store, records, self.warnings, self.files)


def count_calls(samples: Sequence[Sample]) -> int:
    if isinstance(samples, Spool):  # without reading them
        return sum(1 + len(record.later) for record in samples.records)
    return sum(1 + len(sample.later) for sample in samples)


@contextmanager
def open_spool(
    dataset: object,
    signatures: Sequence[Signature],
    *,
    progress: bool,
    judged: bool = False,
    model: Artifact | None = None,
    metadata: Mapping[str, str] | None = None,
    loops: Mapping[str, Loops] | None = None,
    folder: Path | None = None,
    generation: Generation | None = None,
) -> Iterator[Spool]:
    """`judged` marks data that only evaluates a result. Readings are tried on the float `model`.

    `loops` tell, by signature, what may carry its state. The model's side files lie in `folder`. For one that
    runs in a loop, the data fills only what its `generation` begins with.
    """
    notes = Notes()
    notes.judged = judged
    if generation:
        signatures, loops = [generation.data_signature], None
    notes.folder = ModelFolder(folder, bool(generation and generation.continues_text)).for_model(signatures)
    loops = {name: each for name, each in (loops or {}).items() if each}
    signatures = [with_optional_state(each, loops.get(each.name, Loops())) for each in signatures]
    notes.streams = bool(loops)
    most, read = MAX_SAMPLES + 1, dataset
    if any(each.is_likely for each in loops.values()) and isinstance(dataset, Described):
        # Of streams, a count takes the first calls.
        most = cast(int, dataset.flags.get("count", most if judged else _MOST_STREAMED_CALLS))
        read = Described(dataset.dataset, {name: value for name, value in dataset.flags.items() if name != "count"})
    items = read_dataset(read, signatures, notes, metadata or {})
    with copy_items(items, signatures, notes, progress=progress, model=model, loops=loops, most=most) as spool:
        note_read(spool.files)
        spool.applied = notes.applied
        flags = dataset.flags if isinstance(dataset, Described) else ()
        notes.warn(*(f"The option {name} does not apply to this data." for name in flags if name not in notes.applied))
        notes.show_first_samples(progress=progress)
        spool.warnings = review(spool.records, signatures, notes, judged=judged)
        if generation and model:
            spool.play_as(generation, model, None if generation.continues_text else token_decoder(folder), progress)
        yield spool


@contextmanager
def copy_items(
    items: Iterable[tuple[Signature, Item]],
    signatures: Sequence[Signature],
    notes: Notes,
    *,
    progress: bool,
    model: Artifact | None = None,
    loops: Mapping[str, Loops] | None = None,
    most: int = MAX_SAMPLES + 1,
) -> Iterator[Spool]:
    loops = loops or {}
    with tempfile.TemporaryFile(prefix="quantkit-") as file:
        store = Store(file, signatures)
        with float_runs(model) if model else nullcontext() as run:
            runs = {each.name: run and _with_state(run, each.name, loops.get(each.name)) for each in signatures}
            feeds = itertools.islice(_checked_feeds(items, signatures, notes, runs, loops, store), most)
            with tqdm(feeds, desc="Reading", unit=" samples", leave=False, disable=None if progress else True) as bar:
                calls = [(store.append(signature, call), call.begins) for signature, call in bar]
            if len(calls) == most == _MOST_STREAMED_CALLS:
                notes.warn(f"Took the first {most:,} calls of the streams. The option count takes another number.")
            records = [record for record, _ in calls if record.signature not in loops]
            for name, found in loops.items():
                own = [call for call in calls if call[0].signature == name]
                records += _episodes(store, own, found, cast(Run, runs[name])) if own else []
        store.review_labels(notes.warn)
        yield Spool(store, records, (), notes.files)


def _with_state(run: Callable[[str, Feeds], Outputs | None], signature: str, loops: Loops | None) -> Run:
    return lambda feeds: run(signature, with_empty_state(feeds, list(loops.feedback)) if loops else feeds)


def _episodes(store: Store, calls: Sequence[tuple[Record, bool]], loops: Loops, run: Run) -> list[Record]:
    """Joins the calls of one signature that follow each other. Each comes with whether its reader began anew."""
    first = [store.read_call(record)[0] for record, _ in calls[:LOOKED_AT]]
    store.workloads[calls[0][0].signature], may_follow = workload_of(first, loops, run)
    episodes: list[list[Record]] = []
    size = 0
    for record, begins in calls:
        size += record.size
        if begins or not episodes or size > _MOST_EPISODE_BYTES or not may_follow(store.read_call(record)[0]):
            episodes.append([])
            size = record.size
        episodes[-1].append(record)
    return [episode_of(episode) for episode in episodes]


def _checked_feeds(
    items: Iterable[tuple[Signature, Item]],
    signatures: Sequence[Signature],
    notes: Notes,
    runs: Mapping[str, Run | None],
    streaming: Collection[str],
    store: Store,
) -> Iterator[tuple[str, Call]]:
    axis = 0 if notes.folder.continues_text else None  # a causal model has Hugging Face's layout, and is slow to try
    batchers = {
        each.name: Batcher(each.inputs, notes.warn, runs[each.name], store.classes, axis) for each in signatures
    }
    first: dict[str, Item] = {}

    def noted(name: str, feeds: Call) -> tuple[str, Call]:
        if name not in notes.first_samples:
            notes.first_samples = {**notes.first_samples, name: describe(feeds, first[name].text, first[name].remark)}
        return name, feeds

    framers = {
        each.name: Framer(each.inputs, run)
        for each in signatures
        if each.name in streaming and (run := runs[each.name])
    }
    for signature, whole in items:
        name = signature.name
        for item in framers[name].split(whole) if name in framers else [whole]:
            first.setdefault(name, item)
            store.encodings.setdefault(name, item.encoding)
            for number, call in enumerate(batchers[name].add(item)):
                call.begins = item.begins and not number
                yield noted(name, call)
    for name, batcher in batchers.items():
        yield from (noted(name, feeds) for feeds in batcher.finish())
        if batcher.feeder.has_normalized:
            notes.applied |= {"normalize"}
