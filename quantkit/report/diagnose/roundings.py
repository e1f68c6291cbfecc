"""Finds the roundings of each unit, and asks the noise model what each of them adds to the unit's output."""

from collections.abc import Iterator, Mapping

import numpy as np

from quantkit.model.arithmetic import Array, IntType, QParams
from quantkit.model.graph import UNCLAMPED, Graph, Kind, Mode, Unit
from quantkit.model.plan import Plan
from quantkit.quantizer.noise import channel_gains, weight_noise
from quantkit.report.diagnose.qparams import Rounding, inferred_qparams, spanning
from quantkit.report.measure.probes import Probe, mean_square

SUMS = (Kind.ADD, Kind.SUB, Kind.CONCAT)  # their inputs' noise passes at its own size, not in proportion
_MOVES = (Kind.MOVE, Kind.PAD, Kind.MAX_POOL, Kind.STATE)  # they pass codes on, and round nothing again
_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


class Roundings:
    """Finds a unit's roundings in the plan, or, for another tool's file, in the values."""

    def __init__(self, graph: Graph, modes: Mapping[str, Mode], probes: Mapping[str, Probe], plan: Plan | None) -> None:
        self._graph, self._modes, self._probes = graph, modes, probes
        self._plans = plan.units if plan else {}
        self._channel_scales = plan.channel_scales if plan else {}
        self._replaced = {name for own in plan.parted.values() for name in own.replaces} if plan else set()
        self._written = {name: qparams for unit in graph.units for name, qparams in self._output_qparams(unit)}

    def maker(self, rounding: Rounding | None, unit: Unit) -> Unit:
        """The unit to blame for one of `unit`'s roundings: a tensor's qparams belong to the unit that writes it."""
        if rounding and rounding.qparams == self._written.get(rounding.tensor):
            return self._graph.producers[rounding.tensor]
        return unit

    def own_noise(self, unit: Unit, magnifies: bool) -> Iterator[tuple[Rounding | None, float]]:
        """The mean square that each rounding adds to the unit's first output. None stands for its weights.

        An input's rounding counts where it is written, unless this unit `magnifies` it beyond what shows there.
        """
        if unit.name in self._replaced:  # the file gives its inputs as outputs of their own
            return
        tensor, output = unit.outputs[0], self._probes[unit.outputs[0]]
        # A fused Relu wipes out the noise where it gives zero, and so does a reader where it cannot tell values apart.
        active = output.told_share * (1.0 if unit.clamp == UNCLAMPED else float(np.mean(output.expected != 0)))
        found = [self._read(unit, name) for name in dict.fromkeys(unit.inputs)]
        read = [rounding for rounding in found if rounding]
        for rounding in read:
            if magnifies or rounding.qparams != self._written.get(rounding.tensor):
                yield rounding, active * self._passed_on(rounding, unit, output)
        if unit.weights:
            yield None, active * self._weight_noise(unit)
        qparams = self._written.get(tensor)
        if qparams and not (unit.kind in _MOVES and read):
            channel_scales = self._output_channel_scales(unit)
            rounding = Rounding(
                tensor=tensor,
                stored=output.rescaled(channel_scales, _ZERO),
                channel_scales=channel_scales,
                qparams=qparams,
            )
            yield rounding, rounding.noise

    def _output_qparams(self, unit: Unit) -> Iterator[tuple[str, QParams]]:
        if unit.name in self._plans:
            yield from zip(unit.outputs, self._plans[unit.name].outputs, strict=False)
        elif self._modes[unit.name] is Mode.STATIC:
            for name in unit.outputs:
                qparams = inferred_qparams(self._probes[name]) if name in self._probes else None
                if qparams:
                    yield name, qparams

    def _read(self, unit: Unit, name: str) -> Rounding | None:
        planned, mode, found = self._plans.get(unit.name), self._modes[unit.name], self._probes.get(name)
        if not (found and found.power) or mode is Mode.WEIGHT_ONLY or (planned and planned.token_scales):
            return None
        if planned and planned.weights and planned.weights.block_size:  # no one range rounds its input
            return None
        stored, channel_scales = self._stored_input(unit, name)
        if mode is Mode.DYNAMIC:
            qparams: QParams | None = spanning(stored.extremes)
        elif planned:
            qparams = dict(zip(unit.inputs, planned.inputs, strict=False)).get(name)
        else:
            qparams = self._written.get(name) or inferred_qparams(found) or spanning(found.extremes)
        return Rounding(tensor=name, stored=stored, channel_scales=channel_scales, qparams=qparams) if qparams else None

    def _stored_input(self, unit: Unit, name: str) -> tuple[Probe, Array]:
        planned, channel_scales = self._plans.get(unit.name), self._channel_scales.get(name, _ONE)
        if planned and planned.input_channel_scales is not None:
            channel_scales = channel_scales / _unpadded(planned.input_channel_scales)
        offsets = _ZERO if planned is None or planned.input_offsets is None else planned.input_offsets
        return self._probes[name].rescaled(channel_scales, offsets), channel_scales

    def _output_channel_scales(self, unit: Unit) -> Array:
        planned, channel_scales = self._plans.get(unit.name), self._channel_scales.get(unit.outputs[0], _ONE)
        if planned and planned.output_channel_scales is not None:
            return np.asarray(channel_scales * _unpadded(planned.output_channel_scales))
        return channel_scales

    def _passed_on(self, rounding: Rounding, unit: Unit, output: Probe) -> float:
        """What an input's rounding becomes in the output. Large weights can bring out the loss of small channels."""
        if unit.weights:
            return rounding.stored_noise * gain(unit, rounding.channel_scales)
        return rounding.noise * (1 if unit.kind in SUMS else output.power / self._probes[rounding.tensor].power)

    def _weight_noise(self, unit: Unit) -> float:
        assert unit.weights
        planned = self._plans.get(unit.name)
        if planned and planned.weights:
            steps = planned.weights.scale.astype(np.float64)
        else:
            steps = np.abs(unit.weights.read()).max(-1, keepdims=True).astype(np.float64) / IntType.I8_NARROW.high
        groups, out, blocks = steps.shape
        output_scales = self._output_channel_scales(unit)
        if output_scales.size == groups * out:
            steps *= output_scales.reshape(groups, out, 1)
        else:  # a layout for the fast kernel has changed the rows
            steps *= np.sqrt(mean_square(output_scales))
        if not unit.inputs:
            exposure = 1.0  # a lookup hands on one weight as it is
        elif unit.inputs[0] in self._probes:
            stored, _ = self._stored_input(unit, unit.inputs[0])
            exposure = unit.weights.shape[2] * stored.power
        else:
            return 0
        return weight_noise(steps, np.full((groups, blocks), exposure / blocks)) / int(groups * out)


def _unpadded(channel_scales: Array) -> Array:
    """The channels that were added for a fast kernel have scales of zero."""
    return np.asarray(np.trim_zeros(channel_scales, "b"))


def gain(unit: Unit, channel_scales: Array = _ONE) -> float:
    """By how much the weights multiply the power of white noise in an input that is divided by `channel_scales`."""
    assert unit.weights
    channels = max(channel_scales.size, unit.weights.shape[0])
    gains = channel_gains(unit.weights.read(), channels) * np.square(channel_scales)
    return float(gains.sum()) / unit.output_channels
