"""Measures how much of the error at the model's outputs each stretch of units causes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from quantkit.model.graph import Graph, Unit
from quantkit.quantizer.tuning import Tuning

NoiseOf = Callable[[Sequence[Unit]], float]  # runs a probe in which only these units are quantized


@dataclass(frozen=True)
class Stretch:
    """Units that follow one another, and the noise that they alone add, relative to the output's power."""

    steps: Sequence[Sequence[Unit]]  # a new step begins at each unit with weights
    noise: float

    @property
    def units(self) -> list[Unit]:
        return [unit for step in self.steps for unit in step]


def measure(graph: Graph, units: Collection[Unit], noise_of: NoiseOf, tuning: Tuning) -> list[Stretch]:
    """Cuts `units` into a few stretches, and then halves the noisiest again and again. Noises add, near enough."""
    wanted = set(units)
    steps: list[list[Unit]] = [[]]
    for unit in graph.units:
        if unit.weights:
            steps.append([])
        if unit in wanted:
            steps[-1].append(unit)
    steps = [step for step in steps if step]

    def probed(part: Sequence[Sequence[Unit]]) -> Stretch:
        return Stretch(part, noise_of([unit for step in part for unit in step]))

    cuts = min(tuning.first_stretches, len(steps))
    stretches = [probed(steps[len(steps) * cut // cuts : len(steps) * (cut + 1) // cuts]) for cut in range(cuts)]
    for _ in range((tuning.most_probes - cuts) // 2):
        divisible = [stretch for stretch in stretches if len(stretch.steps) > 1]
        if not divisible:
            break
        worst = max(divisible, key=lambda stretch: stretch.noise)
        middle = len(worst.steps) // 2
        stretches.remove(worst)
        stretches += [probed(worst.steps[:middle]), probed(worst.steps[middle:])]
    return stretches
