"""A folder is one backend, whose signatures are its graphs."""

from dataclasses import replace
from pathlib import Path

from quantkit.backends.folders.layout import find_layout
from quantkit.backends.onnx.several.backend import open_artifacts, open_graphs
from quantkit.errors import ModelError
from quantkit.model.backend import Artifact, Backend, ModelSource
from quantkit.model.target import Target


def open_model(source: ModelSource, target: Target) -> Backend:
    return open_graphs(_sources(source, quantized=False), target)


def open_artifact(source: ModelSource) -> Artifact:
    return open_artifacts(_sources(source, quantized=True))


def _sources(source: ModelSource, *, quantized: bool) -> dict[str, ModelSource]:
    assert isinstance(source.model, Path)
    if source.inputs or source.outputs:
        raise ModelError("A folder's graphs must keep their ports for its loader. To cut one, give its .onnx file.")
    layout = find_layout(source.model, quantized=quantized)
    return {name: replace(source, model=layout.root / path) for name, path in layout.graphs.items()}
