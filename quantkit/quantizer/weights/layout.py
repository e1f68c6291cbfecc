"""Exact rewrites that bring a convolution's channel counts to those of the target's fast kernel.

They only insert zeros between runs of weights. Bounded pairs survive that: a run of an even length keeps its pairs,
and with an odd one all neighbours are bounded.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from quantkit.model.arithmetic import Array, QuantizedWeights
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.model.plan import Plan, Relayout, UnitPlan
from quantkit.quantizer.equalize.groups import input_channels, output_channels
from quantkit.quantizer.job import Job
from quantkit.quantizer.partition import connected

_MOST_GROWTH = 2.0  # of a tensor's channels; the fast kernels are two to three times as fast as the general ones
_ELEMENTWISE = (Kind.MUL, Kind.POINTWISE, Kind.SIGMOID, Kind.TANH)


def for_fast_kernels(job: Job, plan: Plan) -> Plan:
    units, widths = dict(plan.units), dict(_wider_tensors(job, plan))
    for unit in job.graph.units:
        if (channel_scales := units[unit.name].gate_channel_scales) is not None and (
            width := widths.get(unit.inputs[0])
        ):
            channel_scales = np.pad(channel_scales, (0, width - len(channel_scales)), constant_values=1)
            units[unit.name] = dataclasses.replace(units[unit.name], gate_channel_scales=channel_scales)
        if (cells := _cells_that_fill_lanes(job, unit, units[unit.name])) > 1:
            units[unit.name] = _folded(unit, units[unit.name], cells)
        if not _can_grow(job, unit, units[unit.name]):
            continue
        inputs, outputs = widths.get(unit.inputs[0]), widths.get(unit.outputs[0])
        if inputs or outputs:
            wider = inputs or input_channels(unit), outputs or output_channels(unit)
            units[unit.name] = _with_channels(unit, units[unit.name], *wider)
        if unit.kind is Kind.CONV and not inputs and input_channels(unit) % job.kernel(unit).input_multiple:
            units[unit.name] = _with_fuller_input(job, unit, units[unit.name])
    return dataclasses.replace(plan, units=units)


def _cells_that_fill_lanes(job: Job, unit: Unit, plan: UnitPlan) -> int:
    """A stride's cells fit in the lanes that one cell leaves idle, and several outputs in those of one."""
    lanes, window = job.kernel(unit).lanes, unit.window
    if not (lanes and unit.weights and window and window.pads and plan.inputs and plan.inputs[0].type.bits == 8):
        return 1
    (groups, outputs, _), stride = unit.weights.shape, window.strides[-1]
    shape = job.graph.tensors[unit.inputs[0]].shape or (None, None)
    width = shape[-1 if unit.channel_axis == 1 else -2] if shape.count(None) < 2 else None  # a reshape must spell it
    alone = groups == 1 and len(job.sharers[unit.weights.key]) == 1
    if not (width and alone and window.dilations[-1] == 1 and input_channels(unit) * stride <= lanes[0]):
        return 1
    places, made = (width + sum(window.pads[-1]) - window.size[-1]) // stride + 1, max(1, lanes[1] // outputs)
    return 1 if window.size[-1] <= stride or width % (stride * made) or places % made else stride * made


def _can_grow(job: Job, unit: Unit, plan: UnitPlan) -> bool:
    if plan.mode is not Mode.STATIC or not unit.weights or not plan.weights or job.kernel(unit).input_multiple == 1:
        return False
    fast_types = plan.inputs[0].type.bits == 8 and not plan.weights.zero_point.any()
    groups, out, _ = unit.weights.shape
    plain = out == 1 if unit.kind is Kind.DEPTHWISE else groups == 1
    return fast_types and plain and len(job.sharers[unit.weights.key]) == 1 and bool(plan.outputs)


def _wider_tensors(job: Job, plan: Plan) -> Iterator[tuple[str, int]]:
    """Tensors that only convolutions and channel-wise units touch can carry extra channels, which zero weights read."""
    graph = job.graph
    growing = {unit.name for unit in graph.units if _can_grow(job, unit, plan.units[unit.name])}
    carriers = {
        unit.name: unit
        for unit in graph.units
        if (unit.kind is Kind.DEPTHWISE and unit.name in growing) or _takes_any_width(job, unit)
    }

    def is_inner(name: str) -> bool:
        writer = graph.producers.get(name)
        if not writer or name in graph.outputs or graph.tensors[name].measured:
            return False
        return all(unit.name in growing or unit.name in carriers for unit in (writer, *graph.readers(name)))

    for names in connected(graph.tensors, ((*job.activations(unit), *unit.outputs) for unit in carriers.values())):
        if not all(map(is_inner, names)):
            continue
        writers = [unit for name in names if (unit := graph.producers[name]).weights]
        readers = [unit for name in names for unit in graph.readers(name) if unit.weights]
        counts = {*map(output_channels, writers), *map(input_channels, readers)}
        if len(counts) == 1 and writers:
            count = counts.pop()
            multiple = math.lcm(
                *(job.kernel(unit).output_multiple for unit in writers),
                *(job.kernel(unit).input_multiple for unit in readers),
            )
            least = max(count, *(job.kernel(unit).least_outputs for unit in writers))
            if count < (width := least + -least % multiple) <= count * _MOST_GROWTH:
                yield from ((name, width) for name in names)


