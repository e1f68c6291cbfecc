"""The way through: load, prepare, lift, calibrate, plan, emit, verify."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from quantkit.backends.folders.export.source import refuse_as_result
from quantkit.backends.formats import identify, open_artifact
from quantkit.calibration.holdout import in_seed_order
from quantkit.calibration.stats import Stats
from quantkit.data.files.sets import settings_of
from quantkit.data.options import Described, given_options, refuse_idle
from quantkit.data.spool import Spool
from quantkit.errors import DataError, ModelError
from quantkit.judges.judge import Task
from quantkit.judges.recognize import task_named
from quantkit.model.backend import ModelSource
from quantkit.pipeline.evidence import Evidence
from quantkit.pipeline.made_up import made_up_episodes
from quantkit.pipeline.max_size import check_size_is_in_reach, within_max_size
from quantkit.pipeline.metric import Scorer, check_metric
from quantkit.pipeline.opened import Opened
from quantkit.pipeline.planning import Planning, budget_of
from quantkit.pipeline.result import Result
from quantkit.pipeline.runtime_version import check_before_planning, check_result
from quantkit.pipeline.statistics import for_job, labelled, of_model
from quantkit.pipeline.trimming import trimmed_like, untrimmed
from quantkit.process import as_a_run
from quantkit.progress import showing, skip_step, step
from quantkit.quantizer.needs import needs_data, stats_request
from quantkit.quantizer.placement.modes import place
from quantkit.quantizer.refine.order import is_asked_to_refine
from quantkit.quantizer.search.budget import Metric
from quantkit.quantizer.tuning import TUNING
from quantkit.recipe.settings import Recipe
from quantkit.report.measure.pairing import paired
from quantkit.report.overview import Overview, overview
from quantkit.report.report import Report
from quantkit.report.verify import verify
from quantkit.sources import files_read, note_read
from quantkit.targets.catalog import target_for_result

__all__ = ["Result", "calibrate", "compare", "inspect", "load", "quantize"]

_STEPS = "loading", "reading", "preparing", "calibrating", "planning", "refining", "verifying"

AnyPath = str | os.PathLike[str]
Columns = str | int | Sequence[str | int]


@as_a_run()
def quantize(
    model: object,
    dataset: object = None,
    *,
    recipe: AnyPath | Recipe | None = None,
    target: str | None = None,
    runtime_version: str | None = None,
    stats: Stats | AnyPath | None = None,
    eval_data: object = None,
    task: str | None = None,
    metric: Metric | None = None,
    cluster: object = None,
    progress: bool = True,
    normalize: str | None = None,
    size: int | tuple[int, int] | None = None,
    fit: str | None = None,
    tokenizer: AnyPath | None = None,
    column: Columns | None = None,
    drop_column: Columns | None = None,
    length: int | None = None,
    sample_rate: int | None = None,
    count: int | None = None,
) -> Result:
    """Quantizes a float model, verifies the result in its stock runtime, and returns both."""
    flags = given_options(locals())
    dataset, eval_data = given = [None if data is None else Described(data, flags) for data in (dataset, eval_data)]
    stated = task_named(task)
    check_metric(metric)
    with showing(_STEPS, progress=progress), ExitStack() as stack:
        opened = Opened.of(model, recipe, target, TUNING, runtime_version, data=given[0] or given[1], progress=progress)
        runtime, frame = opened.runtime(), opened.frame()
        workers = stack.enter_context(opened.workers(cluster, progress=progress))
        stats = None if stats is None else of_model(stats, opened.backend)
        note_read(stats.sources if stats else ())
        step("reading")
        read = partial(opened.read, progress=progress)
        samples = None if dataset is None else stack.enter_context(read(dataset))
        evaluation = None if eval_data is None else stack.enter_context(read(eval_data, judged=True))
        refuse_idle(flags, [name for spool in (samples, evaluation) if spool for name in spool.applied])
        evidence = Evidence.of(samples, evaluation, calibrated=stats is not None)
        step("preparing")
        opened = replace(opened, has_samples=evidence.may_calibrate)
        if not evidence.judged:
            made_up = made_up_episodes(opened.generation, opened.backend.original, opened.recipe.timing_shapes)
            evidence = replace(evidence, made_up=made_up)
        opened = opened.checked(evidence.fit or evidence.judged or evidence.made_up)
        check_before_planning(opened.backend, opened.job)
        check_size_is_in_reach(opened.job)
        if not (evidence.fit and is_asked_to_refine(opened.job)):
            skip_step("refining")
        noted = [*evidence.warnings, *opened.warnings]
        evidence = replace(evidence, other_calls=opened.other_calls, warnings=noted)
        evidence = evidence.answered_by(opened.backend.original)
        panel = opened.panel(stated if evidence.judged else Task.OTHER)
        scorer = Scorer(metric, opened.backend, runtime, settings_of(flags)) if metric else None
        budget = budget_of(opened.recipe, scorer, panel, evidence)
        if stats:
            stats = for_job(stats, opened.job, opened.backend.rewrites.trimming)
        elif samples:
            step("calibrating")
            stats = opened.gather(dataset, samples, cast(Spool, evidence.fit), workers, progress=progress)
        elif needs_data(opened.job):
            raise DataError("This recipe needs samples. Give some, or use the recipe dynamic, weight_only or int4.")
        stats = stats or Stats(digest="")
        step("planning")
        planning_for = partial(
            Planning,
            opened.backend,
            stats=stats,
            runtime=runtime,
            panel=panel,
            evidence=evidence,
            budget=budget,
            scorer=scorer,
        )
        artifact, report = within_max_size(opened.job, planning_for)
        check_result(artifact, opened.target)
        report = scorer.added_to(report, runtime.host(artifact)) if scorer else report
    _warn(report.warnings)
    product = frame.around(artifact) if frame else artifact.detached()
    return Result(product, report.guarding(files_read()), opened.target, files_read())


@as_a_run()
def calibrate(
    model: object,
    dataset: object,
    *,
    recipe: AnyPath | Recipe | None = None,
    target: str | None = None,
    cluster: object = None,
    progress: bool = True,
    normalize: str | None = None,
    size: int | tuple[int, int] | None = None,
    fit: str | None = None,
    tokenizer: AnyPath | None = None,
    column: Columns | None = None,
    drop_column: Columns | None = None,
    length: int | None = None,
    sample_rate: int | None = None,
    count: int | None = None,
) -> Stats:
    """Gathers the statistics that `quantize` needs under the same recipe and target."""
    flags = given_options(locals())
    dataset = Described(dataset, flags)
    opened = Opened.of(model, recipe, target, TUNING, data=dataset, progress=progress)
    with opened.workers(cluster, progress=progress) as workers:
        paths = workers.paths_of(dataset) if workers else None
        if workers and paths:
            opened = untrimmed(opened.checked(()))  # the samples may lie on the workers alone
            workers = replace(workers, backend=opened.backend)
            stats, notes, _, noted = workers.gather_files(paths, stats_request(opened.job))
            refuse_idle(flags, notes.applied)
            notes.show_first_samples(progress=progress)
        else:
            with opened.read(dataset, progress=progress) as samples:
                refuse_idle(flags, samples.applied)
                ordered, noted = in_seed_order(samples), samples.warnings
                opened = untrimmed(opened.checked(ordered))
                stats = opened.gather(dataset, ordered, ordered, workers, progress=progress)
    _warn([*noted, *opened.warnings])
    return replace(labelled(stats, opened.backend, opened.job), sources=files_read())


@as_a_run()
def compare(
    float_model: object,
    quantized_model: object,
    dataset: object,
    *,
    target: str | None = None,
    task: str | None = None,
    metric: Metric | None = None,
    progress: bool = True,
    normalize: str | None = None,
    size: int | tuple[int, int] | None = None,
    fit: str | None = None,
    tokenizer: AnyPath | None = None,
    column: Columns | None = None,
    drop_column: Columns | None = None,
    length: int | None = None,
    sample_rate: int | None = None,
    count: int | None = None,
) -> Report:
    """Judges any tool's quantized file against its float model, in the runtime of the `target`."""
    flags = given_options(locals())
    dataset = Described(dataset, flags)
    stated = task_named(task)
    check_metric(metric)
    quantized = identify(quantized_model)
    refuse_as_result(quantized)
    target = target_for_result(quantized.format, target).name
    opened = Opened.of(float_model, None, target, TUNING, data=dataset, result=quantized, progress=progress)
    runtime = opened.runtime()
    artifact = runtime.host(open_artifact(quantized))
    with opened.read(dataset, progress=progress, judged=True) as samples:
        refuse_idle(flags, samples.applied)
        opened = opened.readable(in_seed_order(samples))
        artifact = paired(opened.backend, artifact, samples)
        opened = trimmed_like(opened, artifact, samples)
        report, _ = verify(
            opened.backend,
            artifact,
            samples,
            runtime=runtime,
            panel=opened.panel(stated),
            judged_on="the given data",
            recipe=opened.recipe,
            target=opened.target,
            warnings=samples.warnings,
        )
    if metric:
        report = Scorer(metric, opened.backend, runtime, settings_of(flags)).added_to(report, artifact)
    _warn(report.warnings)
    return report.guarding(files_read())


