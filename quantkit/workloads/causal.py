"""A causal language model: it reads a prompt in one call, and then steps through the last tokens with its cache."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Self

import numpy as np

from quantkit.errors import RuntimeRefusal
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Sample, Signature
from quantkit.model.workload import Outputs, Phase, Run
from quantkit.workloads.decoder import LOGITS, Context, Decoder, DecoderGraph
from quantkit.workloads.generation import READ, READING, STEPS, WRITING, Generation

_STEPS = 8  # a step takes as long as reading ten tokens
_MOST_JUDGED = 256  # positions of an episode; each has a logit for every token of the vocabulary
_SHORT_PROMPT = 48
_TIMED_PROMPT, _TIMED_STEPS = 128, 32
_REHEARSED = 4  # episodes
_TOKENS_OF_A_SAMPLE = 64
_NO_STEPS = "The float model refuses to go on from its own cache, so only its reading of a prompt was judged."


@dataclass(frozen=True, kw_only=True, eq=False)
class CausalGeneration(Generation):
    continues_text: bool = True
    takes_steps: bool = True
    # By an episode's seed: steps with float's cache. With these, calibration needs no second session to make one.
    steps: Mapping[int, Sequence[Sample]] = field(default_factory=dict)

    @property
    def data_signature(self) -> Signature:
        graph = self._entrance
        ports = (port if port is graph.tokens else replace(port, optional=True) for port in graph.signature.inputs)
        return replace(graph.signature, inputs=tuple(ports))

    def opening(self, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        return self._entrance.filled(feeds, self._cached(feeds))

    def rehearsed(self, episodes: Iterable[Sample], run: Run) -> Self:
        plain = islice((episode for episode in episodes if self._tokens(episode) is not None), _REHEARSED)
        try:
            steps = {episode.seed: self.typical_calls(episode, run)[1:] for episode in plain}
            for call in next(iter(steps.values()), ()):
                run(call)
        except RuntimeRefusal:
            return replace(self, takes_steps=False, notes=[_NO_STEPS])
        return replace(self, steps=steps)

    def calls(self, episode: Sample, run: Run) -> Iterator[Sample]:
        """A token's activations are the same in a prompt as in a step, where they cost ten times as much."""
        tokens = self._tokens(episode)
        yield episode if tokens is None else self.decoder_for(episode).call(Context(seed=episode.seed), tokens)
        yield from self.steps.get(episode.seed, ())

    def answer(self, episode: Sample, run: Run) -> Outputs:
        """The logits of the last positions. Half of the episodes end early, so that the first ones are judged too."""
        tokens = self._tokens(episode)
        if tokens is None:
            return {LOGITS: run(episode)[LOGITS], READ: episode.feeds[self._entrance.tokens.name]}
        tokens = tokens[:_MOST_JUDGED] if episode.seed >> 8 & 1 else tokens
        decoder, context = self.decoder_for(episode), Context(seed=episode.seed)
        steps = min(_STEPS, len(tokens) // 2) if self.takes_steps else 0
        rows = []
        for part in np.split(tokens, range(len(tokens) - steps, len(tokens))):
            logits, context = decoder.read(context, part, run)
            rows.append(logits[steps - _MOST_JUDGED :].copy())
            del logits  # a prompt's are a large model's peak
        judged = np.concatenate(rows)
        return {LOGITS: judged[None], READ: tokens[None, -len(judged) :], STEPS: np.array(steps)}

    def typical_calls(self, episode: Sample, run: Run) -> list[Sample]:
        tokens = self._tokens(episode)
        if tokens is None:
            return [episode]
        parts = (self._prompt_and_step(decoder, episode, tokens[:_SHORT_PROMPT], run) for decoder in self.decoders)
        return [call for part in parts for call in part]

    def phases(self, episode: Sample, run: Run) -> list[Phase]:
        tokens = self._tokens(episode)
        if tokens is None:
            return super().phases(episode, run)
        prompt, *step = self._prompt_and_step(self.decoders[0], episode, tokens[:_TIMED_PROMPT], run)
        reading = Phase(name=READING, calls=[prompt], tokens=min(len(tokens), _TIMED_PROMPT))
        return [reading, Phase(name=WRITING, calls=step, tokens=1, repeats=_TIMED_STEPS)] if step else [reading]

    def worth(self, episode: Sample) -> int:
        return max(1, episode.feeds[self._entrance.tokens.name].size // _TOKENS_OF_A_SAMPLE)

    @property
    def _entrance(self) -> DecoderGraph:
        return self.decoders[0].first

    def _cached(self, feeds: Mapping[str, Array]) -> int:
        """The tokens in a cache that the data brings."""
        given = (port for port in self._entrance.past.values() if port.name in feeds)
        open_axes = ((port, [axis for axis, n in enumerate(port.shape or ()) if n is None]) for port in given)
        return max((feeds[port.name].shape[axes[1]] for port, axes in open_axes if len(axes) > 1), default=0)

    def _tokens(self, episode: Sample) -> Array | None:
        """None for a batch, or a call with padding or a cache of its own. Such a call is made as it was given."""
        graph, feeds = self._entrance, episode.feeds
        tokens = feeds[graph.tokens.name]
        plain = graph.filled({graph.tokens.name: tokens}, 0)
        is_plain = all(name in plain and np.array_equal(values, plain[name]) for name, values in feeds.items())
        return tokens[0] if is_plain and len(tokens) == 1 and tokens.size else None

    def _prompt_and_step(self, decoder: Decoder, episode: Sample, tokens: Array, run: Run) -> list[Sample]:
        context = Context(seed=episode.seed)
        prompt = decoder.call(context, tokens)
        if not self.takes_steps:
            return [prompt]
        logits, context = decoder.read(context, tokens[: max(len(tokens) - 1, 1)], run)
        # A copy, since a runtime's own array keeps all the memory of its session.
        context = replace(context, cache={key: values.copy() for key, values in context.cache.items()})
        return [prompt, decoder.call(context, logits[-1:].argmax(-1))]
