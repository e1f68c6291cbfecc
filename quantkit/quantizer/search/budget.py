"""How much fidelity a user lets quantization cost."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from quantkit.model.arithmetic import Array


@dataclass(frozen=True)
class Metric:
    """A user's own measure of a model, where higher is better, and the most that it may drop.

    `score` gets a function that runs the model on one sample and returns its outputs by name.
    """

    score: Callable[[Callable[[Any], Mapping[str, Array]]], float]
    max_drop: float


@dataclass(frozen=True, kw_only=True)
class Budget:
    min_sqnr: float | None = None
    max_drop: float | None = None

    def __bool__(self) -> bool:
        return self.min_sqnr is not None or self.max_drop is not None

    def allows(self, sqnr_db: float, drop: float | None) -> bool:
        return not self.shortfall(sqnr_db, drop)

    def shortfall(self, sqnr_db: float, drop: float | None) -> str:
        """How near a plan came, or nothing if it is within the budget."""
        if self.min_sqnr is not None and sqnr_db < self.min_sqnr:
            return f"reaches {sqnr_db:.1f} dB of the {self.min_sqnr:g} dB asked for"
        if self.max_drop is not None and not (drop is not None and drop <= self.max_drop):
            return f"loses {drop:.4g} of the metric, where {self.max_drop:g} is allowed"
        return ""
