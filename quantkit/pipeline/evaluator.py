"""Lets a search try plans on a few samples, in the stock runtime."""

import gc
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from quantkit.data.batching import Batcher
from quantkit.data.files.sets import CalibrationSet
from quantkit.data.item import Item
from quantkit.errors import DataError, RecipeError
from quantkit.model.arithmetic import Array
from quantkit.model.backend import Artifact, Backend
from quantkit.model.plan import Plan
from quantkit.model.signature import Sample
from quantkit.model.work import tensor_sizes
from quantkit.quantizer.search.budget import Metric
from quantkit.quantizer.search.evaluator import Answers, sqnr
from quantkit.recipe.settings import Recipe
from quantkit.report.measure.timing import median_ratio, resized, time_in_turns

_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 64
_MOST_MULTIPLIES = 25e9  # for one plan: under half a second in float
_MOST_ANSWER_VALUES = 16e6
_MOST_DROPPED_WEIGHTS = 32e6  # in the graphs of earlier plans, which only a full collection frees


class RuntimeEvaluator:
    def __init__(
        self,
        backend: Backend,
        recipe: Recipe,
        samples: Sequence[Sample],
        judged: Sequence[Sample],
        metric: Metric | None,
        work: float,
        reading: CalibrationSet | None = None,
    ) -> None:
        """`work` is that of one call in float, counted in multiplications."""
        self._backend, self._recipe, self._judged, self._metric = backend, recipe, judged, metric
        self._reading = reading or CalibrationSet()
        graph = backend.graph
        sizes = tensor_sizes(graph, samples[0])
        values = sum(sizes[name] for name in graph.outputs)
        count = min(_MOST_SAMPLES, _MOST_MULTIPLIES / max(work, 1), _MOST_ANSWER_VALUES / max(values, 1))
        step = math.ceil(len(samples) / max(count, _FEWEST_SAMPLES))
        self._samples = samples[::step]
        self._last: tuple[Plan, Artifact] | None = None
        self._dropped_weights = 0

    def emit(self, plan: Plan) -> Artifact:
        if not self._last or self._last[0] is not plan:
            self._drop_last()
            self._last = plan, self._backend.emit(plan)
        return self._last[1]

    def _drop_last(self) -> None:
        if self._last:
            self._dropped_weights += sum(
                unit.weights.codes.size for unit in self._last[0].units.values() if unit.weights
            )
            self._last = None
        if self._dropped_weights > _MOST_DROPPED_WEIGHTS:
            self._dropped_weights = 0
            gc.collect()

    @cached_property
    def expected(self) -> Answers:
        return _run(self._backend.original, self._samples)

    def answers(self, plan: Plan, *, plain: bool = False) -> Answers:
        return _run(self.emit(plan), self._samples, plain)

    def reported_sqnr(self, plan: Plan) -> float:
        return sqnr(self._judged_expected, _run(self.emit(plan), self._judged))

    def speedup(self, plan: Plan, over: Plan | None = None) -> float:
        rival, threads = self._backend.emit(over) if over else self._backend.original, self._recipe.timing_threads
        with rival.open(threads=threads) as first, self.emit(plan).open(threads=threads) as second:
            return median_ratio(*time_in_turns([first, second], resized(self._samples[0], self._recipe.timing_shapes)))

    def metric_drop(self, plan: Plan) -> float:
        return self._float_score - self._score(self.emit(plan))

    @cached_property
    def _judged_expected(self) -> Answers:
        return _run(self._backend.original, self._judged)

    @cached_property
    def _float_score(self) -> float:
        score = self._score(self._backend.original)
        if not math.isfinite(score):
            raise RecipeError(f"The metric gives {score} for the float model. It must give a finite number.")
        return score

    def _score(self, artifact: Artifact) -> float:
        assert self._metric
        signatures = {signature.name: signature for signature in self._backend.signatures}
        with artifact.open() as runner:

            def predict(sample: Any, signature: str = next(iter(signatures))) -> Mapping[str, Array]:
                batcher = Batcher(signatures[signature].inputs, warn=lambda _: None)
                item = Item(value=sample, origin="the metric's sample", settings=self._reading)
                calls = [*batcher.add(item), *batcher.finish()]
                if len(calls) != 1:
                    raise DataError("The metric must run the model on one sample at a time, not on a batch of them.")
                return runner.run(Sample(signature=signature, feeds=calls[0], seed=0))

            return float(self._metric.score(predict))


def _run(artifact: Artifact, samples: Sequence[Sample], plain: bool = False) -> Answers:
    with artifact.open(plain=plain) as runner:
        return [{f"{sample.signature}/{name}": y for name, y in runner.run(sample).items()} for sample in samples]
