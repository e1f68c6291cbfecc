"""The one way in which a search learns how a plan does in the real runtime."""

from collections.abc import Collection, Sequence
from typing import Protocol

from quantkit.calibration.side_by_side import SideBySide
from quantkit.judges.panel import Scorecard
from quantkit.model.plan import Plan
from quantkit.model.workload import Outputs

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

    def metric_drop(self, plan: Plan) -> float:
        """How much of the user's metric the plan loses."""


def noise_power(decibels: float) -> float:
    """Relative to the signal's."""
    return float(10 ** (-decibels / 10))


def distortion(evaluator: Evaluator, plan: Plan, against: Answers | None = None) -> float:
    """The judges' noise power. It is smooth, and adds up over units."""
    return noise_power(evaluator.score(evaluator.answers(plan), against).distortion_db)
