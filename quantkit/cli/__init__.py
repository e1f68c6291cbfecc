"""The command line. It exits with 1 where a result falls short of a bar, and with 2 on a user's error."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from quantkit.cli.console import hushed, interruptible, say
from quantkit.cli.parser import build_parser
from quantkit.errors import QuantkitError

FELL_SHORT = 1
USER_ERROR = 2
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # else ONNX Runtime uploads events, and leaves files behind
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")  # else NumPy's idle threads spin, and slow the runtime
    try:
        with interruptible(), nullcontext() if options.verbose else hushed():
            from quantkit.cli.commands import run  # only now, so that --help answers at once

            outcome = run(options)
    except QuantkitError as error:
        say(str(error))
        return USER_ERROR
    except KeyboardInterrupt:
        say("Interrupted.")
        return INTERRUPTED
    if outcome.text:
        _print(outcome.text)
    for warning in outcome.warnings:
        say(f"Warning: {warning}")
    for shortfall in outcome.shortfalls:
        say(shortfall)
    return FELL_SHORT if outcome.shortfalls else 0


def _print(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, flush=True)
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
