"""The command line."""

import argparse
import sys
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.files import check_writable


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except QuantkitError as error:
        print(f"quantkit: {error}", file=sys.stderr)
        return 2
    return 0


def _quantize(options: argparse.Namespace) -> None:
    from quantkit import pipeline
    from quantkit.calibration.stats import Stats
    from quantkit.targets.catalog import target_for_output

    target = target_for_output(options.output, options.target)
    check_writable(options.output)
    stats = reduce(Stats.merge, map(Stats.load, options.stats)) if options.stats else None
    result = pipeline.quantize(
        options.model, options.data, recipe=options.recipe, target=target.name, stats=stats, eval_data=options.eval_data
    )
    result.save(options.output)
    if options.report:
        result.report.save(options.report)
    print(result.report)


def _calibrate(options: argparse.Namespace) -> None:
    from quantkit import pipeline

    check_writable(options.output)
    pipeline.calibrate(options.model, options.data, recipe=options.recipe, target=options.target).save(options.output)


def _compare(options: argparse.Namespace) -> None:
    from quantkit import pipeline

    report = pipeline.compare(options.model, options.quantized, options.data)
    if options.report:
        report.save(options.report)
    print(report)


def _inspect(options: argparse.Namespace) -> None:
    from quantkit import pipeline

    print(pipeline.inspect(options.model, recipe=options.recipe, target=options.target))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="quantkit")
    commands = parser.add_subparsers(required=True)
    for name, run in {"quantize": _quantize, "calibrate": _calibrate, "compare": _compare, "inspect": _inspect}.items():
        command = commands.add_parser(name)
        command.set_defaults(run=run)
        command.add_argument("model", type=Path)
        if name == "compare":
            command.add_argument("quantized", type=Path)
        else:
            command.add_argument("--recipe")
            command.add_argument("--target")
        if name != "inspect":
            command.add_argument("--data", type=Path, required=name != "quantize")
        if name in ("quantize", "calibrate"):
            command.add_argument("-o", "--output", type=Path, required=True)
        if name in ("quantize", "compare"):
            command.add_argument("--report", type=Path)
        if name == "quantize":
            command.add_argument("--stats", type=Path, nargs="+")
            command.add_argument("--eval-data", type=Path)
    return parser
