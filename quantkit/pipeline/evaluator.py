"""Lets a search try plans on a few samples, in the stock runtime."""

import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Self

from quantkit.calibration.side_by_side import SideBySide
from quantkit.data.spool import count_calls
from quantkit.judges.panel import Panel, Scorecard
from quantkit.memory import Shelf
from quantkit.model.arithmetic import Array
from quantkit.model.backend import Artifact, Backend, Runner
from quantkit.model.plan import Plan
from quantkit.model.runtime import HOME, Runtime
from quantkit.model.signature import Sample, spread
from quantkit.model.work import tensor_sizes
from quantkit.model.workload import Outputs
from quantkit.pipeline.effects import calls_of, effects
from quantkit.pipeline.evidence import Evidence
from quantkit.pipeline.metric import Scorer
from quantkit.progress import within_step
from quantkit.quantizer.search.evaluator import Answers
from quantkit.quantizer.simulation import Simulation
from quantkit.recipe.settings import Recipe
from quantkit.report.measure.other_uses import OtherUses
from quantkit.report.measure.timing import phases_to_time, speedup_of, time_both

_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 64
_FEWEST_UNSEEN = 8  # with fewer, samples that the fit saw fill up
_MOST_MULTIPLIES = 25e9  # for one plan: under half a second in float
_LEAST_MULTIPLIES = 1e7  # a call takes as long as these, however small the model
_MOST_ANSWER_VALUES = 16e6
_MOST_DROPPED_WEIGHTS = 32e6  # in the graphs of earlier plans, which only a full collection frees
_SCANNED = 8  # times the samples of a search are looked through for rare events
_UNSEEN_WORTH = 4  # of an event that the fit never saw, against one that it did


