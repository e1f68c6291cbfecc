"""Imports TensorFlow on demand, keeps its log off the screen and turns its failures into ours."""

import importlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantkit.errors import ModelError, QuantkitError, missing_extra


def require(module: str = "tensorflow") -> Any:
    """A module of the `tensorflow` extra."""
    if module in sys.modules:
        return sys.modules[module]
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        with quiet():
            return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra("tensorflow", "A Keras, SavedModel or frozen TensorFlow model") from error


@contextmanager
def quiet() -> Iterator[None]:
    """Drops logs and warnings. Some of TensorFlow's C++ obeys no log level, so the descriptor is redirected."""
    disabled = logging.root.manager.disable
    screen = os.dup(2)
    sys.stderr.flush()
    try:
        with Path(os.devnull).open("wb") as nowhere, warnings.catch_warnings(action="ignore"):
            os.dup2(nowhere.fileno(), 2)
            logging.disable(logging.CRITICAL)
            yield
    finally:
        sys.stderr.flush()
        logging.disable(disabled)
        os.dup2(screen, 2)
        os.close(screen)


@contextmanager
def failing_as(what: str, remedy: str, kind: type[QuantkitError] = ModelError) -> Iterator[None]:
    """Runs TensorFlow quietly. It raises nearly every built-in exception for a bad model, so all are caught."""
    try:
        with quiet():
            yield
    except QuantkitError:
        raise
    except Exception as error:
        raise kind(f"{what}: {gist(error)}. {remedy}") from error


def gist(error: BaseException) -> str:
    """The cause on one line, without the stack traces and layer configurations that TensorFlow packs around it."""
    text = str(error).rpartition("Exception encountered: ")[2]
    text = re.sub(r"Detected at node.*?\n\n+|\{\{[^}]*\}\}|\[Op:[^\]]*\]|\x1b\[\d+m", "", text, flags=re.DOTALL)
    return " ".join(text.split())[:300].rstrip(". ") or type(error).__name__
