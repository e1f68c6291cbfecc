"""Finds out, by trial on the float model, whether any answer depends on the tokens at padded positions."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from quantkit.data.masks import is_mask
from quantkit.errors import RuntimeRefusal
from quantkit.model.arithmetic import Array
from quantkit.model.backend import Runner
from quantkit.model.padding import IdlePadding
from quantkit.model.signature import Sample
from quantkit.model.workload import Outputs

_INDEX_TYPES = (np.int32, np.int64)


def idle_padding(
    runner: Runner, sample: Sample, *, reads_real_rows_only: bool
) -> tuple[IdlePadding, dict[Sample, Outputs]] | None:
    """Ids must count, and not at all once the mask is 0 there. The padded calls come back with their answers."""
    padding = _candidate(sample)
    if padding is None:
        return None
    answers = {}
    try:
        for call in _padded_calls(_with_two_rows(runner, sample, padding), padding):
            answers[call] = outputs = runner.run(call)
            if reads_real_rows_only:
                shape = call.feeds[padding.mask].shape
                padding = replace(padding, token_outputs=tuple(n for n in outputs if outputs[n].shape[:2] == shape))
            if not _are_alike(*(padding.cleared(call, each) for each in (outputs, runner.run(padding.filled(call))))):
                return None
        unmasked = {padding.mask: np.ones_like(call.feeds[padding.mask])}
        if _are_alike(*(runner.run(_with(each, unmasked)) for each in (call, padding.filled(call)))):
            return None  # the trial has shown nothing
    except RuntimeRefusal:
        return None
    return padding, answers


def _padded_calls(sample: Sample, padding: IdlePadding) -> Iterator[Sample]:
    """Padded on the left, with holes, and on the right."""
    mask = sample.feeds[padding.mask]
    places = np.arange(mask.shape[1])
    half = max(int(np.count_nonzero(mask[-1])), 2) // 2
    for real in (places >= half, places % 3 != 1, places < half):
        changed = np.ones_like(mask)
        changed[-1] = real  # the rows before it have no padding, so that a mix-up of the rows shows
        ids = {name: _unlike_the_first(sample.feeds[name], changed == 0) for name in padding.ids}
        yield _with(sample, {padding.mask: changed, **ids})


def _unlike_the_first(ids: Array, where: Array) -> Array:
    """Made-up ids are all the same. A smaller one is in every table that holds them."""
    return np.asarray(ids - (where & (ids == ids[:, :1]) & (ids > 0)))


def _candidate(sample: Sample) -> IdlePadding | None:
    masks = [name for name in sample.feeds if is_mask(name)]
    if len(masks) != 1:
        return None
    mask = sample.feeds[masks[0]]
    if mask.ndim != 2 or not mask.size or mask.dtype not in (*_INDEX_TYPES, np.float32, np.bool_):
        return None
    like_mask = (name for name, values in sample.feeds.items() if values.shape == mask.shape and name not in masks)
    ids = tuple(name for name in like_mask if sample.feeds[name].dtype in _INDEX_TYPES)
    return IdlePadding(signature=sample.signature, mask=masks[0], ids=ids) if ids else None


def _with_two_rows(runner: Runner, sample: Sample, padding: IdlePadding) -> Sample:
    """The first row twice, or the sample as it is where the model takes no other batch."""
    rows = len(sample.feeds[padding.mask])
    twice = _with(sample, {name: x[[0, 0]] for name, x in sample.feeds.items() if x.shape[:1] == (rows,)})
    try:
        runner.run(twice)
    except RuntimeRefusal:
        return sample
    return twice


def _with(sample: Sample, feeds: dict[str, Array]) -> Sample:
    return replace(sample, feeds={**sample.feeds, **feeds})


def _are_alike(one: Outputs, other: Outputs) -> bool:
    return all(np.array_equal(one[name], other[name]) for name in one)
