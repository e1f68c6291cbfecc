"""The way through: load, prepare, lift, calibrate, plan, emit, verify."""

import os
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from quantkit.backends.formats import identify, open_artifact, open_backend
from quantkit.calibration.cluster import open_cluster
from quantkit.calibration.holdout import in_seed_order, split
from quantkit.calibration.runner import gather
from quantkit.calibration.stats import Stats
from quantkit.data.datasets import paths_by_signature
from quantkit.data.files.sets import settings_of
from quantkit.data.options import Described, given_options, refuse_idle
from quantkit.data.spool import Spool, open_spool
from quantkit.errors import DataError, RecipeError
from quantkit.model.backend import Backend, ModelSource
from quantkit.model.target import Target
from quantkit.pipeline.planning import Evidence, plan_and_verify
from quantkit.pipeline.result import Result
from quantkit.pipeline.self_check import check_prepare, readable
from quantkit.pipeline.statistics import for_job, labelled, of_model
from quantkit.process import as_a_run
from quantkit.quantizer.job import Job
from quantkit.quantizer.needs import needs_data, stats_request
from quantkit.quantizer.placement.modes import place
from quantkit.quantizer.search.budget import Metric
from quantkit.quantizer.tuning import TUNING
from quantkit.recipe.load import resolve_recipe
from quantkit.recipe.rules import settings_by_unit
from quantkit.recipe.settings import Recipe
from quantkit.report.measure.timing import check_timing_shapes
from quantkit.report.overview import Overview, overview
from quantkit.report.report import Report
from quantkit.report.verify import verify
from quantkit.sources import files_read, note_read
from quantkit.targets.catalog import target_for_model, target_for_result

__all__ = ["Result", "calibrate", "compare", "inspect", "load", "quantize"]

AnyPath = str | os.PathLike[str]
Columns = str | int | Sequence[str | int]


@as_a_run()
def quantize(
    model: object,
    dataset: object = None,
    *,
    recipe: AnyPath | Recipe | None = None,
    target: str | None = None,
    stats: Stats | AnyPath | None = None,
    eval_data: object = None,
    metric: Metric | None = None,
    cluster: object = None,
    progress: bool = True,
    normalize: str | None = None,
    size: int | tuple[int, int] | None = None,
    tokenizer: AnyPath | None = None,
    column: Columns | None = None,
    drop_column: Columns | None = None,
    length: int | None = None,
    sample_rate: int | None = None,
    count: int | None = None,
) -> Result:
    """Quantizes a float model, verifies the result in its stock runtime, and returns both."""
    flags = given_options(locals())
    dataset, eval_data = (None if data is None else Described(data, flags) for data in (dataset, eval_data))
    if metric is not None and not isinstance(metric, Metric):
        raise RecipeError("Give the metric as quantkit.Metric(score, max_drop).")
    source, backend, chosen, settings = _open(model, recipe, target)
    with ExitStack() as stack:
        reopen = partial(open_backend, source, chosen)
        workers = stack.enter_context(open_cluster(cluster, reopen, backend, progress=progress))
        stats = None if stats is None else of_model(stats, backend)
        note_read(stats.sources if stats else ())
        read = partial(open_spool, signatures=backend.signatures, progress=progress, model=backend.original)
        samples = None if dataset is None else stack.enter_context(read(dataset))
        evaluation = None if eval_data is None else stack.enter_context(read(eval_data, judged=True))
        refuse_idle(flags, [name for spool in (samples, evaluation) if spool for name in spool.applied])
        evidence = replace(_evidence(samples, evaluation, calibrated=stats is not None), reading=settings_of(flags))
        checked = check_prepare(backend, evidence.fit or evidence.judged, settings, TUNING)
        backend, workers = checked.backend, workers and replace(workers, backend=checked.backend)
        evidence = replace(evidence, other_calls=checked.other_calls, warnings=[*evidence.warnings, *checked.warnings])
        job = _job(backend, chosen, settings)
        stats = for_job(stats, job) if stats else None
        if not (stats or samples) and needs_data(job):
            raise DataError("This recipe needs samples. Give some, or use the recipe dynamic, weight_only or int4.")
        if samples and not stats:
            fit, request = cast(Spool, evidence.fit), stats_request(job)
            stats = (
                workers.gather_fit(dataset, samples, fit, request)
                if workers
                else gather(backend, fit, request, progress)
            )
        artifact, report = plan_and_verify(backend, job, stats or Stats(digest=""), evidence, metric)
    _warn(report.warnings)
    return Result(artifact, report.guarding(files_read()), chosen, files_read())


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
    source, backend, chosen, settings = _open(model, recipe, target)
    with open_cluster(cluster, partial(open_backend, source, chosen), backend, progress=progress) as workers:
        paths = paths_by_signature(dataset, backend.signatures) if workers else None
        if workers and paths:
            checked = check_prepare(backend, (), settings, TUNING)  # the samples may lie on the workers alone
            job = _job(checked.backend, chosen, settings)
            stats, _, noted, notes = replace(workers, backend=checked.backend).gather_files(paths, stats_request(job))
            assert notes is not None
            refuse_idle(flags, notes.applied)
            notes.show_first_samples(progress=progress)
            _warn([*noted, *checked.warnings])
            return replace(labelled(stats, backend, job), sources=files_read())
        with open_spool(dataset, backend.signatures, progress=progress, model=backend.original) as samples:
            refuse_idle(flags, samples.applied)
            fit = in_seed_order(samples)
            checked = check_prepare(backend, fit, settings, TUNING)
            _warn([*samples.warnings, *checked.warnings])
            backend, workers = checked.backend, workers and replace(workers, backend=checked.backend)
            job = _job(backend, chosen, settings)
            request = stats_request(job)
            stats = (
                workers.gather_fit(dataset, fit, fit, request) if workers else gather(backend, fit, request, progress)
            )
            return replace(labelled(stats, backend, job), sources=files_read())


