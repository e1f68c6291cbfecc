"""The graphs of a decoder, known by the names that exporters give their ports, and the feeds of each call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from quantkit.model.arithmetic import Array
from quantkit.model.signature import Port, Sample, Signature
from quantkit.model.workload import Outputs, Run

LOGITS = "logits"
STATES, SOURCE_MASK = "encoder_hidden_states", "encoder_attention_mask"
_TOKENS = ("input_ids", "decoder_input_ids")
_MASKS = ("attention_mask", "decoder_attention_mask")
_POSITIONS = ("position_ids", "cache_position")
_ZEROS = ("token_type_ids", "num_logits_to_keep")  # a count of zero keeps all logits
HAS_CACHE = "use_cache_branch"
_KNOWN = (*_TOKENS, *_MASKS, *_POSITIONS, *_ZEROS, HAS_CACHE, STATES, SOURCE_MASK)
_PAST, _PRESENT = (re.compile(rf"{word}(?:_key_values)?[._](.+)") for word in ("past", "present"))


@dataclass(frozen=True, kw_only=True, eq=False)
class Context:
    """All that a decoder has seen of an episode."""

    seed: int
    source: Mapping[str, Array] = field(default_factory=dict)  # what the encoder hands on
    tokens: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    cache: Mapping[str, Array] = field(default_factory=dict)  # by the part of its name that both ends share


@dataclass(frozen=True, kw_only=True, eq=False)
class DecoderGraph:
    signature: Signature
    tokens: Port
    past: Mapping[str, Port]  # each of these two by the part of its name that both ends share
    present: Mapping[str, str]
    head_size: int | None  # for a cache whose port leaves it open

    @classmethod
    def of(cls, signature: Signature, head_size: int | None) -> Self | None:
        """None unless it turns tokens into logits, and a loop can fill all its inputs."""
        needed = [port for port in signature.inputs if not port.optional]
        tokens = [port for port in needed if port.name in _TOKENS and len(port.shape or ()) == 2]
        past = {found[1]: port for port in needed if (found := _PAST.fullmatch(port.name))}
        present = {found[1]: port.name for port in signature.outputs if (found := _PRESENT.fullmatch(port.name))}
        if len(tokens) != 1 or all(port.name != LOGITS for port in signature.outputs):
            return None
        if any(port.name not in _KNOWN and port not in past.values() for port in needed):
            return None
        most_open = 3 if head_size else 2  # the batch, the tokens so far, and the head's size
        if any(port.shape is None or port.shape.count(None) > most_open for port in past.values()):
            return None
        if past and all(None not in (port.shape or ())[1:] for port in past.values()):  # a buffer of a fixed size
            return None
        return cls(signature=signature, tokens=tokens[0], past=past, present=present, head_size=head_size)

    @property
    def reads_an_encoder(self) -> bool:
        names = [port.name for port in self.signature.inputs]
        return STATES in names or SOURCE_MASK in names or not self.past.keys() <= self.present.keys()

    @property
    def is_merged(self) -> bool:
        return any(port.name == HAS_CACHE for port in self.signature.inputs)

    @property
    def can_begin(self) -> bool:
        """Whether it reads a prompt, with no cache yet."""
        has_states = any(port.name == STATES for port in self.signature.inputs)
        is_open = (self.tokens.shape or ())[1] is None
        return is_open and self.past.keys() <= self.present.keys() and has_states == self.reads_an_encoder

    def call(self, context: Context, tokens: Array) -> Sample:
        feeds = {**context.source, self.tokens.name: tokens[None]}
        feeds |= {port.name: context.cache[key] for key, port in self.past.items() if key in context.cache}
        seen = len(context.tokens) if self.past else 0
        # Calibration halves the samples by whether the seed is odd, and an episode must stay in one half.
        seed = (context.seed + 2 * len(context.tokens)) % 2**64
        return Sample(signature=self.signature.name, feeds=self.filled(feeds, seen), seed=seed)

    def filled(self, feeds: Mapping[str, Array], seen: int) -> dict[str, Array]:
        """With the inputs that follow from the tokens, of which the cache holds so many earlier ones."""
        batch, count = feeds[self.tokens.name].shape
        mask = next((feeds[name] for name in _MASKS if name in feeds), np.ones((batch, seen + count), np.int64))
        positions = np.maximum(np.cumsum(mask != 0, -1) - 1, 0)[..., -count:]

        def made(port: Port) -> Array:
            rank = len(port.shape or ())
            if port.name in _MASKS:
                return mask
            if port.name in _POSITIONS:
                return np.asarray(positions[0] if rank == 1 else positions)
            if port.name in (HAS_CACHE, *_ZEROS):
                return np.full((batch, count) if rank == 2 else (1,) * rank, port.name == HAS_CACHE and seen > 0)
            if port.name == SOURCE_MASK:
                return np.ones(feeds[STATES].shape[:2], np.int64)
            return self._empty(port, batch)

        ports = (port for port in self.signature.inputs if port.name in feeds or not port.optional)
        return {
            port.name: np.asarray(feeds[port.name] if port.name in feeds else made(port), port.dtype) for port in ports
        }

    def _empty(self, cache: Port, batch: int) -> Array:
        open_sizes = iter((batch, 0, self.head_size or 0))
        return np.zeros([next(open_sizes) if size is None else size for size in cache.shape or ()], cache.dtype)


@dataclass(frozen=True, kw_only=True, eq=False)
class Decoder:
    """The graph that reads the prompt, and the one that steps. They may be the same."""

    first: DecoderGraph
    later: DecoderGraph

    def call(self, context: Context, tokens: Array) -> Sample:
        """The one that goes on from the context. Without a cache, it reads all the tokens again."""
        graph = self._graph(context)
        return graph.call(context, tokens if graph.past else np.concatenate([context.tokens, tokens]))

    def read(self, context: Context, tokens: Array, run: Run) -> tuple[Array, Context]:
        """The logits that follow each of the tokens, and the context after them."""
        outputs = run(self.call(context, tokens))
        return outputs[LOGITS][0, -len(tokens) :], self._after(context, tokens, outputs)

    def _graph(self, context: Context) -> DecoderGraph:
        return self.later if len(context.tokens) else self.first

    def _after(self, context: Context, tokens: Array, outputs: Outputs) -> Context:
        # In a step, a merged decoder hands out nothing for the encoder's keys, which stay as they are.
        new = {key: outputs[name] for key, name in self._graph(context).present.items() if outputs[name].size}
        return replace(context, tokens=np.concatenate([context.tokens, tokens]), cache={**context.cache, **new})
