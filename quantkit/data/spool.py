"""Checks samples and copies them once to a temporary file, which then serves any number of passes."""

import hashlib
import itertools
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, overload

import msgspec
import numpy as np
from tqdm import tqdm

from quantkit.data.batching import Batcher
from quantkit.data.item import MAX_SAMPLES, Warn
from quantkit.data.objects import read_dataset
from quantkit.errors import DataError, OutputError
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Sample, Signature

MAX_WARNINGS = 20
FEW_SAMPLES = 16


@dataclass(frozen=True, slots=True)
class _Record:
    signature: str
    seed: int
    offset: int
    size: int
    rows: int  # of its batch


class _Store:
    """Samples in a file without a name, so that even a killed process leaves nothing behind."""

    def __init__(self, file: IO[bytes], signatures: Sequence[Signature]) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._dtypes = {s.name: {port.name: port.dtype for port in s.inputs} for s in signatures}

    def append(self, signature: str, feeds: Mapping[str, Array]) -> _Record:
        packed = msgspec.msgpack.encode([(name, array.shape, _pack(array)) for name, array in feeds.items()])
        digest = hashlib.sha256(signature.encode())
        digest.update(packed)
        try:
            offset = self._file.tell()
            self._file.write(packed)
            self._file.flush()
        except OSError as error:
            with suppress(OSError):  # closing it later would try to write again, and hide this error
                self._file.close()
            raise OutputError(
                f"Cannot copy the samples to {tempfile.gettempdir()}: {error.strerror}. "
                "Give fewer samples, or set TMPDIR to a folder with room."
            ) from error
        rows = min((len(array) if array.ndim > 1 else 1 for array in feeds.values()), default=1)
        return _Record(signature, int.from_bytes(digest.digest()[:8]), offset, len(packed), max(rows, 1))

    def read(self, record: _Record) -> Sample:
        with self._lock:
            self._file.seek(record.offset)
            packed = self._file.read(record.size)
        dtypes = self._dtypes[record.signature]
        feeds = {
            name: _unpack(data, dtypes[name]).reshape(shape) for name, shape, data in msgspec.msgpack.decode(packed)
        }
        return Sample(signature=record.signature, feeds=feeds, seed=record.seed)


def _pack(array: Array) -> bytes | list[str | bytes]:
    if array.dtype == object:
        return [str(text) if isinstance(text, str) else bytes(text) for text in array.flat]
    return array.tobytes()


def _unpack(data: bytes | list[str | bytes], dtype: np.dtype[Any]) -> Array:
    return np.array(data, object) if isinstance(data, list) else np.frombuffer(data, dtype).copy()


class Spool(Sequence[Sample]):
    """Checked samples in the user's order. Each is read from disk when it is asked for."""

    def __init__(self, store: _Store, records: Sequence[_Record], warnings: Sequence[str]) -> None:
        self._store = store
        self._records = records
        self.seeds: Sequence[int] = tuple(record.seed for record in records)
        self.warnings = warnings

    def __len__(self) -> int:
        return len(self._records)

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> "Spool": ...

    def __getitem__(self, index: int | slice) -> "Sample | Spool":
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        return self._store.read(self._records[index])

    def __iter__(self) -> Iterator[Sample]:
        return map(self._store.read, self._records)

    def subset(self, indices: Iterable[int]) -> "Spool":
        return Spool(self._store, [self._records[index] for index in indices], self.warnings)


@contextmanager
def open_spool(dataset: object, signatures: Sequence[Signature], *, progress: bool) -> Iterator[Spool]:
    warnings: dict[str, None] = {}

    def warn(text: str) -> None:
        if len(warnings) < MAX_WARNINGS:
            warnings[text] = None

    with tempfile.TemporaryFile(prefix="quantkit-") as file:
        store = _Store(file, signatures)
        feeds = _checked_feeds(dataset, signatures, warn)
        with tqdm(feeds, desc="Reading", unit=" samples", leave=False, disable=None if progress else True) as bar:
            records = [store.append(signature, arrays) for signature, arrays in itertools.islice(bar, MAX_SAMPLES + 1)]
        if len(records) > MAX_SAMPLES:
            raise DataError(f"The data has over {MAX_SAMPLES:,} samples. Does it repeat for ever? Give a few hundred.")
        _refuse_empty(records, signatures)
        _warn_if_poor(records, warn)
        yield Spool(store, records, tuple(warnings))


def _checked_feeds(
    dataset: object, signatures: Sequence[Signature], warn: Warn
) -> Iterator[tuple[str, Mapping[str, Array]]]:
    batchers = {signature.name: Batcher(signature.inputs, warn) for signature in signatures}
    for signature, item in read_dataset(dataset, signatures, warn):
        yield from ((signature.name, feeds) for feeds in batchers[signature.name].add(item))
    for name, batcher in batchers.items():
        yield from ((name, feeds) for feeds in batcher.finish())


def _refuse_empty(records: Sequence[_Record], signatures: Sequence[Signature]) -> None:
    fed = {record.signature for record in records}
    starved = [signature.name for signature in signatures if signature.inputs and signature.name not in fed]
    if starved or not records:
        which = f" for the signature {starved[0]!r}" if records else ""
        raise DataError(f"The data{which} is empty. Give some samples; a generator that was read before is spent.")


def _warn_if_poor(records: Sequence[_Record], warn: Warn) -> None:
    for signature in dict.fromkeys(record.signature for record in records):
        own = [record for record in records if record.signature == signature]
        which = f" for {signature!r}" if len(own) < len(records) else ""
        distinct = len({record.seed for record in own})
        rows = sum(record.rows for record in own)
        if distinct == 1 < len(own):
            warn(f"All {len(own)} samples{which} are alike. Give different ones, like those that the model will see.")
        elif distinct < min(FEW_SAMPLES, len(own) // 2):
            warn(f"Only {distinct} of the {len(own)} samples{which} differ. Give 100 or more different ones.")
        elif rows < FEW_SAMPLES:
            warn(
                f"The data{which} has only {rows} sample{'s' * (rows > 1)}, which may not show all that the model "
                "will see. Give 100 or more."
            )
