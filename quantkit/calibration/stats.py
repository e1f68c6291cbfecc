"""The statistics of a model on some data."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

from quantkit.calibration.moments import Moments
from quantkit.calibration.stats_file import Content, read_stats, write_stats
from quantkit.calibration.summary import TensorStats
from quantkit.errors import DataError
from quantkit.files import replacing

_Part = TypeVar("_Part", TensorStats, Moments)


@dataclass(frozen=True, kw_only=True, eq=False)
class Stats:
    """What `calibrate` gathered. Its methods are `save`, `load` and `merge`; its fields are internal."""

    digest: str  # of the source model
    samples: int = 0
    tensors: Mapping[str, TensorStats] = field(default_factory=dict, repr=False)
    moments: Mapping[str, Moments] = field(default_factory=dict, repr=False)  # by Patching.key

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(Path(path)) as staged:
            write_stats(staged, Content(self.digest, self.samples, self.tensors, self.moments))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls(**read_stats(Path(path))._asdict())

    def merge(self, other: "Stats") -> "Stats":
        """The statistics of both sets of samples together. Neither operand changes."""
        if other.digest != self.digest:
            raise DataError("These statistics belong to two different models. Merge only shards of one model.")
        if not (self._gathered_like(other) and other._gathered_like(self)):
            raise DataError("These statistics were gathered under different recipes. Calibrate all shards with one.")
        return Stats(
            digest=self.digest,
            samples=self.samples + other.samples,
            tensors=_merged(self.tensors, other.tensors),
            moments=_merged(self.moments, other.moments),
        )

    def _gathered_like(self, other: "Stats") -> bool:
        """A shard may lack what its samples never reached, but what both saw, they must have recorded alike."""
        for name in self.tensors.keys() & other.tensors.keys():
            mine, theirs = self.tensors[name], other.tensors[name]
            if mine.values and not theirs.values:
                return False
            if mine.histogram and theirs.histogram and mine.histogram.precision != theirs.histogram.precision:
                return False
        return all(
            [block.shape for block in self.moments[key].hessian]
            == [block.shape for block in other.moments[key].hessian]
            for key in self.moments.keys() & other.moments.keys()
        )


def _merged(first: Mapping[str, _Part], second: Mapping[str, _Part]) -> dict[str, _Part]:
    return {**first, **second} | {name: first[name].merge(second[name]) for name in first.keys() & second.keys()}
