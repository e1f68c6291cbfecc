"""Language models: how far does the distribution of the next token move?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.judges.clues import Clues, Output
from quantkit.judges.distributions import Form, log_softmax
from quantkit.judges.exhibits.words import MOST_DIFFERENCES, spelled, worst_row
from quantkit.judges.figures import Figure, mean, of_sums, share
from quantkit.judges.judge import Difference, Exhibit, Judge, Pair, Task
from quantkit.judges.sqnr import Reading, View
from quantkit.model.arithmetic import Array
from quantkit.workloads.generation import READ, STEPS

# Many tokens are near ties. Good files keep 85 to 97 in 100 of them, and usable ones of 4 bits about 75.
_FLOOR = 0.7
_FLOOR_OF_STEPS = 0.5  # a few dozen lie far apart by chance, and a broken cache keeps next to none
_FEWEST_TOKENS = 64  # in a vocabulary; a table of positions or token types can be as small as a set of classes
_PADDING = 256  # rows by which an output layer may pass its table, or fall short of it
_CHUNK = 1 << 20  # values at a time
_CONTEXT = 6  # tokens that are shown before a prediction


@dataclass(frozen=True, kw_only=True, eq=False)
class Language(Judge):
    output: str
    tokens: str | None  # the input whose next token each position predicts

    def tally(self, pair: Pair) -> Array:
        expected, actual = pair.both(self.output)
        real = pair.real_positions(expected.shape[:-1])
        following = np.full(real.shape, -1)
        ids = self._ids(pair)
        if ids is not None and ids.shape == real.shape:
            following[:, :-1] = np.where(real[:, 1:] & (ids[:, 1:] < expected.shape[-1]), ids[:, 1:], -1)
        width, places = expected.shape[-1], np.flatnonzero(real)
        parts = np.array_split(places, max(1, min(len(places), len(places) * width // _CHUNK)))
        rows = expected.reshape(-1, width), actual.reshape(-1, width), following.ravel()
        steps = int(pair.expected.get(STEPS, np.array(0)))
        wanted, got = (side[len(side) - steps :].argmax(-1) for side in rows[:2])
        whole = np.sum([_tally(*(each[part] for each in rows)) for part in parts], 0)
        return np.append(whole, [np.count_nonzero(wanted == got), steps])

    def figures(self, tallies: Sequence[Array]) -> list[Figure]:
        _, divergence, agreed, total, float_loss, loss, known, agreed_in_steps, steps = np.stack(tallies).T
        figures = [share("same next token", agreed, total, "tokens", _FLOOR)]
        figures.append(mean("KL divergence", divergence, total, "tokens", (0, math.inf)))
        if steps.any():  # they are few, so a fault in the cache would hardly move the figures of all tokens
            figures.append(share("same next token in steps", agreed_in_steps, steps, "tokens", _FLOOR_OF_STEPS))
        if known.any():
            for name, losses in (("perplexity of float", float_loss), ("perplexity of the result", loss)):
                records, count = np.stack([losses, known], 1), round(known.sum())
                figures.append(
                    of_sums(name, records, _perplexity, "number", count=count, counted="tokens", within=(1, math.inf))
                )
        return figures

    def miss(self, tally: Array) -> float:
        return float(tally[1] / max(tally[3], 1))

    def exhibit(self, pair: Pair) -> Exhibit:
        sample, both = pair.sample, pair.both(self.output)
        real = pair.real_positions(both[0].shape[:-1]).reshape(len(both[0]), -1)
        expected, actual = (side.reshape(*real.shape, -1) for side in both)
        differs = real & (expected.argmax(-1) != actual.argmax(-1))
        row, ids = worst_row(differs), self._ids(pair)

        def context(place: int) -> str:
            if ids is None or ids.shape != real.shape:
                return "the end" if place == real.shape[1] - 1 else f"position {place}"
            before = ids[row, : place + 1][real[row, : place + 1]]
            return f"after {spelled(sample, before[-_CONTEXT:].tolist())}"

        def prediction(logits: Array) -> str:
            return f"{spelled(sample, [int(logits.argmax())])} ({np.exp(log_softmax(logits).max()):.0%})"

        places = np.flatnonzero(differs[row])[:MOST_DIFFERENCES].tolist() or np.flatnonzero(real[row])[-1:].tolist()
        differences = [
            Difference(context(at), prediction(expected[row, at]), prediction(actual[row, at])) for at in places
        ]
        total, changed = np.count_nonzero(real[row]), np.count_nonzero(differs[row])
        first = "the next token" + (f" at each of {total:,} positions" if total > 1 else "")
        second = f"another at {changed:,} of them" if changed and total > 1 else "another" if changed else "the same"
        return Exhibit(answers=(first, second), row=row, label="", differences=differences)

    def _ids(self, pair: Pair) -> Array | None:
        return pair.expected.get(READ, pair.sample.feeds.get(self.tokens or ""))


def _tally(expected: Array, actual: Array, following: Array) -> Array:
    wanted, got = log_softmax(expected), log_softmax(actual)
    shares, known = np.exp(wanted), np.flatnonzero(following >= 0)
    information = math.log(wanted.shape[-1]) * len(wanted) + (shares * wanted).sum(dtype=np.float64)
    divergence = max((shares * (wanted - got)).sum(dtype=np.float64), 0)
    losses = (-side[known, following[known]].sum(dtype=np.float64) for side in (wanted, got))
    same = np.count_nonzero(wanted.argmax(-1) == got.argmax(-1))
    return np.array([information, divergence, same, len(wanted), *losses, len(known)])


def _perplexity(sums: Array) -> float:
    return math.exp(min(sums[0] / max(sums[1], 1), 700))


def recognize(clues: Clues) -> Iterator[Judge]:
    for output in clues.floats(2, 3):
        width = output.shape[-1]
        is_vocabulary = width >= _FEWEST_TOKENS and any(
            0 <= abs(width - rows) <= _slack(rows) for rows in clues.vocabularies
        )
        # A table's rows can equal the hidden size by chance, but no norm writes logits.
        is_vocabulary &= output.is_named("logit") or not output.is_named("hidden|emb|state|pool|feat")
        is_known = clues.is_stated or clues.samples[0].workload.task == Task.LANGUAGE
        if (is_vocabulary or is_known) and width > 1 and output.form() in (None, Form.LOGITS):
            if not is_known and _restores_its_input(clues, output):
                continue
            yield Language(
                task=Task.LANGUAGE,
                reason=f"{output.name!r} scores each token of the vocabulary",
                views={output.name: View(Reading.LOGITS)},
                output=output.name,
                tokens=clues.tokens if clues.has_row_for_each_token(output) else None,
            )
            return


def _slack(rows: int) -> int:
    return min(_PADDING, rows // 64)


def _restores_its_input(clues: Clues, output: Output) -> bool:
    """A masked language model classifies each token, and predicts no next one."""
    ids = clues.samples[0].feeds.get(clues.tokens or "")
    tops = output.seen[0].argmax(-1)
    return ids is not None and ids.shape == tops.shape and ids.size > 4 and float(np.mean(ids == tops)) > 0.6
