"""Tries the remedies of a diagnosis as the user's next run would apply them, and keeps the lines that help."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from quantkit.calibration.stats import Stats
from quantkit.errors import QuantkitError
from quantkit.judges.panel import Scorecard
from quantkit.judges.verdict import SEEN, Verdict
from quantkit.model.backend import Artifact, Backend
from quantkit.model.plan import Plan
from quantkit.model.signature import spread
from quantkit.pipeline.evaluator import RuntimeEvaluator
from quantkit.pipeline.evidence import Evidence
from quantkit.pipeline.top_up import lacking, topped_up
from quantkit.quantizer.job import Job
from quantkit.quantizer.refine.order import is_asked_to_refine, work_of_refining
from quantkit.recipe.load import resolve_recipe
from quantkit.recipe.rules import settings_by_unit
from quantkit.recipe.settings import Rule
from quantkit.report.diagnose.diagnosis import Suspect
from quantkit.report.diagnose.rules import Rules, as_toml
from quantkit.report.facts import Finding
from quantkit.report.measure.timing import phases_to_time, speedup_of, time_both
from quantkit.report.report import Report

# Work is counted in float multiplications, of which a core does about 5e10 in a second.
_WORK_OF_PLAN, _WORK_OF_UNIT, _WORK_OF_WEIGHT = 2e9, 5e7, 5e3  # to plan, emit and open a model
_HUGE_PLAN = 5e12  # each trial would make the user wait for minutes, or for an hour
_SMALL_PLAN = 25e9  # a model is small if one plan takes no more, its runs included
_CLEAR_GAIN_DB = 1.0  # of all lines together; each finding's must gain more than chance
_CLEARLY_FASTER = 1.1  # over the scatter of timing in turns on a busy machine
_UNTRIED = (
    "Some findings have no recipe lines, since trying them would take long. With a budget such as min_sqnr, the search"
    " spares the noisiest units; the recipe fastest drops slow kernels."
)


@dataclass(frozen=True, kw_only=True)
class _Effort:
    work: float  # for all trials
    fewest_trials: int  # for fidelity, whatever they take
    most_samples: int


_IF_FAILING = _Effort(work=2e12, fewest_trials=2, most_samples=256)  # two: a setting, and float after it
_IF_SMALL = _Effort(work=1e11, fewest_trials=1, most_samples=64)
_NO_EFFORT = _Effort(work=0, fewest_trials=0, most_samples=0)

Replan = Callable[[Job, Stats], tuple[Plan, Artifact]]  # a whole search, where the recipe has one


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """The run that made a result."""

    backend: Backend
    job: Job
    stats: Stats
    evidence: Evidence
    work: float  # of one call in float
    plans: int  # that it emitted
    replan: Replan | None  # None where a search runs the user's metric, whose work cannot be counted
    evaluator_on: Callable[[Evidence], RuntimeEvaluator]

    def work_of_plan(self, most_samples: int) -> float:
        making = _WORK_OF_PLAN + _WORK_OF_UNIT * len(self.job.graph.units) + _WORK_OF_WEIGHT * self.job.stored_values
        if is_asked_to_refine(self.job):
            making += work_of_refining(
                self.job, len(self.job.sharers), self.work * len(self.evidence.fit), _WORK_OF_PLAN
            )
        return making + self.work * min(len(self.evidence.judged), most_samples)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Outcome:
    lines: Sequence[Rules]  # that were added to the user's recipe
    artifact: Artifact
    card: Scorecard


def advised(report: Report, artifact: Artifact, suspects: Sequence[Suspect], run: Run) -> Report:
    """The report with lines for its findings, and without the findings whose lines were tried in vain."""
    if not (run.evidence.judged and any(suspect.remedies for suspect in suspects)):
        return report
    trials = _Trials(run, artifact, _effort(report, run))
    findings = [*trials.of_fidelity(suspects), *trials.of_time(suspects)]
    return report.changed(diagnosis=findings, notes=[*report.notes, *([_UNTRIED] if trials.left_some else [])])


def _effort(report: Report, run: Run) -> _Effort:
    # A share under its floor is worth the work even where the samples are too few to call it a failure.
    if not report.holds:
        return _IF_FAILING if run.work_of_plan(0) <= _HUGE_PLAN else _NO_EFFORT
    return _IF_SMALL if run.work_of_plan(_IF_SMALL.most_samples) <= _SMALL_PLAN else _NO_EFFORT


class _Trials:
    """Each remedy is tried on top of the lines that were kept before it, so that they also help together."""

    def __init__(self, run: Run, artifact: Artifact, effort: _Effort) -> None:
        self._run, self._artifact, self._effort = run, artifact, effort
        self._samples = min(len(run.evidence.judged), effort.most_samples)
        self._work_of_trial = run.plans * run.work_of_plan(self._samples)
        self._work_left, self._count = effort.work, 0
        self._mended: _Outcome | None = None
        self.left_some = False  # remedies untried

    def of_fidelity(self, suspects: Sequence[Suspect]) -> list[Finding]:
        findings = self._findings([each for each in suspects if each.finding.costs == "fidelity"], self._fidelity_gain)
        if self._mended and not self._is_clearly_better(self._mended):
            self._mended = None
            return [finding for finding in findings if not finding.recipe]
        return findings

    def of_time(self, suspects: Sequence[Suspect]) -> list[Finding]:
        return self._findings([each for each in suspects if each.finding.costs == "time"], self._time_gain)

    @cached_property
    def _evaluator(self) -> RuntimeEvaluator:
        """On the report's own samples, so that the next report shows the same gain."""
        return self._run.evaluator_on(Evidence(judged=spread(self._run.evidence.judged, self._samples)))

    @cached_property
    def _start(self) -> _Outcome:
        return _Outcome(lines=(), artifact=self._artifact, card=self._evaluator.judged(self._artifact))

    def _findings(self, suspects: Sequence[Suspect], gain: Callable[[_Outcome, _Outcome], str]) -> list[Finding]:
        return [finding for suspect in suspects if (finding := self._finding(suspect, gain))]

    def _finding(self, suspect: Suspect, gain: Callable[[_Outcome, _Outcome], str]) -> Finding | None:
        """With the first remedy that shows a `gain`. It stays without lines unless all were tried in vain."""
        fewest = self._effort.fewest_trials if suspect.finding.costs == "fidelity" else 0
        was_tried = False
        for rules in suspect.remedies:
            if not self._run.replan or (self._count >= fewest and self._work_left < self._work_of_trial):
                self.left_some = True
                return suspect.finding
            lines = [*(self._mended.lines if self._mended else ()), rules]
            inputs = self._inputs(lines)
            if inputs is None:
                continue
            was_tried = True
            before, after = self._mended or self._start, self._outcome(lines, *inputs)
            if (
                after
                and Verdict.of(after.card).holds >= Verdict.of(before.card).holds
                and (seen := gain(before, after))
            ):
                self._mended = after
                opening = "With these lines too" if before.lines else "With these lines"
                return replace(suspect.finding, recipe=as_toml(rules), measured=f"{opening}: {seen}{self._where()}.")
        return None if was_tried else suspect.finding

    def _inputs(self, lines: Sequence[Rules]) -> tuple[Job, Stats] | None:
        """Of the next run. None if it would refuse the lines, or if their statistics cannot be had."""
        run = self._run
        try:
            job = _with_lines(run.job, lines)
            if lacking(run.job, job):
                gathering = run.work * len(run.evidence.fit)
                if not run.evidence.may_calibrate or gathering > self._work_left:
                    return None
                self._work_left -= gathering
            return job, topped_up(run.backend, run.stats, run.job, job, run.evidence)
        except QuantkitError:
            return None

    def _outcome(self, lines: Sequence[Rules], job: Job, stats: Stats) -> _Outcome | None:
        """None if the next run would end in an error, or quantize no weights at all."""
        assert self._run.replan
        self._work_left -= self._work_of_trial
        self._count += 1
        try:
            plan, artifact = self._run.replan(job, stats)
            if not any(unit.weights for unit in plan.units.values()):
                return None
            return _Outcome(lines=lines, artifact=artifact, card=self._evaluator.judged(artifact))
        except QuantkitError:
            return None

    def _where(self) -> str:
        evidence = self._run.evidence
        if self._samples < len(evidence.judged):
            return f", on {self._samples} of the samples"
        return f", on samples {SEEN}" if evidence.judged_on == SEEN else ""

    def _is_clearly_better(self, outcome: _Outcome) -> bool:
        return outcome.card.distortion_db >= self._start.card.distortion_db + _CLEAR_GAIN_DB

    def _fidelity_gain(self, before: _Outcome, after: _Outcome) -> str:
        """In words, and empty if there is none."""
        gain = after.card.distortion_db - before.card.distortion_db
        if gain <= self._run.job.tuning.unnoticed_db or after.card.sqnr_db < before.card.sqnr_db:
            return ""
        speedup = self._speedup(before, after)  # units in float can cost much of the speed, which the user must know
        price = f", at {speedup:.2f}x the speed" if speedup * _CLEARLY_FASTER < 1 else ""
        return _change(before.card, after.card) + price

    def _time_gain(self, before: _Outcome, after: _Outcome) -> str:
        if self._is_clearly_better(before) and not self._is_clearly_better(after):
            return ""  # it would undo the lines above
        speedup = self._speedup(before, after)
        return f"{speedup:.2f}x the speed, and {_change(before.card, after.card)}" if speedup >= _CLEARLY_FASTER else ""

    def _speedup(self, before: _Outcome, after: _Outcome) -> float:
        recipe = self._run.job.recipe
        sample, threads = self._run.evidence.judged[0], recipe.timing_threads
        with before.artifact.open(threads=threads) as first, after.artifact.open(threads=threads) as second:
            return speedup_of(time_both(first, second, phases_to_time(sample, first, recipe.timing_shapes)))


def _with_lines(job: Job, lines: Sequence[Rules]) -> Job:
    added = [Rule(name=name, settings=settings) for rules in lines for name, settings in rules.items()]
    recipe = resolve_recipe(replace(job.recipe, rules=[*job.recipe.rules, *added]))
    return replace(job, recipe=recipe, settings=settings_by_unit(recipe, job.graph))


def _change(before: Scorecard, after: Scorecard) -> str:
    sqnr = f"{before.sqnr_db:.1f} dB to {after.sqnr_db:.1f} dB"
    distortion = f"{before.distortion_db:.1f} dB to {after.distortion_db:.1f} dB"
    return sqnr if distortion == sqnr else f"{sqnr} ({distortion} in what decides the task)"
