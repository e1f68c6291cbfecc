"""The statistics of a model on some data."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

from quantkit.calibration.anchors import Anchors
from quantkit.calibration.moments import Moments
from quantkit.calibration.purpose import Purpose
from quantkit.calibration.stats_file import Content, holds_stats, read_stats, write_stats
from quantkit.calibration.summary import TensorStats
from quantkit.errors import DataError, OutputError
from quantkit.files import check_writable, replacing

_Part = TypeVar("_Part", TensorStats, Moments)
_FEWEST_ROWS = 3  # the extremes and the mean of one or two rows are those rows


@dataclass(frozen=True, kw_only=True, eq=False)
class Stats:
    """What `calibrate` gathered. Its methods are `save`, `load` and `merge`; its fields are internal."""

    digest: str  # of the source model
    samples: int = 0
    tensors: Mapping[str, TensorStats] = field(default_factory=dict, repr=False)
    moments: Mapping[str, Moments] = field(default_factory=dict, repr=False)  # by Patching.key
    # What lets them serve a later run. Those of version 1 have none of it.
    content_digest: str | None = None  # of the source model without its metadata
    purpose: Purpose | None = None
    anchors: Anchors = field(default_factory=dict, repr=False)
    sources: frozenset[Path] = field(default=frozenset(), repr=False)  # the files that were read; never saved

    def save(self, path: str | os.PathLike[str]) -> None:
        if self._fewest_rows() < _FEWEST_ROWS:
            raise DataError(
                f"These statistics rest on fewer than {_FEWEST_ROWS} samples, which could be read back from the file."
                " Calibrate on more, or merge them with others before you save."
            )
        path = Path(path)
        check_stats_path(path)
        # The file that they were loaded from is a source too, and may be brought up to date.
        with replacing(path, () if holds_stats(path) else self.sources) as staged:
            write_stats(staged, Content(*(getattr(self, name) for name in Content._fields)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls(**read_stats(Path(path))._asdict(), sources=frozenset([Path(path).absolute()]))

    def merge(self, other: "Stats") -> "Stats":
        """The statistics of both sets of samples together. Neither operand changes."""
        if other.digest != self.digest and not (self.content_digest and self.content_digest == other.content_digest):
            raise DataError("These statistics belong to two different models. Merge only shards of one model.")
        if not (self._gathered_like(other) and other._gathered_like(self)):
            purposes = f", for {self.purpose} and for {other.purpose}" if self.purpose and other.purpose else ""
            raise DataError(
                f"These statistics were gathered under different recipes{purposes}. Calibrate all shards with one."
            )
        return dataclasses.replace(
            self,
            samples=self.samples + other.samples,
            tensors=_merged(self.tensors, other.tensors),
            moments=_merged(self.moments, other.moments),
            content_digest=self.content_digest or other.content_digest,
            purpose=self.purpose or other.purpose,
            anchors={**other.anchors, **self.anchors},
            sources=self.sources | other.sources,
        )

    def _gathered_like(self, other: "Stats") -> bool:
        """A shard may lack what its samples never reached, but what both saw, they must have recorded alike."""
        differ = self.purpose and other.purpose and self.purpose != other.purpose
        if differ and (self.tensors.keys(), self.moments.keys()) != (other.tensors.keys(), other.moments.keys()):
            return False
        for name in self.tensors.keys() & other.tensors.keys():
            mine, theirs = self.tensors[name], other.tensors[name]
            if mine.values and not theirs.values:
                return False
            if mine.histogram and theirs.histogram and mine.histogram.precision != theirs.histogram.precision:
                return False
        return all(self.moments[key].blocks == other.moments[key].blocks for key in self.moments.keys() & other.moments)

    def _fewest_rows(self) -> int:
        """Of all the figures that are kept for each channel, the fewest rows that one was taken from."""
        histograms = [seen.histogram for seen in self.tensors.values() if seen.histogram]
        rows = [int(histogram.counts[0].sum()) for histogram in histograms if len(histogram.low) > 1]
        return min([*rows, *(moments.count for moments in self.moments.values())], default=_FEWEST_ROWS)


def check_stats_path(path: Path) -> None:
    """Statistics may have any name, so a slip of the hand can name a model or a sample."""
    check_writable(path)
    if path.suffix.lower() != ".stats" and path.is_file() and path.stat().st_size and not holds_stats(path):
        raise OutputError(f"Writing {path} would destroy a file that holds no statistics. Choose another name.")


def _merged(first: Mapping[str, _Part], second: Mapping[str, _Part]) -> dict[str, _Part]:
    return {**first, **second} | {name: first[name].merge(second[name]) for name in first.keys() & second.keys()}
