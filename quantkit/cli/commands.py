"""Runs a command. Whatever can be refused quickly is refused before the long work."""

import os
import warnings
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, cast

from quantkit import pipeline
from quantkit.backends.formats import check_code_path, earlier_files
from quantkit.calibration.stats import Stats, check_stats_path
from quantkit.data.options import given_options
from quantkit.data.preview import collected
from quantkit.errors import READING_OPTIONS, OutputError, QuantkitError
from quantkit.files import check_writable
from quantkit.model.backend import ModelSource
from quantkit.model.target import Target
from quantkit.recipe.load import preset_named, resolve_recipe
from quantkit.recipe.settings import Recipe
from quantkit.recipe.sizes import size_in_bytes
from quantkit.report.render.terminal import printable
from quantkit.report.report import Report, check_report_path
from quantkit.sources import reserving
from quantkit.targets.catalog import target_for_output

READ_PATHS = ("model", "quantized", "data", "eval_data", "recipe", "tokenizer", "stats", "custom_ops")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    text: str = ""
    warnings: Sequence[str] = ()  # those that the text does not hold
    shortfalls: Sequence[str] = ()


def run(options: Namespace) -> Outcome:
    outputs = _checked_outputs(options)
    commands = {"quantize": _quantize, "calibrate": _calibrate, "compare": _compare, "inspect": _inspect}
    with reserving(outputs), warnings.catch_warnings(), collected() as read:
        warnings.filterwarnings("ignore", category=UserWarning, module=r"quantkit\.")  # the outcome tells them
        outcome = commands[options.command](options)
    if not (outcome.text and read):
        return outcome
    return replace(outcome, text="\n".join([*map(printable, read), "", outcome.text]))


def _quantize(options: Namespace) -> Outcome:
    target = _target(options)
    if options.data is None and options.eval_data is None:
        for flag in ("min_sqnr", "min_agreement", "task", *READING_OPTIONS):
            if getattr(options, flag) is not None:
                raise QuantkitError(f"--{flag.replace('_', '-')} needs samples. Give --data or --eval-data.")
    result = pipeline.quantize(
        _model(options),
        options.data,
        recipe=_with_max_size(options),
        target=target.name,
        runtime_version=options.runtime_version,
        stats=reduce(Stats.merge, map(Stats.load, options.stats)) if options.stats else None,
        eval_data=options.eval_data,
        task=options.task,
        cluster=options.cluster,
        progress=not options.quiet,
        **_reading(options),
    )
    result.save(options.output)
    return _judge(result.report, options)


def _calibrate(options: Namespace) -> Outcome:
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", category=UserWarning, module=r"quantkit\.")
        stats = pipeline.calibrate(
            _model(options),
            options.data,
            recipe=options.recipe,
            target=options.target,
            cluster=options.cluster,
            progress=not options.quiet,
            **_reading(options),
        )
    stats.save(options.output)
    text = "" if options.quiet else f"Saved the statistics of {stats.samples} samples to {options.output}."
    return Outcome(text=text, warnings=[str(warning.message) for warning in caught])


def _compare(options: Namespace) -> Outcome:
    quantized = pipeline.load(options.quantized, custom_ops=options.custom_ops)
    report = pipeline.compare(
        _model(options),
        quantized,
        options.data,
        target=options.target,
        task=options.task,
        progress=not options.quiet,
        **_reading(options),
    )
    return _judge(report, options)


def _inspect(options: Namespace) -> Outcome:
    return Outcome(text=str(pipeline.inspect(_model(options), recipe=options.recipe, target=options.target)))


def _with_max_size(options: Namespace) -> Recipe | str | None:
    if options.max_size is None:
        return cast(str | None, options.recipe)
    return replace(resolve_recipe(options.recipe), max_size=size_in_bytes(options.max_size, "--max-size"))


def _target(options: Namespace) -> Target:
    return target_for_output(options.output, options.target, is_folder=_model(options).gives_folder)


def _model(options: Namespace) -> ModelSource:
    return pipeline.load(
        options.model,
        inputs=options.inputs,
        outputs=options.outputs,
        custom_ops=options.custom_ops,
        state=_state(options.state),
    )


def _state(pairs: Sequence[str] | None) -> dict[str, str] | None:
    if pairs is None or [pair.casefold() for pair in pairs] == ["none"]:
        return None if pairs is None else {}
    for pair in pairs:
        if "=" not in pair:
            raise QuantkitError(f"--state takes INPUT=OUTPUT, such as state=stateN, or none. It got {pair!r}.")
    return {name.strip(): output.strip() for name, _, output in (pair.partition("=") for pair in pairs)}


def _reading(options: Namespace) -> dict[str, Any]:
    return given_options(vars(options))


def _judge(report: Report, options: Namespace) -> Outcome:
    for path in options.report or ():
        report.save(path, samples=options.report_samples and path.suffix.lower() == ".html")
    bars = (
        ("The agreement", report.agreement, "", "--min-agreement", options.min_agreement),
        ("The SQNR", report.sqnr_db, " dB", "--min-sqnr", options.min_sqnr),
        ("The speed-up", report.speedup, "x", "--min-speedup", options.min_speedup),
    )
    shortfalls = []
    for figure, found, unit, flag, bar in bars:
        if bar is None or (found is not None and found >= bar):
            continue
        result = "was not measured" if found is None else f"is {found:.{2 if unit else 4}f}{unit}"
        shortfalls.append(f"{figure} {result}, and {flag} asks for {bar:g}.")
    if options.quiet:
        return Outcome(warnings=report.warnings, shortfalls=shortfalls)
    return Outcome(text=str(report), shortfalls=shortfalls)


def _checked_outputs(options: Namespace) -> list[Path]:
    """Checks them against the paths on the command line. What those lead to is checked as it is opened."""
    taken, outputs = _paths_to_read(options), list[Path]()
    models = [Path(getattr(options, name)) for name in ("model", "quantized") if hasattr(options, name)]
    check_output = check_stats_path if options.command == "calibrate" else partial(_check_result_path, options)
    reports = [(path, check_report_path) for path in getattr(options, "report", None) or ()]
    if getattr(options, "report_samples", False) and not any(path.suffix.lower() == ".html" for path, _ in reports):
        raise OutputError("--report-samples puts samples into a saved page. Add --report NAME.html.")
    for path, check in ((getattr(options, "output", None), check_output), *reports):
        if path is None:
            continue
        for other in (*taken, *outputs):
            if _lies_in(other, path):
                raise OutputError(
                    f"Writing {path} would destroy {other}, which this command needs. Choose another name."
                )
        for model in models:
            if _lies_in(path, model):
                raise OutputError(f"{path} lies inside the model {model}. Choose a place outside it.")
        check(path)
        outputs.append(path)
    return outputs


def _check_result_path(options: Namespace, path: Path) -> None:
    target = _target(options)
    check_writable(path, earlier_files(path, target))
    if target.code_suffix and path.suffix.lower() == target.code_suffix:
        check_code_path(path, target)


def _paths_to_read(options: Namespace) -> list[Path]:
    paths: list[Path] = []
    for name in READ_PATHS:
        value = getattr(options, name, None)
        if isinstance(value, list):
            paths.extend(map(Path, value))
        elif value and not (name == "recipe" and preset_named(value)):
            paths.append(Path(value))
    return paths


def _lies_in(inner: Path, outer: Path) -> bool:
    """Whether `inner` is `outer` or is below it, under any of its names."""
    inner, outer = Path(os.path.realpath(inner)), Path(os.path.realpath(outer))
    try:
        return inner.is_relative_to(outer) or inner.samefile(outer)
    except OSError:
        return False
