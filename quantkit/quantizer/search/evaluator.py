"""The one way in which a search learns how a plan does in the real runtime."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from quantkit.calibration.side_by_side import SideBySide
from quantkit.judges.panel import Scorecard
from quantkit.model.arithmetic import Array
from quantkit.model.plan import Plan
from quantkit.model.workload import Outputs
from quantkit.quantizer.simulation import Simulation

Answers = Sequence[Outputs]  # for each of the evaluator's samples


class Evaluator(Protocol):
    """Each call with a plan emits it and runs it. One that the runtime refuses raises `RuntimeRefusal`."""

    def answers(self, plan: Plan, *, plain: bool = False) -> Answers:
        """On a few samples. `plain` turns the runtime's fusions and delegates off."""

    def score(self, answers: Answers, against: Answers | None = None) -> Scorecard:
        """What the model's judges make of them, against other answers or else the float model's."""

    def reported(self, plan: Plan) -> Scorecard:
        """On all the samples that the report will judge."""

    def speedup(self, plan: Plan, over: Plan | None = None) -> float:
        """Measured in turns, against another plan or else the float model."""

    def side_by_side(self, wanted: Sequence[Collection[str]]) -> SideBySide | None:
        """Both networks on the samples of the fit, with a stage for each set of tensors. None without such samples."""

    def calls_of(self, tensors: Collection[str]) -> Mapping[str, Simulation]:
        """What these hold in a few calls of the float model."""

    def effects(self, deviations: Mapping[str, Array]) -> Mapping[str, float]:
        """The judges' noise power where the products that read one tensor get it with white noise, in the float model.

        Empty where the backend cannot tell, or where it would take long.
        """

    def metric_drop(self, plan: Plan) -> float:
        """How much of the user's metric the plan loses."""


def noise_power(decibels: float) -> float:
    """Relative to the signal's."""
    return float(10 ** (-decibels / 10))


def distortion(evaluator: Evaluator, plan: Plan, against: Answers | None = None) -> float:
    """The judges' noise power. It is smooth, and adds up over units."""
    return noise_power(evaluator.score(evaluator.answers(plan), against).distortion_db)
