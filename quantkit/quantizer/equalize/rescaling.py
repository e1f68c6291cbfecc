"""Evens out the channels of activations by moving their sizes into weights: equalization and smoothing."""

from dataclasses import dataclass, field

import numpy as np

from quantkit.calibration.stats import Stats
from quantkit.model.arithmetic import Array
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.quantizer.equalize.channel_scales import ChannelScaleSearch, ChannelScaling
from quantkit.quantizer.equalize.groups import ChannelGroup, absorbs, closed_groups, input_channels, observed_channels
from quantkit.quantizer.job import Choices, Job
from quantkit.quantizer.placement.modes import ends_in_float, read_as_float

# How far the noise must fall to pay for a multiplication at run time. Beside a matrix product it costs less.
_GAIN_FOR_MATMUL, _GAIN_FOR_CONV = 1.15, 2.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Rescaling:
    """Each array has one number for each channel."""

    tensors: dict[str, Array] = field(default_factory=dict)  # stored divided; writers and readers take that in
    entries: dict[str, Array] = field(default_factory=dict)  # by unit: it divides its float input at run time
    exits: dict[str, Array] = field(default_factory=dict)  # by unit: it multiplies its output back at run time
    centres: dict[str, Array] = field(default_factory=dict)  # by unit: subtracted from its undivided input

    def of_input(self, unit: Unit) -> Array | None:
        return self.entries.get(unit.name, self.tensors.get(unit.inputs[0])) if unit.inputs else None

    def of_output(self, unit: Unit, tensor: str) -> Array | None:
        return self.exits.get(unit.name, self.tensors.get(tensor))


def rescale(job: Job, stats: Stats, choices: Choices, search: ChannelScaleSearch) -> Rescaling:
    result, closed = Rescaling(), set[str]()

    def centre(group: ChannelGroup, found: ChannelScaling) -> None:
        result.centres.update({unit.name: search.centre(unit.inputs[0]) for unit in group.readers if found.centred})

    for group in closed_groups(job, choices, stats):
        closed.update(group.channels)
        is_free = not any(job.graph.producers[name].gates_itself for name in group.channels)
        if (found := search.for_group(group, choices, stored=True)).gain > (1 if is_free else _GAIN_FOR_CONV):
            result.tensors.update({name: found.channel_scales[indices] for name, indices in group.channels.items()})
            centre(group, found)
    if not job.target.writes_channel_scales or job.recipe.integer_only:
        return result
    for tensor in job.graph.tensors:
        if tensor in closed or (count := observed_channels(stats, tensor)) < 2:
            continue
        if readers := _dividing_readers(job, choices, tensor, count):
            group = ChannelGroup(channels={tensor: np.arange(count)}, readers=readers)
            least_gain = _GAIN_FOR_MATMUL if all(unit.kind is Kind.MATMUL for unit in readers) else _GAIN_FOR_CONV
            if (found := search.for_group(group, choices, stored=False)).gain > least_gain:
                result.entries.update({unit.name: found.channel_scales for unit in readers})
                centre(group, found)
        writer = _dividing_writer(job, choices, tensor)
        if writer and (found := search.for_float_readers(tensor)).gain > _GAIN_FOR_CONV:
            result.exits[writer.name] = found.channel_scales
    return result


def _dividing_readers(job: Job, choices: Choices, tensor: str, channels: int) -> list[Unit]:
    """Readers of a float tensor can divide it just before they round it."""
    writer = job.graph.producers.get(tensor)
    if writer and choices[writer.name].mode is Mode.STATIC and not ends_in_float(job, choices, writer):
        return []
    if tensor in job.graph.inputs and job.recipe.io != "float":
        return []
    readers = job.graph.readers(tensor)
    return [unit for unit in readers if absorbs(job, choices, unit, tensor) and input_channels(unit) == channels]


def _dividing_writer(job: Job, choices: Choices, tensor: str) -> Unit | None:
    """A kernel that must round its output for float readers can round each channel on a scale of its own."""
    writer = job.graph.producers.get(tensor)
    if not writer or choices[writer.name].mode is not Mode.STATIC or ends_in_float(job, choices, writer):
        return None
    return writer if read_as_float(job, choices, writer) and absorbs(job, choices, writer, tensor) else None
