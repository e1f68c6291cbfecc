"""A child process for work that can abort. It starts on the first call, and again after a death."""

import atexit
import contextlib
import faulthandler
import os
import pickle  # only between our own two processes: no file is ever unpickled
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, NamedTuple, ParamSpec, TypeVar, cast

from quantkit.errors import QuantkitError, RuntimeRefusal

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_TIMEOUT_MARK = "Timeout ("  # how faulthandler starts its message


class _Child(NamedTuple):
    process: subprocess.Popen[bytes]
    log: IO[bytes]
    parent_pid: int


class Worker:
    """Runs module-level functions. Unlike multiprocessing, it neither forks threads nor imports the user's script."""

    def __init__(self, who: str, max_seconds: float, environment: dict[str, str] | None = None) -> None:
        self._who, self._max_seconds, self._environment = who, max_seconds, environment or {}
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def call(
        self, function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        return self.call_as(self._who, function, *args, **kwargs)

    def call_as(
        self, who: str, function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        """For a second runtime in the same child, which errors then name."""
        with self._lock:
            process, log, _ = self._started()
            logged = os.fstat(log.fileno()).st_size
            assert process.stdin and process.stdout
            try:
                pickle.dump((function, args, kwargs, self._max_seconds), process.stdin, protocol=5)
                process.stdin.flush()
                result, error = pickle.load(process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                cause = self._cause_of_death(process.wait(), log, logged)
                self.stop()
                raise RuntimeRefusal(f"{who} {cause}") from None
            except BaseException:  # interrupted, so its answer would reach the next caller
                self.stop()
                raise
        if isinstance(error, QuantkitError):
            raise error
        if error is not None:
            raise RuntimeRefusal(f"{who} refuses the model: {_one_line(error)}")
        return cast(_Result, result)

    def stop(self) -> None:
        child, self._child = self._child, None
        atexit.unregister(self.stop)
        if child and child.parent_pid == os.getpid():
            process, log, _ = child
            process.kill()
            with contextlib.suppress(BrokenPipeError), log, process:
                process.wait()

    def _started(self) -> _Child:
        # After a fork, the child is the other process's.
        if self._child is None or self._child.parent_pid != os.getpid():
            log = tempfile.TemporaryFile()  # noqa: SIM115  # lives as long as the child
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                pipesize=1 << 20,
                env=os.environ | self._environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
            self._child = _Child(process, log, os.getpid())
            atexit.register(self.stop)
        return self._child

    def _cause_of_death(self, status: int, log: IO[bytes], start: int) -> str:
        log.seek(max(start, log.seek(0, os.SEEK_END) - 4096))
        words = log.read().decode(errors="replace").strip()
        if _TIMEOUT_MARK in words:
            return f"did not finish one step in {self._max_seconds:g} seconds. Check that the model's loops end."
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last = words.splitlines()[-1] if words else ""
        if last.startswith("INFO"):
            last = ""
        return f"died on the model ({how}). {_one_line(last)}".strip()


def _one_line(message: str) -> str:
    return " ".join(message.split())[:600]


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not end up among the answers
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        function, args, kwargs, max_seconds = pickle.load(requests)
        faulthandler.dump_traceback_later(max_seconds, exit=True)
        try:
            answer: tuple[object, object] = function(*args, **kwargs), None
        except QuantkitError as error:
            answer = None, error
        except Exception as error:
            answer = None, str(error) or type(error).__name__
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers, protocol=5)
        answers.flush()
        del answer, args
