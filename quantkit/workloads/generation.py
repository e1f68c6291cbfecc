"""What all models that write token by token share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from quantkit.model.signature import Sample, Signature
from quantkit.model.workload import Run, Workload
from quantkit.workloads.decoder import Decoder

READ, WRITTEN, STEPS = "tokens read", "tokens written", "steps taken"  # records of an answer
READING, WRITING = "reading", "writing"


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    """What a model's side files say about its loop."""

    head_size: int | None = None
    # For an encoder's decoder: the tokens that may stand at each place of its prompt. It picks among several.
    prompt: tuple[tuple[int, ...], ...] = ()
    ends: tuple[int, ...] = ()
    never: tuple[int, ...] = ()  # tokens that it must not write
    never_first: tuple[int, ...] = ()
    most_tokens: int | None = None  # that the decoder has positions for


@dataclass(frozen=True, kw_only=True, eq=False)
class Generation(Workload, ABC):
    decoders: Sequence[Decoder]  # a folder may hold a merged one, and the same as two graphs
    continues_text: bool = False  # the data is the start of its text, and no source to write another from
    task: str = "language"
    records: frozenset[str] = frozenset({READ, WRITTEN, STEPS})

    @property
    @abstractmethod
    def data_signature(self) -> Signature:
        """The ports that data fills."""

    @abstractmethod
    def rehearsed(self, episodes: Iterable[Sample], run: Run) -> Self:
        """With what the float model does in these episodes, so that all other models are held to the same course."""

    @property
    def signatures(self) -> set[str]:
        """The names of all that it calls."""
        graphs = (graph for decoder in self.decoders for graph in (decoder.first, decoder.later))
        return {self.data_signature.name, *(graph.signature.name for graph in graphs)}

    def decoder_for(self, episode: Sample) -> Decoder:
        """They take turns, so that each file is calibrated and judged. The seed's last bit has another use."""
        return self.decoders[(episode.seed >> 1) % len(self.decoders)]
