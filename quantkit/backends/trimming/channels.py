"""Removes the channels whose movement no output can feel, and folds their values into their readers' biases."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from quantkit.backends.trimming.functions import Function
from quantkit.backends.trimming.outline import Narrowing, Outline, Passage
from quantkit.backends.trimming.reach import (
    Reach,
    after_function,
    after_layer,
    felt_by_function,
    felt_by_layer,
    folded_bias,
)
from quantkit.backends.trimming.suspects import worth_following
from quantkit.backends.trimming.wiring import Wiring, per_channel, wiring_of
from quantkit.model.arithmetic import Array
from quantkit.model.graph import UNCLAMPED, Kind, Unit, Weights
from quantkit.model.target import Kernel

_BLOCK = 128  # the longest run of weights that share a scale
_FEWEST_BLOCKS = 4  # a narrower dense layer is seldom stored in blocks


def remove_dead_channels(outline: Outline) -> Narrowing | None:
    wiring = worth_following(outline, wiring_of(outline))
    with np.errstate(all="ignore"):  # what is not finite counts as live
        channels = _Channels(outline, wiring)
        return channels.narrowing(channels.kept())


class _Channels:
    def __init__(self, outline: Outline, wiring: Wiring) -> None:
        self._outline, self._wiring = outline, wiring
        self._reach: dict[str, Reach] = {}
        self._inputs = 0  # channels that come from outside the wiring
        for unit in wiring.units:
            self._reach[unit.outputs[0]] = self._after(unit).clamped(unit.clamp)

    def _after(self, unit: Unit) -> Reach:
        step, operands = self._outline.steps.get(unit.name), self._operands(unit)
        if unit.weights:
            return after_layer(unit, operands[0])
        if isinstance(step, Function):
            return after_function(step, operands)
        if step is Passage.PADDED_POOL:
            return operands[0].padded()
        wires = self._wiring.units[unit]
        return Reach.joined([self._reach[wire.source].taken(wire.channels) for wire in wires])

    def _operands(self, unit: Unit) -> list[Reach]:
        outline, operands = self._outline, []
        for name in unit.inputs:
            if outline.graph.tensors[name].constant is not None:
                values = per_channel(outline, name, unit.outputs[0])
                assert values is not None
                operands.append(Reach.of_constant(values))
                continue
            if name not in self._reach:
                writer = outline.graph.producers.get(name)
                clamp = writer.clamp if writer else UNCLAMPED
                self._reach[name] = Reach.of_input(outline.width(name), self._inputs, clamp)
                self._inputs += outline.width(name)
            operands.append(self._reach[name])
        return operands

    def _felt(self) -> dict[str, Array]:
        """For each tensor, the channels whose movement shows outside the wiring."""
        outline, units = self._outline, self._wiring.units
        felt = {}
        for name in self._reach:
            is_hidden = outline.is_inner(name) and all(unit in units for unit in outline.graph.readers(name))
            felt[name] = np.full(outline.width(name), not is_hidden)
        for unit in reversed(list(units)):
            step, operands, results = outline.steps.get(unit.name), self._operands(unit), felt[unit.outputs[0]]
            if unit.weights:
                felt[unit.inputs[0]] |= felt_by_layer(unit, operands[0], results)
            elif isinstance(step, Function):
                for name, channels in zip(unit.inputs, felt_by_function(step, operands, results), strict=True):
                    if name in felt:
                        felt[name] |= channels
            else:
                for wire in units[unit]:
                    felt[wire.source][wire.channels[results[wire.places]]] = True
        return felt

    def kept(self) -> dict[str, Array]:
        """The felt channels, those that are wired to them, and others that fill the kernels' lanes.

        Zeros fill them first, since those widen no range.
        """
        kept = self._felt()
        for name, marks in kept.items():
            marks |= self._outline.graph.producers.get(name) not in self._wiring.units
            marks |= ~np.isfinite(self._reach[name].rest)
        self._wiring.spread(kept, kept)
        needs = list(self._needs())
        while any(_missing(kept[name], multiple, least) for name, multiple, least in needs):
            for name, multiple, least in needs:
                others = np.flatnonzero(~kept[name])
                fillers = others[np.argsort(~self._reach[name].is_zero[others], kind="stable")]
                kept[name][fillers[: _missing(kept[name], multiple, least)]] = True
                self._wiring.spread(kept, [name])
        return kept

    def _needs(self) -> Iterator[tuple[str, int, int]]:
        """The tensors around layers, each with the multiple of channels that they want, and the fewest."""
        outline = self._outline
        for unit in self._wiring.units:
            if unit.weights:
                kernel = outline.kernels.get(unit.kind, Kernel())
                blocks, rest = divmod(unit.input_channels, _BLOCK)
                is_in_blocks = unit.kind is Kind.MATMUL and blocks >= _FEWEST_BLOCKS and not rest
                yield unit.inputs[0], math.lcm(kernel.input_multiple, _BLOCK if is_in_blocks else 1), 1
                yield unit.outputs[0], math.lcm(kernel.output_multiple, outline.multiple), max(kernel.least_outputs, 1)

    def narrowing(self, kept: Mapping[str, Array]) -> Narrowing | None:
        channels = {name: np.flatnonzero(marks) for name, marks in kept.items() if not marks.all()}
        layers = []
        constants: dict[str, dict[str, Array]] = defaultdict(dict)
        for unit in self._wiring.units:
            result = unit.outputs[0]
            if unit.weights and (unit.inputs[0] in channels or result in channels):
                layers.append(self._narrowed(unit, kept[unit.inputs[0]], kept[result]))
            for name in unit.inputs if result in channels else ():
                values = self._outline.graph.tensors[name].constant
                if values is not None and values.size > 1:
                    constants[unit.name][name] = values.take(channels[result], self._outline.axis(result))
        return Narrowing(channels=channels, layers=layers, constants=dict(constants)) if channels else None

    def _narrowed(self, unit: Unit, inputs: Array, outputs: Array) -> Unit:
        old, bias, is_depthwise = unit.weights, unit.bias, unit.kind is Kind.DEPTHWISE
        assert old
        if unit.takes_bias and not is_depthwise:
            folded = folded_bias(unit, self._reach[unit.inputs[0]], ~inputs)
            if folded.any():
                bias = (folded if bias is None else bias + folded).astype(np.float32)
        columns = np.ones(1, bool) if is_depthwise else inputs
        count, k = int(outputs.sum()), old.shape[2] // len(columns) * int(columns.sum())
        shape = (count, 1, k) if is_depthwise else (1, count, k)

        def read() -> Array:
            return old.read().reshape(len(outputs), -1, len(columns))[outputs][..., columns].reshape(shape)

        weights = Weights(key=old.key, shape=shape, read=read, source=old.source)
        return replace(unit, weights=weights, bias=None if bias is None else bias[outputs])


def _missing(kept: Array, multiple: int, least: int) -> int:
    count = int(kept.sum())
    return min(math.ceil(max(count, least) / multiple) * multiple, len(kept)) - count
