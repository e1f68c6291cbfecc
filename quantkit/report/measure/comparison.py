"""Runs the float and the quantized model side by side, as they would be served."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from quantkit.errors import RuntimeRefusal
from quantkit.judges.judge import Pair
from quantkit.judges.panel import Panel, Scorecard
from quantkit.memory import LARGE_MODEL, Shelf, forget_shelved
from quantkit.model.backend import Artifact, Backend, Runner
from quantkit.model.lanes import is_reentrant, lanes_for_calls
from quantkit.model.runtime import Runtime
from quantkit.model.signature import Sample
from quantkit.model.workload import Outputs, Phase
from quantkit.progress import counting
from quantkit.recipe.settings import Recipe
from quantkit.report.facts import Timing, TokenRate
from quantkit.report.measure.other_uses import OtherUses
from quantkit.report.measure.timing import (
    Times,
    made_up_samples,
    phases_to_time,
    speedup_of,
    time_both,
    time_in_turns,
    was_busy,
)
from quantkit.threads import in_order, sharing_cores

_MOST_HELD_BYTES = 1 << 29  # of a large model's answers, which wait on disk while the other one is open
_MISSES = 4


@dataclass(frozen=True, kw_only=True)
class Comparison:
    card: Scorecard
    phases: Sequence[Phase] = ()  # that were timed
    timing: Timing | None = None
    speedup: float | None = None

    @property
    def calls(self) -> Sequence[Sample]:
        """Those of the first phase, which reach every layer."""
        return self.phases[0].calls if self.phases else ()


@dataclass(frozen=True)
class _Source:
    model: Artifact
    backend: Backend
    answers: Sequence[Outputs]  # to all the samples, or to none
    made_up: Sequence[Sample]  # to time, if there is no sample


def compare_models(
    backend: Backend,
    runtime: Runtime,
    quantized: Artifact,
    samples: Sequence[Sample],
    panel: Panel,
    recipe: Recipe,
    expected: Sequence[Outputs] = (),
    made_up: Sequence[Sample] = (),
) -> Comparison:
    source, card = _Source(runtime.host_source(backend.original), backend, expected, made_up), Scorecard(panel, _MISSES)
    run = _one_at_a_time if source.model.size > LARGE_MODEL else _side_by_side
    times = run(source, quantized, samples, card, recipe)
    phases = [each.phase for each in times]
    if not times or any(map(math.isnan, times[0].before)):
        return Comparison(card=card, phases=phases)
    before, after = (sum(each.phase.repeats * each.medians[side] for each in times) for side in (0, 1))
    timing = Timing(
        float_seconds=before,
        quantized_seconds=after,
        rounds=min(min(len(each.before), len(each.after)) for each in times),
        threads=recipe.timing_threads,
        shapes={name: list(values.shape) for name, values in phases[0].calls[0].feeds.items()},
        made_up_inputs=not samples,
        busy=any(was_busy(each.before, each.after) for each in times),
        rates=[_rate(each) for each in times if each.phase.tokens],
    )
    return Comparison(card=card, phases=phases, timing=timing, speedup=speedup_of(times))


def _rate(times: Times) -> TokenRate:
    phase, (before, after) = times.phase, times.medians
    return TokenRate(
        phase=phase.name,
        tokens=phase.tokens * phase.repeats,
        of_float=phase.tokens / before,
        of_result=phase.tokens / after,
    )


def _side_by_side(
    source: _Source, quantized: Artifact, samples: Sequence[Sample], card: Scorecard, recipe: Recipe
) -> list[Times]:
    """Fills the card."""
    threads, lanes = recipe.timing_threads, 1
    if is_reentrant(source.model) and is_reentrant(quantized):  # the sessions that are timed leave cores idle
        with sharing_cores(threads):
            lanes = lanes_for_calls(source.backend, samples)
    with source.model.open(threads=threads) as original, quantized.open(threads=threads) as result:
        phases = _phases(source, original, samples, recipe)

        def pair(sample: Sample) -> Pair:
            return Pair(sample, sample.answer(original.run), sample.answer(result.run))

        with closing(in_order(pair, counting(samples, "Judging", "sample"), lanes)) as pairs:
            for each in pairs:
                card.add(each)
        times = time_both(original, result, phases)
        OtherUses(source.backend, samples, original).add_to(card, result)
        return times


def _one_at_a_time(
    source: _Source, quantized: Artifact, samples: Sequence[Sample], card: Scorecard, recipe: Recipe
) -> list[Times]:
    waiting = counting(samples, "Running float", "sample")
    while True:
        with source.model.open(threads=recipe.timing_threads) as original:
            expected = list(zip(samples, source.answers, strict=False))
            expected = expected or _some_answers(original, waiting, Shelf(source.model.size))
            is_last = card.samples + len(expected) == len(samples)
            phases = _phases(source, original, samples, recipe) if is_last else []
            before = {phase: time_in_turns([original], phase.calls)[0] for phase in phases}
            other_uses = OtherUses(source.backend, samples if is_last else (), original)
        with quantized.open(threads=recipe.timing_threads) as result:
            for _ in counting(range(len(expected)), "Judging", "sample"):
                sample, answer = expected.pop(0)
                card.add(Pair(sample, answer, sample.answer(result.run)))
                forget_shelved()
            if is_last:
                times = [Times(phase, before[phase], time_in_turns([result], phase.calls)[0]) for phase in phases]
                other_uses.add_to(card, result)
                return times


def _some_answers(runner: Runner, samples: Iterator[Sample], shelf: Shelf) -> list[tuple[Sample, Outputs]]:
    answers, held = list[tuple[Sample, Outputs]](), 0
    for sample in samples:
        answers.append((sample, shelf.all_kept(sample.answer(runner.run))))
        held += sum(values.nbytes for values in (*sample.feeds.values(), *answers[-1][1].values()))
        if held > _MOST_HELD_BYTES:
            break
    return answers


def _phases(source: _Source, original: Runner, samples: Sequence[Sample], recipe: Recipe) -> list[Phase]:
    if samples or source.made_up:
        return phases_to_time((samples or source.made_up)[0], original, recipe.timing_shapes)
    for sample in made_up_samples(source.backend.signatures[0], recipe.timing_shapes):
        try:
            original.run(sample)
        except RuntimeRefusal:
            continue
        return [Phase(calls=[sample])]
    return []
