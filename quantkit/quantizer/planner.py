"""From a choice of mode for each unit to all the numbers of a plan."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantkit.calibration.patches import Patching
from quantkit.calibration.ranges import Range
from quantkit.calibration.stats import Stats
from quantkit.model.arithmetic import Array, IntType, QParams
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.model.plan import Plan, UnitPlan
from quantkit.quantizer.activations.depth import early_tensors
from quantkit.quantizer.activations.gates import with_gates
from quantkit.quantizer.activations.narrowing import narrowed, useful_limits
from quantkit.quantizer.activations.parts import can_be_parted, lopsided_outputs
from quantkit.quantizer.activations.pixels import check_samples_are_pixels
from quantkit.quantizer.activations.ports import with_ports
from quantkit.quantizer.activations.qparams import ActivationQParams
from quantkit.quantizer.activations.row_scales import row_qparams
from quantkit.quantizer.activations.stuck import with_stuck_tensors
from quantkit.quantizer.equalize.channel_scales import ChannelScaleSearch
from quantkit.quantizer.equalize.rescaling import Rescaling, rescale
from quantkit.quantizer.job import Choice, Choices, Job
from quantkit.quantizer.noise import token_floor
from quantkit.quantizer.placement.modes import ends_in_float, float_summand
from quantkit.quantizer.placement.rows import shares_a_range
from quantkit.quantizer.warnings import about_guesses, about_ports, about_values
from quantkit.quantizer.weights.fitting import Fit, Fitter, Use, for_all_weights
from quantkit.quantizer.weights.layout import for_fast_kernels
from quantkit.quantizer.weights.lstm import LstmFitter

_LEAST_ROW_SCALE = 1e-30  # only keeps a row of zeros from dividing by zero


class Planner:
    """It caches ranges, channel scales and rounded weights, so that a search can try many plans.

    A plan depends on the arguments of `plan` alone, never on which plans were made before it.
    """

    def __init__(self, job: Job, stats: Stats, *, clips: bool = True) -> None:
        """Unless it `clips`, only the least-squares ranges of the early layers clip what their readers tell apart."""
        self.job, self.clips = job, clips
        self._unclipped = frozenset(() if clips else job.graph.tensors.keys() - early_tensors(job))
        stats = with_stuck_tensors(job, stats)
        self._limits = useful_limits(job, stats)
        self.stats = narrowed(stats, self._limits)
        self.scale_search = ChannelScaleSearch(job, self.stats)
        self._ranges: dict[Hashable, Range] = {}
        self._fitter = Fitter(job)
        self._rescales = True
        self._given: Mapping[str, Fit] = {}
        check_samples_are_pixels(job, stats)
        self._lopsided = lopsided_outputs(job, stats)
        self._cuts = {name: cut for name, cut in self._lopsided.items() if can_be_parted(job, stats, name, cut)}
        self._lstms = LstmFitter(job, stats)

    def unclipped(self) -> "Planner":
        """Another planner, which shares the caches. Its least-squares ranges clip nothing, however early."""
        other = copy.copy(self)
        other.clips, other._unclipped = False, frozenset(self.job.graph.tensors)
        return other

    def without_channel_scales(self) -> "Planner":
        other = copy.copy(self)
        other._rescales = False
        return other

    def without_gptq(self) -> "Planner":
        other = copy.copy(self)
        other._fitter = Fitter(self.job, compensates=False)
        other._lstms = LstmFitter(self.job, self.stats, compensates=False)
        return other

    def with_fits(self, fits: Mapping[str, Fit]) -> "Planner":
        """Another planner, which takes these by the weights' keys. They hold for one set of choices."""
        other = copy.copy(self)
        other._given = fits
        return other

    def rescale(self, choices: Choices) -> Rescaling:
        rescaling = rescale(self.job, self.stats, choices, self.scale_search)
        return rescaling if self._rescales else Rescaling(importance=rescaling.importance)

    def plan(self, choices: Choices, rescaling: Rescaling | None = None, rounded_for: Choices | None = None) -> Plan:
        """A probe holds parts of another plan fixed: its `rescaling`, and weights that are `rounded_for` its modes."""
        plain = self._plain(choices, rescaling or self.rescale(choices), rounded_for or choices)
        return with_gates(self.job.graph, for_fast_kernels(self.job, plain))

    def draft(self, choices: Choices, rescaling: Rescaling) -> Plan:
        """It computes what the plan does, with the float model's channels and none that fast kernels want added."""
        return with_gates(self.job.graph, self._plain(choices, rescaling, choices))

    def with_fit(self, draft: Plan, unit: Unit, fit: Fit, rescaling: Rescaling) -> Plan:
        """The draft with another fit in one unit."""
        fit, own = _for_output(fit, unit, rescaling), draft.units[unit.name]
        bias_codes = self._bias_codes(unit, fit, own.inputs[0]) if own.inputs else None
        changed = replace(own, weights=fit.weights, bias=fit.biases[unit.name], bias_codes=bias_codes)
        return replace(draft, units={**draft.units, unit.name: changed})

    def uses(
        self, key: str, choices: Choices, reads: Mapping[str, Sequence[QParams]], rescaling: Rescaling
    ) -> list[Use]:
        """Of one stored weight. `reads` has the qparams of the static units' inputs."""
        layers_first = sorted(self.job.sharers[key], key=lambda unit: unit.kind in (Kind.EMBEDDING, Kind.CONSTANT))
        return [
            Use(
                unit=unit,
                mode=choices[unit.name].mode,
                moments=self.stats.moments.get(Patching.of(unit).key) if unit.inputs else None,
                input_scale=reads[unit.name][0].scale if reads.get(unit.name) else None,
                centre=rescaling.centres.get(unit.name),
            )
            for unit in layers_first
            if choices[unit.name].mode is not Mode.FLOAT
        ]

    def fit(self, uses: Sequence[Use], rescaling: Rescaling) -> Fit:
        """Before the output's channel scales divide it."""
        first = uses[0].unit
        assert first.weights
        key = first.weights.key
        return self._given.get(key) or self._fitter.fit(key, uses, rescaling.of_input(first))

    def _plain(self, choices: Choices, rescaling: Rescaling, rounded_for: Choices) -> Plan:
        job, graph = self.job, self.job.graph
        activations = ActivationQParams(
            job, choices, self.stats, rescaling, self._ranges, unclipped=self._unclipped, cuts=self._cuts.values()
        )
        reads = {unit.name: activations.read(unit) for unit in graph.units if choices[unit.name].mode is Mode.STATIC}
        fits = for_all_weights(job, lambda key: self._fit(key, rounded_for, reads, rescaling))
        units = {}
        for unit in graph.units:
            choice = choices[unit.name]
            inputs = reads.get(unit.name, ())
            fit = fits[unit.weights.key] if unit.weights and choice.mode is not Mode.FLOAT else None
            rounds_output = choice.mode is Mode.STATIC and not ends_in_float(job, choices, unit)
            entry, centre = rescaling.entries.get(unit.name), rescaling.centres.get(unit.name)
            units[unit.name] = UnitPlan(
                mode=choice.mode,
                reason=choice.reason,
                is_asked_for=job.settings[unit.name].mode == choice.mode,
                inputs=inputs,
                outputs=activations.written(unit) if rounds_output else (),
                float_input=float_summand(job, choices, unit),
                weights=fit.weights if fit else None,
                bias=fit.biases[unit.name] if fit else None,
                bias_codes=self._bias_codes(unit, fit, inputs[0]) if fit and inputs else None,
                input_channel_scales=None if entry is None else np.asarray(1 / entry, np.float32),
                input_offsets=None if centre is None else np.asarray(-centre / rescaling.of_input(unit), np.float32),
                output_channel_scales=_output_channel_scales(unit, fit, rescaling),
                gate_channel_scales=rescaling.of_input(unit) if unit.rescales_for_gate else None,
                token_floor=self._token_floor(unit, choice, rescaling),
                token_qparams=self._token_qparams(unit, rescaling) if choice.keeps_rows_apart else None,
            )
        plan = Plan(
            units=units,
            channel_scales={name: scales.astype(np.float32) for name, scales in rescaling.tensors.items()},
            limits=self._limits,
            idle_padding=job.idle_padding if shares_a_range(job, choices) else None,
            form=job.recipe.form,
        )
        plan = with_ports(job, plan, activations, self._cuts)
        warnings = (
            *about_values(graph, self.stats, choices),
            *about_guesses(graph, self.stats, choices, plan.ports),
            *about_ports(self._lopsided, plan),
        )
        return self._lstms.completed(replace(plan, warnings=warnings))

    def _fit(
        self, key: str, choices: Choices, reads: Mapping[str, Sequence[QParams]], rescaling: Rescaling
    ) -> Fit | None:
        uses = self.uses(key, choices, reads, rescaling)
        return _for_output(self.fit(uses, rescaling), uses[0].unit, rescaling) if uses else None

    def _bias_codes(self, unit: Unit, fit: Fit, reads: QParams) -> Array | None:
        bias = fit.biases[unit.name]
        if bias is None:
            return None
        dtype = np.dtype(self.job.target.bias_16 if reads.type is IntType.I16 else "int32")
        codes = np.rint(bias.astype(np.float64) / (np.float32(reads.scale) * fit.weights.scale.ravel()))
        return np.asarray(np.clip(codes, np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2), dtype)

    def _token_qparams(self, unit: Unit, rescaling: Rescaling) -> QParams:
        tensor, centred, scales = unit.inputs[0], unit.name in rescaling.centres, rescaling.of_input(unit)
        simulation = self.scale_search.simulation(tensor, centred) if tensor in self.stats.tensors else None
        tokens = simulation.tokens / (1 if scales is None else scales) if simulation else None
        return row_qparams(self.job.graph, tensor, tokens, centred=centred)

    def _token_floor(self, unit: Unit, choice: Choice, rescaling: Rescaling) -> float | None:
        if not choice.per_token:
            return None
        if choice.keeps_rows_apart:
            return _LEAST_ROW_SCALE
        simulation = self.scale_search.simulation(unit.inputs[0], centred=unit.name in rescaling.centres)
        assert simulation
        scales = rescaling.of_input(unit)
        return token_floor(simulation, np.ones(1) if scales is None else scales, self.job.tuning)


def _for_output(fit: Fit, unit: Unit, rescaling: Rescaling) -> Fit:
    return fit.divided(rescaling.of_output(unit, unit.outputs[0])) if unit.outputs else fit


def _output_channel_scales(unit: Unit, fit: Fit | None, rescaling: Rescaling) -> Array | None:
    if unit.kind is Kind.NORM and unit.outputs[0] in rescaling.tensors:
        scales = 1 / rescaling.tensors[unit.outputs[0]]
    elif unit.kind is Kind.EMBEDDING and fit and fit.channel_scales is not None:
        scales = 1 / fit.channel_scales  # a tied table undoes what the output layer put on its columns
    elif unit.name in rescaling.exits:
        scales = rescaling.exits[unit.name]
    else:
        return None
    return np.asarray(scales, np.float32)