def _takes_any_width(job: Job, unit: Unit) -> bool:
    """Whether it treats all channels alike and apart. A move or a resize may spell out its shape."""
    constants = (job.graph.tensors[name].constant for name in unit.inputs)
    apart = unit.kind in _ELEMENTWISE or (unit.keeps_channels and unit.kind not in (Kind.MOVE, Kind.RESIZE))
    return apart and all(values is None or values.size == 1 for values in constants)


def _with_channels(unit: Unit, plan: UnitPlan, inputs: int, outputs: int) -> UnitPlan:
    assert plan.weights and unit.window
    groups, out, _ = plan.weights.codes.shape
    cells = plan.weights.codes.reshape(groups * out, math.prod(unit.window.size), -1)
    depthwise = unit.kind is Kind.DEPTHWISE
    extra_rows = outputs - groups * out
    cells = np.pad(cells, ((0, extra_rows), (0, 0), (0, 0 if depthwise else inputs - cells.shape[2])))
    rows = np.r_[np.arange(groups * out), np.full(extra_rows, -1)]
    input_channel_scales, output_channel_scales = (
        None if channel_scales is None else np.pad(channel_scales, (0, width - len(channel_scales)))
        for channel_scales, width in ((plan.input_channel_scales, inputs), (plan.output_channel_scales, outputs))
    )
    plan = dataclasses.replace(
        plan, input_channel_scales=input_channel_scales, output_channel_scales=output_channel_scales
    )
    return _with_rows(plan, cells.reshape((outputs, 1, -1) if depthwise else (1, outputs, -1)), rows)


def _with_rows(plan: UnitPlan, codes: Array, rows: Array) -> UnitPlan:
    """`rows` gives the old row whose scale and bias each new row takes, or -1 for a row of zeros."""
    assert plan.weights
    scale = plan.weights.scale.ravel()[rows].reshape(*codes.shape[:2], 1)
    weights = QuantizedWeights(
        type=plan.weights.type,
        codes=codes,
        scale=scale,
        zero_point=np.zeros(scale.shape, np.int32),
        per_channel=plan.weights.per_channel,
    )
    bias, bias_codes = (None if part is None else part[rows] * (rows >= 0) for part in (plan.bias, plan.bias_codes))
    return dataclasses.replace(plan, weights=weights, bias=bias, bias_codes=bias_codes)


def _with_fuller_input(job: Job, unit: Unit, plan: UnitPlan) -> UnitPlan:
    """Folds neighbouring cells into the channels where the width is known, which costs no copy; else pads them."""
    assert plan.weights and unit.window
    kernel, window, channels = job.kernel(unit), unit.window, input_channels(unit)
    outputs = plan.weights.codes.shape[1]
    cells = math.lcm(kernel.input_multiple // math.gcd(channels, kernel.input_multiple), window.strides[-1])
    width = (job.graph.tensors[unit.inputs[0]].shape or (None,))[-1 if unit.channel_axis == 1 else -2]

    def is_fast(count: int) -> bool:
        return count >= kernel.least_outputs and count % kernel.output_multiple == 0

    if width and window.pads and window.dilations[-1] == 1 and width % cells == 0 and channels < 16:
        places = (width + sum(window.pads[-1]) - window.size[-1]) // window.strides[-1] + 1
        if places * window.strides[-1] == width and is_fast(outputs * cells // window.strides[-1]):
            return _folded(unit, plan, cells)
    extra = -channels % kernel.input_multiple
    if not is_fast(outputs) or extra > channels or math.prod(window.size) == 1:
        return plan
    padded = np.pad(plan.weights.codes.reshape(outputs, -1, channels), ((0, 0), (0, 0), (0, extra)))
    plan = _with_rows(plan, padded.reshape(1, outputs, -1), np.arange(outputs))
    return dataclasses.replace(plan, relayout=Relayout(window=window, extra_channels=extra))


def _folded(unit: Unit, plan: UnitPlan, cells: int) -> UnitPlan:
    """One step of the new kernel covers `cells` input cells, and so makes several neighbouring outputs."""
    window = unit.window
    assert plan.weights and window and window.pads
    size, stride, before = window.size[-1], window.strides[-1], window.pads[-1][0]
    outputs, made = plan.weights.codes.shape[1], cells // stride
    lead = -before % cells
    span = max(-(-(lead + (made - 1) * stride + size) // cells), (before + lead) // cells + 1)
    old = plan.weights.codes.reshape(outputs, -1, size, input_channels(unit))
    new = np.zeros((made, *old.shape[:2], span * cells, old.shape[3]), old.dtype)
    for index in range(made):
        new[index, :, :, lead + index * stride :][:, :, :size] = old
    first = (before + lead) // cells
    folded = dataclasses.replace(
        window,
        size=(*window.size[:-1], span),
        strides=(*window.strides[:-1], 1),
        pads=(*window.pads[:-1], (first, span - 1 - first)),
    )
    plan = _with_rows(plan, new.reshape(1, made * outputs, -1), np.tile(np.arange(outputs), made))
    return dataclasses.replace(plan, relayout=Relayout(window=folded, input_cells=cells, output_cells=made))
