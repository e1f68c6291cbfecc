"""The way through: load, prepare, lift, calibrate, plan, emit, verify."""

import os
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from quantkit.backends.formats import identify, open_artifact, open_backend
from quantkit.calibration.cluster import open_cluster
from quantkit.calibration.holdout import in_seed_order, split
from quantkit.calibration.stats import Stats
from quantkit.data.spool import open_spool
from quantkit.errors import DataError, OutputError
from quantkit.files import replacing
from quantkit.model.backend import Artifact, Backend, ModelSource
from quantkit.model.target import Target
from quantkit.quantizer.job import Job
from quantkit.quantizer.needs import needs_data, wishes_for
from quantkit.quantizer.placement import place
from quantkit.quantizer.planner import Planner
from quantkit.recipe.load import resolve_recipe
from quantkit.recipe.rules import settings_by_unit
from quantkit.recipe.settings import Recipe
from quantkit.report.overview import Overview, overview
from quantkit.report.report import Report
from quantkit.report.timing import check_timing_shapes
from quantkit.report.verify import verify
from quantkit.targets.catalog import target_for_model, target_for_result

AnyPath = str | os.PathLike[str]


class Result:
    """A quantized model with its report."""

    def __init__(self, artifact: Artifact, report: Report, target: Target, source: ModelSource) -> None:
        self.report = report
        self._artifact, self._target, self._source = artifact, target, source

    @cached_property
    def model(self) -> object:
        """The format's own in-memory object."""
        return self._artifact.native()

    def save(self, path: AnyPath) -> None:
        path, target, source = Path(path), self._target, self._source.model
        if path.suffix.lower() != target.suffix:
            raise OutputError(f"The target {target.name} writes {target.suffix}, not {path.name}. Change the suffix.")
        if isinstance(source, Path) and path.exists() and source.exists() and path.samefile(source):
            raise OutputError(f"{path} is the float model. Choose another name.")
        with replacing(path) as staged:
            self._artifact.write(staged)


def quantize(
    model: object,
    dataset: object = None,
    *,
    recipe: AnyPath | Recipe | None = None,
    target: str | None = None,
    stats: Stats | AnyPath | None = None,
    eval_data: object = None,
    cluster: object = None,
    progress: bool = True,
) -> Result:
    """Quantizes a float model, verifies the result in its stock runtime, and returns both."""
    source, backend, chosen, settings = _open(model, recipe, target)
    with ExitStack() as stack:
        gather = stack.enter_context(open_cluster(cluster, partial(open_backend, source, chosen)))
        spools = [
            None if data is None else stack.enter_context(open_spool(data, backend.signatures, progress=progress))
            for data in (dataset, eval_data)
        ]
        samples, evaluation = spools
        job = _job(backend, chosen, settings)
        fit, held = (
            (split(samples) if not (evaluation or stats) else (in_seed_order(samples), None))
            if samples
            else (None, None)
        )
        if stats is not None:
            stats = stats if isinstance(stats, Stats) else Stats.load(stats)
            if stats.digest != backend.digest:
                raise DataError("These statistics belong to another model. Calibrate this one.")
        elif fit:
            stats = gather(backend, fit, wishes_for(job), progress)
        elif needs_data(job):
            raise DataError("This recipe needs samples. Give some, or use the recipe dynamic, weight_only or int4.")
        else:
            stats = Stats(digest="")
        plan = Planner(job, stats).plan(place(job, stats))
        artifact = backend.emit(plan)
        report = verify(
            backend,
            artifact,
            evaluation or held or fit or (),
            judged_on="the evaluation data"
            if evaluation
            else "kept out of calibration"
            if held
            else "also used for calibration",
            recipe=settings,
            target=chosen,
            plan=plan,
            stats=stats,
            warnings=[text for spool in spools if spool for text in spool.warnings],
        )
    return Result(artifact, report, chosen, source)


def calibrate(
    model: object,
    dataset: object,
    *,
    recipe: AnyPath | Recipe | None = None,
    target: str | None = None,
    cluster: object = None,
    progress: bool = True,
) -> Stats:
    """Gathers the statistics that `quantize` needs under the same recipe and target."""
    source, backend, chosen, settings = _open(model, recipe, target)
    with (
        open_cluster(cluster, partial(open_backend, source, chosen)) as gather,
        open_spool(dataset, backend.signatures, progress=progress) as samples,
    ):
        for text in samples.warnings:
            warnings.warn(text, stacklevel=2)
        return gather(backend, in_seed_order(samples), wishes_for(_job(backend, chosen, settings)), progress)


def compare(float_model: object, quantized_model: object, dataset: object, *, progress: bool = True) -> Report:
    """Judges any tool's quantized file against its float model."""
    quantized = identify(quantized_model)
    target = target_for_result(quantized.format)
    _, backend, target, recipe = _open(float_model, None, target.name)
    artifact = open_artifact(quantized)
    with open_spool(dataset, backend.signatures, progress=progress) as samples:
        return verify(
            backend,
            artifact,
            samples,
            judged_on="the given data",
            recipe=recipe,
            target=target,
            warnings=samples.warnings,
        )


def inspect(model: object, *, recipe: AnyPath | Recipe | None = None, target: str | None = None) -> Overview:
    """What `quantize` would make of a model, before any data is at hand."""
    _, backend, chosen, settings = _open(model, recipe, target)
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
    inputs, outputs, libraries = (
        (given,) if isinstance(given, str | os.PathLike) else tuple(given or ())
        for given in (inputs, outputs, custom_ops)
    )
    return replace(identify(path), inputs=inputs, outputs=outputs, custom_ops=tuple(map(Path, libraries)))


def _open(
    model: object, recipe: AnyPath | Recipe | None, target: str | None
) -> tuple[ModelSource, Backend, Target, Recipe]:
    source, settings = identify(model), resolve_recipe(recipe)
    chosen = target_for_model(source.format, target)
    backend = open_backend(source, chosen)
    check_timing_shapes(backend.signatures, settings.timing_shapes)
    return source, backend, chosen, settings


def _job(backend: Backend, target: Target, recipe: Recipe) -> Job:
    return Job(graph=backend.graph, target=target, recipe=recipe, settings=settings_by_unit(recipe, backend.graph))
