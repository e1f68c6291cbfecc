"""Takes back what prepare has trimmed, for the calls that need a model's inner tensors as the source has them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from quantkit.calibration.patches import by_channel
from quantkit.data.trials import opened_if_needed
from quantkit.errors import RuntimeRefusal
from quantkit.model.arithmetic import Array
from quantkit.model.backend import Artifact, Backend
from quantkit.model.signature import Sample
from quantkit.model.trimming import DEAD_CHANNELS, UNREAD_PIXELS
from quantkit.pipeline.opened import Opened

_FEWEST_PIXELS = 16  # for a correlation
_RELATED = 0.7  # a correlation that rounding stays above, and two channels of one layer mostly below


def untrimmed(opened: Opened) -> Opened:
    """Stored statistics hold all channels and pixels, since another release or target may keep other ones."""
    return _without(opened, (DEAD_CHANNELS, UNREAD_PIXELS)) if opened.backend.rewrites.trimming else opened


def trimmed_like(opened: Opened, artifact: Artifact, samples: Sequence[Sample]) -> Opened:
    """Trimmed only as far as the file is. It may be another tool's, or an earlier release's."""
    backend = opened.backend
    trimming = backend.rewrites.trimming
    if trimming is None:
        return opened
    found: dict[str, set[bool]] = {DEAD_CHANNELS: set(), UNREAD_PIXELS: set()}
    try:
        for name, ours, theirs in _tapped(backend, artifact, [*trimming.channels, *trimming.strides], samples):
            if name in trimming.channels:
                found[DEAD_CHANNELS].add(_are_same_channels(ours, theirs))
            if name in trimming.strides:
                found[UNREAD_PIXELS].add(ours.shape[1] == theirs.shape[1])
    except RuntimeRefusal:
        return untrimmed(opened)
    applied = {DEAD_CHANNELS: trimming.channels, UNREAD_PIXELS: trimming.strides}
    absent = [rewrite for rewrite, tensors in applied.items() if tensors and found[rewrite] != {True}]
    return _without(opened, absent) if absent else opened


def _tapped(
    backend: Backend, artifact: Artifact, tensors: Sequence[str], samples: Sequence[Sample]
) -> Iterator[tuple[str, Array, Array]]:
    """Each tensor that both show, in the prepared model and in the file, as [channels, pixels]."""
    graph = backend.graph
    names = [name for name in dict.fromkeys(tensors) if not graph.tensors[name].nested]
    firsts = (next((each for each in samples if each.signature == own.name), None) for own in backend.signatures)
    with opened_if_needed(backend.original) as run:
        calls = [first.workload.typical_calls(first, run)[0] for first in firsts if first]
    with backend.observe(names, ()) as observe, artifact.open(taps=names) as runner:
        for call in calls:
            both = observe(call), runner.tap(call)
            for name in (name for name in names if all(name in side and side[name].size for side in both)):
                ours, theirs = (
                    by_channel(side[name], graph.tensors[name].channel_axis).swapaxes(0, 1) for side in both
                )
                yield name, ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1)


def _are_same_channels(ours: Array, theirs: Array) -> bool:
    """Another release may have kept as many, but other ones. The file may hold each at a scale of its own."""
    if ours.shape != theirs.shape or ours.shape[1] < _FEWEST_PIXELS:
        return len(ours) == len(theirs)
    ours, theirs = (values - values.mean(1, np.float64, keepdims=True) for values in (ours, theirs))
    norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    correlations = (ours * theirs).sum(1)[norms > 0] / norms[norms > 0]
    return bool(not correlations.size or np.median(correlations) > _RELATED)


def _without(opened: Opened, names: Collection[str]) -> Opened:
    backend = opened.backend
    return replace(opened, backend=backend.with_rewrites(backend.rewrites.without(names)))
