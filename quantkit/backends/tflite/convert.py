"""Turns a TensorFlow model into a float flatbuffer. The converter runs in a child process, since it can abort."""

import dataclasses
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from quantkit.backends.tensorflow.load import load_signatures
from quantkit.backends.tensorflow.runtime import require
from quantkit.backends.tflite.worker import Worker
from quantkit.errors import ModelError
from quantkit.model.backend import ModelSource
from quantkit.model.signature import Signature

MAX_SECONDS = 3600


def convert(source: ModelSource, path: Path) -> Sequence[Signature]:
    """Writes the flatbuffer to `path`. It returns the source's signatures, whose order the converter does not keep."""
    worker = Worker("TensorFlow's converter", MAX_SECONDS)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        signatures = None
        if not isinstance(source.model, Path):
            loaded = load_signatures(source)
            signatures = loaded.signatures
            source = dataclasses.replace(
                source, model=loaded.as_saved_model(Path(scratch, "live")), inputs=(), outputs=()
            )
        try:
            converted = worker.call(_convert, source, Path(scratch, "saved"), path)
        finally:
            worker.stop()  # it holds a gigabyte
    return signatures or converted


def _convert(source: ModelSource, scratch: Path, path: Path) -> Sequence[Signature]:
    loaded = load_signatures(source)
    folder = loaded.as_saved_model(scratch)
    converter = require().lite.TFLiteConverter.from_saved_model(str(folder), list(loaded.functions))
    try:
        path.write_bytes(converter.convert())
    except OSError:
        raise
    except Exception as error:
        raise ModelError(f"TensorFlow cannot convert the model to TFLite: {_cause(str(error))}") from None
    return loaded.signatures


def _cause(message: str) -> str:
    if "TensorList" in message:
        return "a loop keeps a list of unknown shape. Give the model's inputs a fixed shape, the batch size too."
    if ops := re.search(r"(?:TF Select|Custom) ops: (.+)", message):
        return f"it has no operator for {ops[1]}. Replace these, or keep the model in TensorFlow with a .savedmodel."
    errors = re.findall(r"error: (.+)", message) or message.strip().splitlines() or ["no reason given"]
    return f"{errors[0][:300]}. Check that tf.lite.TFLiteConverter takes the float model."