class RuntimeEvaluator:
    def __init__(
        self,
        backend: Backend,
        runtime: Runtime,
        recipe: Recipe,
        panel: Panel,
        evidence: Evidence,
        scorer: Scorer | None,
        work: float,
    ) -> None:
        """`runtime` is the target's. `work` is that of one call in float, counted in multiplications."""
        self._backend, self._recipe = backend, recipe
        self._panel, self._evidence, self._scorer = panel, evidence, scorer
        self._runtime, self._judging = runtime, HOME
        sizes = tensor_sizes(backend.graph, evidence.judged[0])
        calls = count_calls(evidence.judged) / len(evidence.judged)
        self._values = calls * max(sum(sizes[name] for name in backend.graph.outputs), 1)
        self._work = work = calls * max(work, _LEAST_MULTIPLIES)
        count = min(_MOST_SAMPLES, _MOST_MULTIPLIES / work, _MOST_ANSWER_VALUES / self._values)
        self._count = max(int(count), _FEWEST_SAMPLES, len(backend.signatures))
        self._last: tuple[Plan, Artifact] | None = None
        self._dropped_weights = 0
        self.emitted = 0  # plans

    def judge_in_the_target(self) -> Self:
        """Until then, plans are judged in the format's home runtime, which opens them far sooner."""
        self._judging = self._runtime
        return self

    def emit(self, plan: Plan) -> Artifact:
        if not self._last or self._last[0] is not plan:
            self._drop_last()
            self.emitted += 1
            within_step(f"plan {self.emitted}")
            self._last = plan, self._backend.emit(plan)
        return self._last[1]

    def answers(self, plan: Plan, *, plain: bool = False) -> Answers:
        return self._run(self._judging.host(self.emit(plan)), self._samples, plain)

    def score(self, answers: Answers, against: Answers | None = None) -> Scorecard:
        return self._panel.score(self._samples, against or self._expected, answers)

    def reported(self, plan: Plan) -> Scorecard:
        return self.judged(self.emit(plan))

    def judged(self, artifact: Artifact) -> Scorecard:
        judged = self._evidence.judged
        is_held = len(judged) * self._values <= _MOST_ANSWER_VALUES or self._evidence.answers
        expected, other_uses = self._judged_expected if is_held else None, self._other_uses
        with self._judging.host(artifact).open() as runner:
            if expected is not None:
                card = self._panel.score(judged, expected, _answers(runner, judged))
            else:
                with self._backend.original.open() as original:
                    card = self._panel.score(judged, _answers(original, judged), _answers(runner, judged))
            other_uses.add_to(card, runner)
        return card

    def at_home_and_in_the_target(self, artifact: Artifact) -> tuple[float, float]:
        """The file's distortion on a few samples, in dB."""
        files = artifact, self._runtime.host(artifact)
        at_home, in_the_target = (self.score(self._run(file, self._samples)).distortion_db for file in files)
        return at_home, in_the_target

    def speedup(self, plan: Plan, over: Plan | None = None) -> float:
        runtime, threads = self._runtime, self._recipe.timing_threads
        rival = runtime.host(self._backend.emit(over)) if over else runtime.host_source(self._backend.original)
        with rival.open(threads=threads) as first, runtime.host(self.emit(plan)).open(threads=threads) as second:
            return speedup_of(
                time_both(first, second, phases_to_time(self._samples[0], first, self._recipe.timing_shapes))
            )

    def side_by_side(self, wanted: Sequence[Collection[str]]) -> SideBySide | None:
        return SideBySide(self._backend, self._evidence.fit, wanted) if self._evidence.fit else None

    def calls_of(self, tensors: Collection[str]) -> Mapping[str, Simulation]:
        return calls_of(self._backend, self._samples, tensors)

    def effects(self, deviations: Mapping[str, Array]) -> Mapping[str, float]:
        return effects(self._backend, self._panel, self._samples, deviations, self._work)

    def metric_drop(self, plan: Plan) -> float:
        assert self._scorer
        return self._scorer.drop(self.emit(plan))

    @cached_property
    def _samples(self) -> list[Sample]:
        """Those that the fit never saw, as far as they go: on its own samples a plan can look 8 dB better."""
        judged, fit = self._evidence.judged, self._evidence.others_than_judged
        if self._panel.has_rare_events and len(judged) + len(fit) > self._count:
            unseen = spread(judged, _SCANNED * self._count)
            return self._most_eventful(unseen, spread(fit, _SCANNED * self._count - len(unseen)))
        unseen = spread(judged, self._count)
        return [*unseen, *spread(fit, min(_FEWEST_UNSEEN, self._count) - len(unseen))]

    def _most_eventful(self, unseen: Sequence[Sample], seen: Sequence[Sample]) -> list[Sample]:
        with self._backend.original.open() as runner:
            worth = {
                sample: factor * self._panel.signal(sample, sample.answer(runner.run))
                for samples, factor in ((unseen, _UNSEEN_WORTH), (seen, 1))
                for sample in samples
            }
        return sorted(worth, key=lambda sample: -worth[sample])[: self._count]

    @cached_property
    def _expected(self) -> Answers:
        known = self._evidence.answers
        if len(known) >= self._count and not self._panel.has_rare_events:
            return spread(known, self._count)
        return self._run(self._backend.original, self._samples)

    @cached_property
    def _judged_expected(self) -> Answers:
        return self._evidence.answers or self._run(self._backend.original, self._evidence.judged)

    @cached_property
    def _other_uses(self) -> OtherUses:
        with self._backend.original.open() as original:
            return OtherUses(self._backend, self._evidence.judged, original)

    def _run(self, artifact: Artifact, samples: Sequence[Sample], plain: bool = False) -> Answers:
        shelf = Shelf(self._backend.original.size)
        shelf.make_room()
        with artifact.open(plain=plain) as runner:
            answers = list(map(shelf.all_kept, _answers(runner, samples)))
        shelf.make_room()
        return answers

    def _drop_last(self) -> None:
        if self._last:
            self._dropped_weights += sum(
                unit.weights.codes.size for unit in self._last[0].units.values() if unit.weights
            )
            self._last = None
        if self._dropped_weights > _MOST_DROPPED_WEIGHTS:
            self._dropped_weights = 0
            gc.collect()


def _answers(runner: Runner, samples: Sequence[Sample]) -> Iterator[Outputs]:
    return (sample.answer(runner.run) for sample in samples)
