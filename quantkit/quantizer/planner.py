"""From a choice of mode for each unit to all the numbers of a plan."""

from collections.abc import Hashable, Sequence

import numpy as np

from quantkit.calibration.patches import Patching
from quantkit.calibration.ranges import Range
from quantkit.calibration.stats import Stats
from quantkit.model.arithmetic import Array, IntType, QParams
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.model.plan import Plan, UnitPlan
from quantkit.quantizer.fitting import Fit, Use, fit_weights, least_scale_for_bias, pairing_for
from quantkit.quantizer.grids import Grids
from quantkit.quantizer.job import ACTIVATION_TYPES, Choices, Job
from quantkit.quantizer.layout import for_fast_kernels
from quantkit.quantizer.noise import row_floor
from quantkit.quantizer.placement import ends_in_float
from quantkit.quantizer.rescaling import Rescaler, Rescaling

_CRUSHED_STEPS = 8  # a part of a concatenation that spans fewer steps than this is as good as lost


class Planner:
    """It remembers ranges and rounded weights, so that a search can try many plans."""

    def __init__(self, job: Job, stats: Stats) -> None:
        self.job, self.stats = job, stats
        self.rescaler = Rescaler(job, stats)
        self._ranges: dict[Hashable, Range] = {}
        self._fits: dict[str, tuple[Sequence[Use], Array | None, Fit]] = {}  # the latest of each stored weight

    def plan(self, choices: Choices, rescaling: Rescaling | None = None) -> Plan:
        """`rescaling` may come from choices that differ only in how quantized units compute, which saves refitting."""
        job, graph = self.job, self.job.graph
        rescaling = rescaling or self.rescaler.rescale(choices)
        grids = Grids(job, choices, self.stats, rescaling, self.rescaler.importance, self._ranges)
        reads = {unit.name: grids.read(unit) for unit in graph.units if choices[unit.name].mode is Mode.STATIC}
        fits, lookups = dict[str, Fit](), dict[str, Array]()
        for key, sharers in job.sharers.items():
            units = sorted(sharers, key=lambda unit: unit.kind is Kind.EMBEDDING)
            uses = [self._use(unit, choices[unit.name].mode, reads.get(unit.name)) for unit in units]
            if uses := [use for use in uses if use.mode is not Mode.FLOAT]:
                first = uses[0].unit
                divisors = rescaling.of_input(first, first.inputs[0]) if first.inputs else None
                fit = self._fit(key, uses, divisors).divided(rescaling.of_output(first, first.outputs[0]))
                fits |= dict.fromkeys(fit.biases, fit)
                lookups |= {use.unit.name: 1 / divisors for use in uses[1:] if divisors is not None}
        units_plans = {}
        for unit in graph.units:
            choice, fit_or_none = choices[unit.name], fits.get(unit.name)
            bias = fit_or_none.biases[unit.name] if fit_or_none else None
            inputs = reads.get(unit.name, ())
            rounds_output = choice.mode is Mode.STATIC and not ends_in_float(job, choices, unit)
            entry, exit = rescaling.entries.get(unit.name), rescaling.exits.get(unit.name, lookups.get(unit.name))
            if unit.kind is Kind.NORM and unit.outputs[0] in rescaling.tensors:
                exit = 1 / rescaling.tensors[unit.outputs[0]]
            units_plans[unit.name] = UnitPlan(
                mode=choice.mode,
                reason=choice.reason,
                inputs=inputs,
                outputs=grids.written(unit) if rounds_output else (),
                weights=fit_or_none.weights if fit_or_none else None,
                bias=bias,
                bias_codes=self._bias_codes(unit, bias, inputs, fit_or_none),
                input_factors=None if entry is None else (1 / entry).astype(np.float32),
                output_factors=None if exit is None else exit.astype(np.float32),
                row_floor=self._row_floor(unit, rescaling) if choice.per_row else None,
            )
        io = ACTIVATION_TYPES.get(job.recipe.io)
        ports = {name: grids.of_port(name, io) for name in (*graph.inputs, *graph.outputs)} if io else {}
        plan = Plan(
            units=units_plans,
            ports=ports,
            divisors={name: divisors.astype(np.float32) for name, divisors in rescaling.tensors.items()},
            form=job.recipe.form,
            warnings=(*self._non_finite_warnings(choices), *self._crushed_warnings(ports)),
        )
        return for_fast_kernels(job, plan)

    def _use(self, unit: Unit, mode: Mode, inputs: Sequence[QParams] | None) -> Use:
        moments = self.stats.moments.get(Patching.of(unit).key) if unit.inputs else None
        return Use(unit=unit, mode=mode, moments=moments, input_scale=inputs[0].scale if inputs else None)

    def _fit(self, key: str, uses: Sequence[Use], divisors: Array | None) -> Fit:
        if key not in self._fits or not self._still_fits(uses, divisors, *self._fits[key]):
            self._fits[key] = uses, divisors, fit_weights(self.job, uses, divisors)
        return self._fits[key][2]

    def _still_fits(
        self, uses: Sequence[Use], divisors: Array | None, old_uses: Sequence[Use], old_divisors: Array | None, fit: Fit
    ) -> bool:
        if [use.unit for use in uses] != [use.unit for use in old_uses]:
            return False
        if divisors is None or old_divisors is None:
            same_divisors = divisors is old_divisors
        else:
            same_divisors = np.array_equal(divisors, old_divisors)
        floors = (least_scale_for_bias(self.job, use) for use in uses)
        pairings = [max(pairing_for(self.job, use).value for use in side) for side in (uses, old_uses)]
        holds_biases = all(floor is None or (floor <= fit.weights.scale * 1.001).all() for floor in floors)
        return same_divisors and pairings[0] <= pairings[1] and holds_biases

    def _bias_codes(self, unit: Unit, bias: Array | None, inputs: Sequence[QParams], fit: Fit | None) -> Array | None:
        if bias is None or not inputs or not fit:
            return None
        dtype = np.dtype(self.job.target.bias_16 if inputs[0].type is IntType.I16 else "int32")
        codes = np.rint(bias.astype(np.float64) / (np.float32(inputs[0].scale) * fit.weights.scale.ravel()))
        return np.asarray(np.clip(codes, np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2), dtype)

    def _row_floor(self, unit: Unit, rescaling: Rescaling) -> float:
        reservoir = self.stats.tensors[unit.inputs[0]].reservoir
        assert reservoir
        divisors = rescaling.of_input(unit, unit.inputs[0])
        return row_floor(reservoir, np.ones(1) if divisors is None else divisors)

    def _non_finite_warnings(self, choices: Choices) -> list[str]:
        quantized = (unit for unit in self.job.graph.units if choices[unit.name].mode is not Mode.FLOAT)
        names = dict.fromkeys(name for unit in quantized for name in (*unit.inputs, *unit.outputs))
        return [
            f"The tensor {name!r} held NaN or infinity during calibration. Its range comes from the finite values."
            for name in names
            if name in self.stats.tensors and not self.stats.tensors[name].finite
        ]

    def _crushed_warnings(self, ports: dict[str, QParams]) -> list[str]:
        warnings = []
        for name, grid in ports.items():
            writer = self.job.graph.producers.get(name)
            for part in writer.inputs if writer and writer.kind is Kind.CONCAT else ():
                if (seen := self.stats.tensors.get(part)) and 0 < seen.high - seen.low < _CRUSHED_STEPS * grid.scale:
                    warnings.append(
                        f"The integer output {name!r} joins values of very different sizes, so {part!r} keeps under"
                        f' {_CRUSHED_STEPS} steps. Set io = "float", or give the model separate outputs.'
                    )
        return warnings
