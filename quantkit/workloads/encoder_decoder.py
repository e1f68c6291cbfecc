"""An encoder that feeds a decoder, as in speech recognition and translation. The decoder takes its likeliest token."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from quantkit.model.arithmetic import Array
from quantkit.model.signature import Sample, Signature
from quantkit.model.workload import Outputs, Phase, Run
from quantkit.workloads.decoder import LOGITS, SOURCE_MASK, STATES, Context, Decoder
from quantkit.workloads.generation import READING, WRITING, WRITTEN, Generation, GenerationConfig

_MOST_WRITTEN = 128  # tokens; half a minute of speech has about a hundred
_CALIBRATED_STEPS = 2


@dataclass(frozen=True, kw_only=True, eq=False)
class EncoderDecoder(Generation):
    encoder: Signature
    states: str  # the encoder's output
    config: GenerationConfig
    scripts: Mapping[int, Array] = field(default_factory=dict)  # by an episode's seed: float's prompt and its tokens

    @property
    def data_signature(self) -> Signature:
        return self.encoder

    def rehearsed(self, episodes: Iterable[Sample], run: Run) -> Self:
        return replace(self, scripts={episode.seed: self._script(episode, run) for episode in episodes})

    def calls(self, episode: Sample, run: Run) -> Iterator[Sample]:
        """A token's activations are the same in a prompt as in a step, so only the last few are steps."""
        yield episode
        decoder, context = self.decoder_for(episode), self._encoded(episode, run)
        tokens = self.scripts[episode.seed][:-1]
        *earlier, last = np.split(tokens, range(max(len(tokens) - _CALIBRATED_STEPS, 1), len(tokens)))
        for part in earlier:
            yield decoder.call(context, part)
            _, context = decoder.read(context, part, run)
        yield decoder.call(context, last)

    def answer(self, episode: Sample, run: Run) -> Outputs:
        """The logits along float's tokens, and what the model writes by itself from where it first leaves them."""
        decoder, script, start = self.decoder_for(episode), self.scripts[episode.seed], len(self.config.prompt)
        logits, context = decoder.read(self._encoded(episode, run), script[:start], run)
        picks = [place - 1 for place, allowed in enumerate(self.config.prompt) if len(allowed) > 1]
        rows, written = [logits[picks]], None
        for place in range(start, len(script)):
            rows.append(logits[-1:])
            if written is None and self._next(logits[-1], place) != script[place]:
                written = self._written(decoder, context, logits, run)
            if place + 1 < len(script):
                logits, context = decoder.read(context, script[place : place + 1], run)
        return {LOGITS: np.concatenate(rows)[None], WRITTEN: (script if written is None else written)[start:]}

    def typical_calls(self, episode: Sample, run: Run) -> list[Sample]:
        context, tokens = self._encoded(episode, run), self.scripts[episode.seed][:-1]
        return [
            episode,
            *(call for each in self.decoders for call in self._prompt_and_step(each, context, tokens, run)),
        ]

    def phases(self, episode: Sample, run: Run) -> list[Phase]:
        script, start = self.scripts[episode.seed], len(self.config.prompt)
        decoder, context = self.decoders[0], self._encoded(episode, run)
        _, step = self._prompt_and_step(decoder, context, script[: max(len(script) // 2, start)], run)
        calls, read = [episode, decoder.call(context, script[:start])], context.source[STATES].shape[1]
        return [
            Phase(name=READING, calls=calls, tokens=read),
            Phase(name=WRITING, calls=[step], tokens=1, repeats=self._usual_steps),
        ]

    @property
    def _usual_steps(self) -> int:
        return max(
            round(float(np.mean([len(each) for each in self.scripts.values()]))) - len(self.config.prompt) - 1, 1
        )

    def _encoded(self, episode: Sample, run: Run) -> Context:
        states = run(episode)[self.states]
        mask = episode.feeds.get("attention_mask")
        is_for_states = mask is not None and mask.shape == states.shape[:2]  # a mask of sound has a finer step
        source = {STATES: states, SOURCE_MASK: mask if is_for_states else np.ones(states.shape[:2], np.int64)}
        return Context(seed=episode.seed, source={name: np.asarray(values) for name, values in source.items()})

    def _script(self, episode: Sample, run: Run) -> Array:
        decoder, context = self.decoder_for(episode), self._encoded(episode, run)
        prompt: list[int] = []
        for allowed in self.config.prompt:
            if len(allowed) > 1:  # such as the language that Whisper hears
                logits, _ = decoder.read(context, np.array(prompt), run)
                allowed = (allowed[int(logits[-1, list(allowed)].argmax())],)
            prompt += allowed
        logits, context = decoder.read(context, np.array(prompt), run)
        return self._written(decoder, context, logits, run)

    def _written(self, decoder: Decoder, context: Context, logits: Array, run: Run) -> Array:
        """The context's tokens, and all that follow up to the end."""
        most = min(len(self.config.prompt) + _MOST_WRITTEN, self.config.most_tokens or np.inf)
        while True:
            token = self._next(logits[-1], len(context.tokens))
            if token in self.config.ends or len(context.tokens) + 1 >= most:
                return np.append(context.tokens, token)
            logits, context = decoder.read(context, np.array([token]), run)

    def _next(self, logits: Array, place: int) -> int:
        barred = (*self.config.never, *(self.config.never_first if place == len(self.config.prompt) else ()))
        logits = logits.copy()
        logits[[token for token in barred if token < len(logits)]] = -np.inf
        return int(logits.argmax())

    def _prompt_and_step(self, decoder: Decoder, context: Context, tokens: Array, run: Run) -> list[Sample]:
        logits, after = decoder.read(context, tokens[: max(len(tokens) - 1, 1)], run)
        return [decoder.call(context, tokens), decoder.call(after, logits[-1:].argmax(-1))]
