"""Takes back what prepare has trimmed, for the calls that need a model's inner tensors as the source has them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from quantkit.data.trials import opened_if_needed
from quantkit.errors import RuntimeRefusal
from quantkit.model.backend import Artifact
from quantkit.model.signature import Sample
from quantkit.model.trimming import DEAD_CHANNELS, UNREAD_PIXELS
from quantkit.pipeline.opened import Opened


def untrimmed(opened: Opened) -> Opened:
    """Stored statistics hold all channels and pixels, since another release or target may keep other ones."""
    return _without(opened, (DEAD_CHANNELS, UNREAD_PIXELS)) if opened.backend.rewrites.trimming else opened


def trimmed_like(opened: Opened, artifact: Artifact, samples: Sequence[Sample]) -> Opened:
    """Trimmed only as far as the file is. It may be another tool's, or an earlier release's."""
    backend = opened.backend
    trimming = backend.rewrites.trimming
    if trimming is None:
        return opened
    names = [name for name in (*trimming.channels, *trimming.strides) if not backend.graph.tensors[name].nested]
    try:
        with opened_if_needed(backend.original) as run:
            call = samples[0].workload.typical_calls(samples[0], run)[0]
        with backend.observe(names, ()) as observe:
            ours = {name: values.shape for name, values in observe(call).items()}
        with artifact.open(taps=names) as runner:
            theirs = {name: values.shape for name, values in runner.tap(call).items() if name in ours}
    except RuntimeRefusal:
        return untrimmed(opened)
    alike: dict[str, list[bool]] = {DEAD_CHANNELS: [], UNREAD_PIXELS: []}
    for name, shape in theirs.items():
        axis = backend.graph.tensors[name].channel_axis
        if name in trimming.channels:
            alike[DEAD_CHANNELS].append(len(shape) == len(ours[name]) and shape[axis] == ours[name][axis])
        if name in trimming.strides:
            alike[UNREAD_PIXELS].append(
                len(shape) == len(ours[name]) and _pixels(shape, axis) == _pixels(ours[name], axis)
            )
    applied = {DEAD_CHANNELS: trimming.channels, UNREAD_PIXELS: trimming.strides}
    absent = [rewrite for rewrite, found in alike.items() if applied[rewrite] and not (found and all(found))]
    return _without(opened, absent) if absent else opened


def _pixels(shape: tuple[int, ...], channel_axis: int) -> int:
    return math.prod(shape) // max(shape[channel_axis], 1)


def _without(opened: Opened, names: Collection[str]) -> Opened:
    backend = opened.backend
    return replace(opened, backend=backend.with_rewrites(backend.rewrites.without(names)))
