"""An encoder with its decoder: beside the next token, does it write the same words as float?"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.judges.clues import Clues
from quantkit.judges.ctc import edit_distance
from quantkit.judges.distributions import Form, probabilities
from quantkit.judges.exhibits.words import cut
from quantkit.judges.figures import SHARE_FLOOR, Figure, share
from quantkit.judges.judge import Exhibit, Judge, Pair, Task
from quantkit.judges.language import Language
from quantkit.judges.sqnr import Reading, View
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Sample
from quantkit.workloads.decoder import LOGITS
from quantkit.workloads.encoder_decoder import EncoderDecoder
from quantkit.workloads.generation import WRITTEN

# Chinese, Japanese and Thai put no space between words, so each of their characters counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_SURE = 0.6  # the top token's mean probability, where sound or print leaves one right text; a caption has less
_FEWEST_IN_A_LOOP, _REPEATS = 24, 4  # words, and how often each then stands on average


@dataclass(frozen=True, kw_only=True, eq=False)
class Transcripts(Language):
    # A model that chooses freely goes on with other words once a near tie has tipped, and is none the worse for it.
    floor: float | None

    def tally(self, pair: Pair) -> Array:
        wanted, got = (_WORD.findall(_text(pair.sample, side[WRITTEN])) for side in (pair.expected, pair.actual))
        edits = edit_distance(np.array(wanted, str), np.array(got, str))
        # A decoder can fall into repeating itself, in float too. One such text must not outweigh all the others.
        is_loop = len(wanted) >= max(_FEWEST_IN_A_LOOP, _REPEATS * len(set(wanted)))
        length = 0 if is_loop else len(wanted) or min(edits, 1)
        return np.append(super().tally(pair), [max(length - edits, 0), length, not edits])

    def figures(self, tallies: Sequence[Array]) -> list[Figure]:
        agreed, total, same = np.stack(tallies)[:, -3:].T
        words = share("same words", agreed, total, "words", self.floor)
        of_tokens = super().figures([tally[:-3] for tally in tallies])
        figures = [words, *of_tokens] if self.floor and words.count else [*of_tokens, words]
        return [*figures, share("same whole text", same, np.ones_like(same), "samples")]

    def miss(self, tally: Array) -> float:
        return float(tally[-2] - tally[-3]) + super().miss(tally)

    def exhibit(self, pair: Pair) -> Exhibit:
        first, second = (cut(_text(pair.sample, side[WRITTEN])) for side in (pair.expected, pair.actual))
        return replace(super().exhibit(pair), answers=(first, second), is_spelled=True)


def _text(sample: Sample, tokens: Array) -> str:
    decode = sample.encoding.decode
    return decode(tokens.tolist()) if decode else " ".join(map(str, tokens.tolist()))


def recognize(clues: Clues) -> Iterator[Judge]:
    for logits in clues.outputs if isinstance(clues.samples[0].workload, EncoderDecoder) else ():
        reads_a_signal = any(values.dtype.kind == "f" for values in clues.samples[0].feeds.values())
        is_sure = reads_a_signal and probabilities(logits.rows(), Form.LOGITS).max(1).mean() > _SURE
        yield Transcripts(
            task=Task.LANGUAGE,
            reason="a decoder writes text from what its encoder has read",
            views={LOGITS: View(Reading.LOGITS)},
            output=LOGITS,
            tokens=None,
            floor=SHARE_FLOOR if is_sure else None,
        )