@as_a_run()
def inspect(model: object, *, recipe: AnyPath | Recipe | None = None, target: str | None = None) -> Overview:
    """What `quantize` would make of a model, before any data is at hand."""
    opened = Opened.of(model, recipe, target, TUNING).readable()
    modes = {name: (choice.mode, choice.reason) for name, choice in place(opened.job).items()}
    return overview(opened.backend, opened.target, modes)


def load(
    path: object,
    *,
    inputs: Iterable[str] = (),
    outputs: Iterable[str] = (),
    custom_ops: AnyPath | Iterable[AnyPath] = (),
    state: Mapping[str, str] | None = None,
) -> ModelSource:
    """A model that is cut at other `inputs` or `outputs`, or that needs libraries of `custom_ops`.

    `state` gives the output that feeds each of some inputs on the next call. If it is empty, the model does not stream.
    """
    if not isinstance(state, Mapping | None):
        raise ModelError("Give the state as a dict of the output for each input, such as {'state': 'stateN'}.")
    libraries = tuple(Path(library).absolute() for library in _several(custom_ops))
    return replace(
        identify(path),
        inputs=_several(inputs),
        outputs=_several(outputs),
        custom_ops=libraries,
        state=None if state is None else dict(state),
    )


def _warn(texts: Iterable[str]) -> None:
    for text in texts:
        warnings.warn(text, stacklevel=4)  # past the public function and its decorator


def _several(given: AnyPath | Iterable[AnyPath] | None) -> tuple[str, ...]:
    return tuple(os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given or ()))
