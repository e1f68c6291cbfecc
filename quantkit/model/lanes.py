"""How many calls of a model may be under way at once."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from quantkit.memory import LARGE_MODEL
from quantkit.model.backend import Artifact, Backend
from quantkit.model.signature import Sample, spread
from quantkit.model.work import tensor_sizes
from quantkit.threads import lanes_for

_LOOKED_AT = 8  # samples, of which the largest counts
_LEAST_GROWTH = 32  # from the feeds to all tensors; where sizes are open, the guess is too low for a large picture
_FLOAT_BYTES = 4


@runtime_checkable
class _Reentrant(Protocol):
    def is_reentrant(self) -> bool: ...


def is_reentrant(artifact: Artifact) -> bool:
    """Whether its runners take calls from several threads at once. A source speaks for the observers too."""
    return isinstance(artifact, _Reentrant) and artifact.is_reentrant()


def lanes_for_calls(backend: Backend, samples: Sequence[Sample]) -> int:
    """By the bytes of a call's tensors. A large model needs all the room for itself."""
    if len(samples) < 2 or backend.original.size > LARGE_MODEL:
        return 1
    looked_at = spread(samples, _LOOKED_AT)
    largest = max(looked_at, key=_fed_values)
    guessed = sum(tensor_sizes(backend.graph, largest).values())
    # A stream is in memory as a whole, with the answers of two models.
    in_a_stream = 3 * max(len(sample.later) * _fed_values(sample) for sample in looked_at)
    at_most = max(guessed, _LEAST_GROWTH * _fed_values(largest)) + in_a_stream
    # The first tells whether threads pay, and the second how many have room.
    return min(lanes_for(_FLOAT_BYTES * guessed), lanes_for(_FLOAT_BYTES * at_most))


def _fed_values(sample: Sample) -> int:
    return sum(values.size for values in sample.feeds.values())
