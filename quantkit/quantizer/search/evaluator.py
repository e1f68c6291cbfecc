"""The one way in which a search learns how a plan does in the real runtime."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from quantkit.model.arithmetic import Array
from quantkit.model.fidelity import NoiseMeter
from quantkit.model.plan import Plan

Answers = Sequence[Mapping[str, Array]]  # the outputs for each of the evaluator's samples


class Evaluator(Protocol):
    """Each call emits the plan and runs it. One that the runtime refuses raises `RuntimeRefusal`."""

    @property
    def expected(self) -> Answers:
        """The float model's."""

    def answers(self, plan: Plan, *, plain: bool = False) -> Answers:
        """`plain` turns the runtime's fusions and delegates off."""

    def reported_sqnr(self, plan: Plan) -> float:
        """On the samples that the report will judge."""

    def speedup(self, plan: Plan, over: Plan | None = None) -> float:
        """Measured in turns, against another plan or else the float model."""

    def metric_drop(self, plan: Plan) -> float:
        """How much of the user's metric the plan loses."""


def sqnr(expected: Answers, actual: Answers) -> float:
    meter = NoiseMeter()
    for wanted, got in zip(expected, actual, strict=True):
        meter.add(wanted, got)
    return meter.worst()


def noise_power(sqnr_db: float) -> float:
    """Relative to the signal's."""
    return float(10 ** (-sqnr_db / 10))
