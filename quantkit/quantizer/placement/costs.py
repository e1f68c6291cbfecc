"""Rough running times, counted in float multiplications, by which the search weighs time against fidelity."""

from collections.abc import Iterable, Mapping

from quantkit.calibration.stats import Stats
from quantkit.model.graph import Mode, Unit
from quantkit.model.work import multiplies
from quantkit.quantizer.job import Choice, Choices, Job
from quantkit.quantizer.placement.sizes import sizes_in_a_call
from quantkit.quantizer.placement.timing import Timing


class Costs:
    def __init__(self, job: Job, stats: Stats, guessed_sizes: Mapping[str, int]) -> None:
        self._job = job
        self._sizes = sizes_in_a_call(job, stats, guessed_sizes)
        self.timing = Timing(job, job.target.times, self._sizes) if job.target.times else None

    def of(self, choices: Choices, units: Iterable[Unit] | None = None) -> float:
        return 1 + sum(self._of_unit(unit, choices) for unit in units or self._job.graph.units)

    def size(self, tensor: str) -> int:
        return self._sizes[tensor]

    def in_float(self) -> float:
        return self.of({unit.name: Choice(Mode.FLOAT, "") for unit in self._job.graph.units})

    def time(self, choices: Choices) -> float:
        """Of a whole call, in a unit of its own: by the target's time table, where it has one."""
        return self.timing.of(choices) if self.timing else self.of(choices)

    def speedup(self, choices: Choices) -> float:
        """Of a whole call over float. Where the target has a time table, fixed costs and thin layers count too."""
        return self.timing.speedup(choices) if self.timing else self.in_float() / self.of(choices)

    def _of_unit(self, unit: Unit, choices: Choices) -> float:
        choice, tuning = choices[unit.name], self._job.tuning
        passed = sum(self._sizes[name] for name in (*unit.inputs, *unit.outputs))
        passes = 1 + tuning.per_token_passes if choice.per_token else 1
        crossing = 0
        for name in unit.inputs:
            writer = self._job.graph.producers.get(name)
            if writer and (choices[writer.name].mode is Mode.STATIC) != (choice.mode is Mode.STATIC):
                crossing += self._sizes[name]
        speedup = self._job.kernel(unit).speedup if choice.mode in (Mode.STATIC, Mode.DYNAMIC) else 1
        work = multiplies(unit, self._sizes) / speedup
        return work + tuning.pass_cost * passes * passed + tuning.crossing_cost * crossing
