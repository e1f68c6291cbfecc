"""Streams samples through a backend's aggregators."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Never

import numpy as np
from tqdm import tqdm

from quantkit.calibration.collectors import MomentsCollector, TensorCollector
from quantkit.calibration.request import StatsRequest
from quantkit.calibration.stats import Stats
from quantkit.data.masks import Marks, is_mask, mask_marks
from quantkit.data.spool import count_calls
from quantkit.data.trials import float_runs, opened_if_needed
from quantkit.model.arithmetic import Array
from quantkit.model.backend import Backend
from quantkit.model.signature import Sample
from quantkit.model.workload import Run


def gather(backend: Backend, samples: Sequence[Sample], request: StatsRequest, progress: bool) -> Stats:
    count, hidden = count_calls(samples), None if progress else True
    if not (request.tensors or request.moments):
        return Stats(digest=backend.digest, samples=count)
    whole = set(request.whole)
    tensors = {
        name: TensorCollector(detail, request.channel_axes[name], whole=name in whole)
        for name, detail in request.tensors.items()
    }
    moments = {patching: MomentsCollector(patching, block) for patching, block in request.moments.items()}
    marks = _padding_marks(backend, samples) if whole else {}
    with backend.observe(request.whole, request.extremes) as observe, opened_if_needed(backend.original) as run:
        for sample in _calls(
            samples, run, tqdm(desc="Calibrating", total=count, unit="sample", leave=False, disable=hidden)
        ):
            seen = {name: values for name, values in observe(sample).items() if values.size}
            mask = _real_tokens(sample, marks)
            real = {name: _without_padding(values, mask) if name in whole else values for name, values in seen.items()}
            for name in seen.keys() & tensors.keys():
                tensors[name].add(seen[name], real[name], sample.seed)
            for patching, collector in moments.items():
                if patching.tensor in seen:
                    collector.add((seen if patching.window else real)[patching.tensor], sample.seed)
    tensor_stats = {name: collector.finish() for name, collector in tensors.items()}
    moment_stats = {patching.key: collector.finish() for patching, collector in moments.items()}
    return Stats(
        digest=backend.digest,
        samples=count,
        tensors={name: found for name, found in tensor_stats.items() if found},
        moments={key: found for key, found in moment_stats.items() if found},
    )


def _calls(episodes: Sequence[Sample], run: Run, bar: "tqdm[Never]") -> Iterator[Sample]:
    """The bar counts those that the data gives. A decoder adds its own."""
    with bar:
        for episode in episodes:
            for number, call in enumerate(episode.workload.calls(episode, run)):
                yield call
                bar.update(number <= len(episode.later))


def _padding_marks(backend: Backend, samples: Sequence[Sample]) -> dict[tuple[str, str], Marks | None]:
    """By signature and input, how each mask that pads a sample marks the real tokens."""
    masks = {(each.name, port.name) for each in backend.signatures for port in each.inputs if is_mask(port.name)}
    marks: dict[tuple[str, str], Marks | None] = {}
    with float_runs(backend.original) as run:
        for sample in samples:
            if len(marks) == len(masks):
                break
            for name, values in sample.feeds.items():
                if (sample.signature, name) in masks - marks.keys() and _pads(values):
                    marks[sample.signature, name] = mask_marks(partial(run, sample.signature), sample.feeds, name)
    return marks


def _pads(values: Array) -> bool:
    """Whether it is [batch, length] of ones and zeros, which change at most once in a row."""
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        return False
    ones = values == 1
    changes = np.count_nonzero(np.diff(ones), axis=1)
    return bool(changes.max(initial=0) == 1 and not values[~ones].any())


def _real_tokens(sample: Sample, marks: Mapping[tuple[str, str], Marks | None]) -> Array | None:
    """[batch, length] of bool for a padded batch. Where a mask's meaning is not known, all tokens count."""
    for name, values in sample.feeds.items():
        known = marks.get((sample.signature, name))
        if known and {known.real, known.padded} == {0, 1} and _pads(values):
            return np.asarray(values == known.real)
    return None


def _without_padding(values: Array, mask: Array | None) -> Array:
    """Drops the rows of padded tokens from a tensor that has one row for each token."""
    if mask is None or values.shape[:-1] not in (mask.shape, (math.prod(mask.shape),)):
        return values
    return np.asarray(values.reshape(mask.size, -1)[mask.ravel()])
