"""Takes back what prepare has trimmed, for the calls that need a model's inner tensors as the source has them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from quantkit.data.trials import opened_if_needed
from quantkit.errors import RuntimeRefusal
from quantkit.model.arithmetic import Array
from quantkit.model.backend import Artifact, Backend
from quantkit.model.signature import Sample
from quantkit.model.trimming import DEAD_CHANNELS, UNREAD_PIXELS
from quantkit.pipeline.opened import Opened

_Sides = tuple[int, int]  # the numbers of channels and of pixels


def untrimmed(opened: Opened) -> Opened:
    """Stored statistics hold all channels and pixels, since another release or target may keep other ones."""
    return _without(opened, (DEAD_CHANNELS, UNREAD_PIXELS)) if opened.backend.rewrites.trimming else opened


def trimmed_like(opened: Opened, artifact: Artifact, samples: Sequence[Sample]) -> Opened:
    """Trimmed only as far as the file is. It may be another tool's, or an earlier release's."""
    backend = opened.backend
    trimming = backend.rewrites.trimming
    if trimming is None:
        return opened
    try:
        shapes = _shapes(backend, artifact, [*trimming.channels, *trimming.strides], samples)
    except RuntimeRefusal:
        return untrimmed(opened)
    absent = []
    for rewrite, names, side in ((DEAD_CHANNELS, trimming.channels, 0), (UNREAD_PIXELS, trimming.strides, 1)):
        agreements = {ours[side] == theirs[side] for name, (ours, theirs) in shapes.items() if name in names}
        if names and agreements != {True}:
            absent.append(rewrite)
    return _without(opened, absent) if absent else opened


def _shapes(
    backend: Backend, artifact: Artifact, tensors: Sequence[str], samples: Sequence[Sample]
) -> dict[str, tuple[_Sides, _Sides]]:
    """In the prepared model and in the file, of the tensors that both show."""
    graph, shapes = backend.graph, {}
    names = [name for name in dict.fromkeys(tensors) if not graph.tensors[name].nested]
    firsts = (next((each for each in samples if each.signature == own.name), None) for own in backend.signatures)
    with opened_if_needed(backend.original) as run:
        calls = [first.workload.typical_calls(first, run)[0] for first in firsts if first]
    with backend.observe(names, ()) as observe, artifact.open(taps=names) as runner:
        for call in calls:
            ours, theirs = observe(call), runner.tap(call)
            for name in set(names).intersection(ours, theirs):
                axis = graph.tensors[name].channel_axis
                if ours[name].size and theirs[name].size and ours[name].ndim == theirs[name].ndim:
                    shapes[name] = _sides(ours[name], axis), _sides(theirs[name], axis)
    return shapes


def _sides(values: Array, channel_axis: int) -> _Sides:
    return values.shape[channel_axis], values.size // values.shape[channel_axis]


def _without(opened: Opened, names: Collection[str]) -> Opened:
    backend = opened.backend
    return replace(opened, backend=backend.with_rewrites(backend.rewrites.without(names)))
