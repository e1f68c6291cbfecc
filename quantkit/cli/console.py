"""Keeps the terminal for quantkit's own words."""

import faulthandler
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

STDERR = 2


def say(text: str) -> None:
    """Prints to stderr. Control characters in a user's names are spelt out, so that they cannot drive the terminal."""
    plain = "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
    print(f"quantkit: {plain}", file=sys.stderr)


@contextmanager
def hushed() -> Iterator[None]:
    """Drops what the frameworks print, warn of and log. `sys.stderr` still reaches the user, for progress bars."""
    with ExitStack() as stack:
        nowhere = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
        stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        if sys.stderr is sys.__stderr__:
            # Native libraries and child processes write to the descriptor, some before any setting can reach them.
            screen = stack.enter_context(os.fdopen(os.dup(STDERR), "w", buffering=1, errors="backslashreplace"))
            stack.callback(os.dup2, screen.fileno(), STDERR)
            os.dup2(nowhere.fileno(), STDERR)
            stack.enter_context(redirect_stderr(screen))
            faulthandler.enable(screen)  # a native crash must not be silent
            stack.callback(faulthandler.disable)
        yield


@contextmanager
def interruptible() -> Iterator[None]:
    """Treats a request to terminate as Ctrl-C, so that temporary files are removed."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield
