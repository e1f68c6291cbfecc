"""The record of what prepare has trimmed off a model's inner tensors: dead channels, and pixels that nothing reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantkit.model.arithmetic import Array
from quantkit.model.graph import Graph

Strides = tuple[int, ...]  # one for each spatial axis

# The names that `Rewrites` knows the two by.
DEAD_CHANNELS = "channels.remove_dead_channels"
UNREAD_PIXELS = "pixels.skip_unread_pixels"


@dataclass(frozen=True, kw_only=True, eq=False)
class Trimming:
    """Units and tensors keep their names. A trimmed tensor holds a part of the source's values, in their order."""

    whole: Graph  # as it was before
    channels: Mapping[str, Array] = field(default_factory=dict)  # by tensor: the source's number of each that remains
    strides: Mapping[str, Strides] = field(default_factory=dict)  # by tensor: it holds the pixels at their multiples
    subsampled: Mapping[str, str] = field(default_factory=dict)  # for each new tensor, the one whose pixels it picks
    notes: tuple[str, ...] = ()  # for the report
