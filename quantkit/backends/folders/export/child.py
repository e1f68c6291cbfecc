"""The process that exporters run in. It keeps their noise off the terminal, and gives their memory back."""

import importlib.util
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from quantkit.backends.worker import Worker
from quantkit.errors import missing_extra

MAX_SECONDS = 6 * 3600  # for one export, or the download of one file
_SETTINGS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTHONHASHSEED": "0",  # Optimum merges decoders in the order of a set
    "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",  # also where a library asks for a full unpickling
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0",
}


def require_torch(*packages: str) -> None:
    if not all(map(importlib.util.find_spec, ("torch", *packages))):
        raise missing_extra("torch", "Exporting a PyTorch model")


@contextmanager
def child(who: str, *, online: bool = False) -> Iterator[Worker]:
    worker = Worker(who, MAX_SECONDS, _SETTINGS if online else _SETTINGS | {"HF_HUB_OFFLINE": "1"})
    try:
        yield worker
    finally:
        worker.stop()


@contextmanager
def exporting(*, progress: bool) -> Iterator[Worker]:
    shown = tqdm(desc="Exporting to ONNX", bar_format="{desc}", leave=False, disable=None if progress else True)
    with shown, child("The exporter") as worker:
        yield worker


def call_in(module: str, function: str, *arguments: object) -> None:
    """Runs in the child. The parent names the function, since it must not import the exporters."""
    sys.stdin = io.StringIO()  # a library's question gets no answer, where it would wait for the parent
    getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)
