"""Opens the graphs of a folder. Each key names a signature, and a file in `Artifacts.files`."""

from collections.abc import Mapping

from quantkit.backends.onnx.backend import OnnxBackend
from quantkit.backends.onnx.load.source import open_file
from quantkit.backends.onnx.several.artifact import Artifacts
from quantkit.backends.onnx.several.graphs import Graphs
from quantkit.model.backend import ModelSource
from quantkit.model.target import Target


def open_graphs(sources: Mapping[str, ModelSource], target: Target) -> Graphs:
    return Graphs({key: OnnxBackend(source, target) for key, source in sources.items()}, target)


def open_artifacts(sources: Mapping[str, ModelSource]) -> Artifacts:
    """Any tool's files."""
    return Artifacts({key: open_file(source) for key, source in sources.items()})
