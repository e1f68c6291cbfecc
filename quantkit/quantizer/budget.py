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