@as_a_run()
def compare(
    float_model: object,
    quantized_model: object,
    dataset: object,
    *,
    progress: bool = True,
    normalize: str | None = None,
    size: int | tuple[int, int] | None = None,
    tokenizer: AnyPath | None = None,
    column: Columns | None = None,
    drop_column: Columns | None = None,
    length: int | None = None,
    sample_rate: int | None = None,
    count: int | None = None,
) -> Report:
    """Judges any tool's quantized file against its float model."""
    flags = given_options(locals())
    dataset = Described(dataset, flags)
    quantized = identify(quantized_model)
    target = target_for_result(quantized.format)
    _, backend, target, recipe = _open(float_model, None, target.name)
    artifact = open_artifact(quantized)
    with open_spool(dataset, backend.signatures, progress=progress, judged=True, model=backend.original) as samples:
        refuse_idle(flags, samples.applied)
        report = verify(
            readable(backend, TUNING),
            artifact,
            samples,
            judged_on="the given data",
            recipe=recipe,
            target=target,
            warnings=samples.warnings,
        )
    _warn(report.warnings)
    return report.guarding(files_read())


@as_a_run()
def inspect(model: object, *, recipe: AnyPath | Recipe | None = None, target: str | None = None) -> Overview:
    """What `quantize` would make of a model, before any data is at hand."""
    _, backend, chosen, settings = _open(model, recipe, target)
    backend = readable(backend, TUNING)
    choices = place(_job(backend, chosen, settings))
    return overview(backend, chosen, {name: (choice.mode, choice.reason) for name, choice in choices.items()})


def load(
    path: object,
    *,
    inputs: Iterable[str] = (),
    outputs: Iterable[str] = (),
    custom_ops: AnyPath | Iterable[AnyPath] = (),
) -> ModelSource:
    """A model that is cut at other `inputs` or `outputs`, or that needs libraries of `custom_ops`."""
    libraries = tuple(Path(library).absolute() for library in _several(custom_ops))
    return replace(identify(path), inputs=_several(inputs), outputs=_several(outputs), custom_ops=libraries)


def _warn(texts: Iterable[str]) -> None:
    for text in texts:
        warnings.warn(text, stacklevel=4)  # past the public function and its decorator


def _several(given: AnyPath | Iterable[AnyPath] | None) -> tuple[str, ...]:
    return tuple(os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given or ()))


def _open(
    model: object, recipe: AnyPath | Recipe | None, target: str | None
) -> tuple[ModelSource, Backend, Target, Recipe]:
    source, settings = identify(model), resolve_recipe(recipe)
    chosen = replace(target_for_model(source.format, target), integer_only=settings.integer_only)
    backend = open_backend(source, chosen)
    check_timing_shapes(backend.signatures, settings.timing_shapes)
    return source, backend, chosen, settings


def _job(backend: Backend, target: Target, recipe: Recipe) -> Job:
    settings = settings_by_unit(recipe, backend.graph)
    return Job(graph=backend.graph, target=target, recipe=recipe, settings=settings, tuning=TUNING)


def _evidence(samples: Spool | None, evaluation: Spool | None, *, calibrated: bool) -> Evidence:
    noted = [text for spool in (samples, evaluation) if spool for text in spool.warnings]
    if evaluation:
        fit = in_seed_order(samples) if samples else ()
        return Evidence(fit=fit, judged=evaluation, judged_on="the evaluation data", warnings=noted)
    if not samples:
        return Evidence()
    fit, held = split(samples)
    if calibrated:
        return Evidence(fit=fit, judged=held or fit, judged_on="the statistics may have seen them", warnings=noted)
    judged_on = "kept out of calibration" if held else "also used for calibration"
    return Evidence(fit=fit, judged=held or fit, judged_on=judged_on, warnings=noted)
