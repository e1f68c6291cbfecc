"""Rough running times from the target's table, counted in float multiplications."""

from collections.abc import Iterable, Mapping

from quantkit.calibration.stats import Stats
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.model.work import multiplies
from quantkit.quantizer.job import Choice, Choices, Job

_PASS = 10  # a float pass over one value takes as long as this many multiplications in a matrix product


class Costs:
    def __init__(self, job: Job, stats: Stats, guessed_sizes: Mapping[str, int]) -> None:
        self._job = job
        seen = {name: tensor.values // tensor.samples for name, tensor in stats.tensors.items() if tensor.values}
        self._sizes = {**guessed_sizes, **seen}
        for unit in job.graph.units:  # a product's output is seldom observed, but follows from its input
            if unit.kind is Kind.MATMUL and unit.weights and unit.inputs and unit.inputs[0] in seen:
                _, out, k = unit.weights.shape
                self._sizes[unit.outputs[0]] = seen[unit.inputs[0]] // k * out
            elif not unit.weights and (known := [self._sizes[name] for name in job.activations(unit)]):
                self._sizes |= {name: min(self._sizes[name], sum(known)) for name in unit.outputs if name not in seen}

    def of_unit(self, unit: Unit, choice: Choice) -> float:
        read, written = (sum(self._sizes[name] for name in names) for names in (unit.inputs, unit.outputs))
        work = multiplies(unit, self._sizes) + _PASS * (read + written)
        if choice.mode not in (Mode.STATIC, Mode.DYNAMIC):
            return work
        return work / self._job.kernel(unit).speedup + choice.per_row * _PASS * (3 * read + 2 * written) / 2

    def of(self, choices: Choices, units: Iterable[Unit] | None = None) -> float:
        return sum(self.of_unit(unit, choices[unit.name]) for unit in units or self._job.graph.units)
