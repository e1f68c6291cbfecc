"""From a choice of mode for each unit to all the numbers of a plan."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from quantkit.calibration.patches import Patching
from quantkit.calibration.ranges import Range
from quantkit.calibration.stats import Stats
from quantkit.model.arithmetic import Array, IntType, QParams
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.model.plan import Plan, UnitPlan
from quantkit.quantizer.activations.narrowing import narrowed, useful_limits
from quantkit.quantizer.activations.qparams import ActivationQParams
from quantkit.quantizer.equalize.channel_scales import ChannelScaleSearch
from quantkit.quantizer.equalize.rescaling import Rescaling, rescale
from quantkit.quantizer.job import ACTIVATION_TYPES, Choices, Job
from quantkit.quantizer.noise import token_floor
from quantkit.quantizer.placement.modes import ends_in_float
from quantkit.quantizer.warnings import about_ports, about_values
from quantkit.quantizer.weights.fitting import Fit, Use, fit_weights
from quantkit.quantizer.weights.layout import for_fast_kernels


class Planner:
    """It remembers ranges, divisors and rounded weights, so that a search can try many plans."""

    def __init__(self, job: Job, stats: Stats) -> None:
        self._limits = useful_limits(job, stats)
        self.job, self.stats = job, narrowed(stats, self._limits)
        self.channel_scales = ChannelScaleSearch(job, self.stats)
        self._ranges: dict[Hashable, Range] = {}
        self._fits: dict[str, Fit] = {}  # the latest of each stored weight

    def rescale(self, choices: Choices) -> Rescaling:
        return rescale(self.job, self.stats, choices, self.channel_scales)

    def plan(self, choices: Choices, rescaling: Rescaling | None = None) -> Plan:
        """`rescaling` may come from choices that differ only in how quantized units compute, which saves refitting."""
        job, graph = self.job, self.job.graph
        rescaling = rescaling or self.rescale(choices)
        all_qparams = ActivationQParams(
            job, choices, self.stats, rescaling, self.channel_scales.importance, self._ranges
        )
        reads = {unit.name: all_qparams.read(unit) for unit in graph.units if choices[unit.name].mode is Mode.STATIC}
        fits = {key: fit for key in job.sharers if (fit := self._fit(key, choices, reads, rescaling))}
        units = {}
        for unit in graph.units:
            choice, inputs = choices[unit.name], reads.get(unit.name, ())
            fit = fits.get(unit.weights.key) if unit.weights and choice.mode is not Mode.FLOAT else None
            rounds_output = choice.mode is Mode.STATIC and not ends_in_float(job, choices, unit)
            entry, centre = rescaling.entries.get(unit.name), rescaling.centres.get(unit.name)
            units[unit.name] = UnitPlan(
                mode=choice.mode,
                reason=choice.reason,
                inputs=inputs,
                outputs=all_qparams.written(unit) if rounds_output else (),
                weights=fit.weights if fit else None,
                bias=fit.biases[unit.name] if fit else None,
                bias_codes=self._bias_codes(unit, fit, inputs[0]) if fit and inputs else None,
                input_channel_scales=None if entry is None else np.asarray(1 / entry, np.float32),
                input_offsets=None if centre is None else np.asarray(-centre / rescaling.of_input(unit), np.float32),
                output_channel_scales=_output_channel_scales(unit, fit, rescaling),
                gate_channel_scales=rescaling.of_input(unit) if unit.gates_itself else None,
                token_floor=self._row_floor(unit, rescaling) if choice.per_token else None,
            )
        io = ACTIVATION_TYPES.get(job.recipe.io)
        ports = {name: all_qparams.of_port(name, io) for name in (*graph.inputs, *graph.outputs)} if io else {}
        plan = Plan(
            units=units,
            ports=ports,
            channel_scales={
                name: channel_scales.astype(np.float32) for name, channel_scales in rescaling.tensors.items()
            },
            limits=self._limits,
            form=job.recipe.form,
            warnings=(*about_values(graph, self.stats, choices), *about_ports(graph, self.stats, ports)),
        )
        return for_fast_kernels(job, plan)

    def _fit(
        self, key: str, choices: Choices, reads: Mapping[str, Sequence[QParams]], rescaling: Rescaling
    ) -> Fit | None:
        uses = [
            Use(
                unit=unit,
                mode=choices[unit.name].mode,
                moments=self.stats.moments.get(Patching.of(unit).key) if unit.inputs else None,
                input_scale=inputs[0].scale if (inputs := reads.get(unit.name)) else None,
                centre=rescaling.centres.get(unit.name),
            )
            for unit in sorted(self.job.sharers[key], key=lambda unit: unit.kind is Kind.EMBEDDING)
            if choices[unit.name].mode is not Mode.FLOAT
        ]
        if not uses:
            return None
        first = uses[0].unit
        if key not in self._fits or not self._fits[key].serves(self.job, uses, rescaling.of_input(first)):
            self._fits[key] = fit_weights(self.job, uses, rescaling.of_input(first))
        return self._fits[key].divided(rescaling.of_output(first, first.outputs[0]))

    def _bias_codes(self, unit: Unit, fit: Fit, reads: QParams) -> Array | None:
        if (bias := fit.biases[unit.name]) is None:
            return None
        dtype = np.dtype(self.job.target.bias_16 if reads.type is IntType.I16 else "int32")
        codes = np.rint(bias.astype(np.float64) / (np.float32(reads.scale) * fit.weights.scale.ravel()))
        return np.asarray(np.clip(codes, np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2), dtype)

    def _row_floor(self, unit: Unit, rescaling: Rescaling) -> float:
        reservoir = self.channel_scales.reservoir(unit.inputs[0], centred=unit.name in rescaling.centres)
        assert reservoir
        channel_scales = rescaling.of_input(unit)
        return token_floor(reservoir, np.ones(1) if channel_scales is None else channel_scales)


def _output_channel_scales(unit: Unit, fit: Fit | None, rescaling: Rescaling) -> Array | None:
    if unit.kind is Kind.NORM and unit.outputs[0] in rescaling.tensors:
        channel_scales = 1 / rescaling.tensors[unit.outputs[0]]
    elif unit.kind is Kind.EMBEDDING and fit and fit.input_channel_scales is not None:
        channel_scales = 1 / fit.input_channel_scales  # a tied table undoes what the output layer put on its columns
    elif unit.name in rescaling.exits:
        channel_scales = rescaling.exits[unit.name]
    else:
        return None
    return np.asarray(channel_scales, np.float32)
