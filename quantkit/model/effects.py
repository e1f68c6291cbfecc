"""What a backend offers to tell how much an error inside the model shows in its answers."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

from quantkit.model.arithmetic import Array
from quantkit.model.signature import Sample
from quantkit.model.workload import Outputs

Disturbed = Callable[[str | None, Sample], Outputs]  # takes the tensor that gets noise in this call, if any


@runtime_checkable
class Disturbing(Protocol):
    def disturbed(self, deviations: Mapping[str, Array]) -> AbstractContextManager[Disturbed]:
        """The float model, in which the matrix products that read a tensor can get it with seeded white noise.

        `deviations` has one for each of the tensor's channels.
        """
