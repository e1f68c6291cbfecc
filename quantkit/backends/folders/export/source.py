"""Exports a model where it needs that: once, before any worker opens it."""

from dataclasses import replace
from pathlib import Path

from quantkit.backends.folders.export import checkpoint, hub, program
from quantkit.backends.folders.export.child import require_torch
from quantkit.backends.folders.export.kinds import is_checkpoint, is_from_torch, is_program
from quantkit.backends.folders.export.loader import Loader
from quantkit.data.options import Described
from quantkit.errors import ModelError
from quantkit.model.backend import ModelSource
from quantkit.model.target import Target
from quantkit.scratch import Scratch, needing_room


def needs_export(source: ModelSource) -> bool:
    model = source.model
    return isinstance(model, str) or is_checkpoint(model) or is_program(model) or is_from_torch(model)


def export(
    source: ModelSource,
    target: Target,
    *,
    data: Described | None = None,
    result: ModelSource | None = None,
    progress: bool = False,
) -> tuple[ModelSource, Scratch | None]:
    """The ONNX model, and the folder that it lasts as long as. Any other model comes back as it is.

    A module takes its inputs from the `data`. A model that a `result` is held against gets that result's layout.
    """
    if not needs_export(source):
        return source, None
    loader = Loader.of(target, result)
    scratch = Scratch()
    output = scratch.path / ("model" if source.gives_folder else "model.onnx")
    with needing_room(scratch.path):
        _write(source, output, data, loader=loader, progress=progress)
    return replace(source, model=output, becomes_folder=False), scratch


def refuse_as_result(source: ModelSource) -> None:
    if needs_export(source):
        raise ModelError("The quantized model must be an ONNX file or folder on this machine. Check the order.")


def _write(source: ModelSource, output: Path, data: Described | None, *, loader: Loader, progress: bool) -> None:
    model = source.model
    if isinstance(model, str):
        hub.export(model, output, loader=loader, progress=progress)
    elif isinstance(model, Path) and source.gives_folder:
        checkpoint.export(model, str(model), output, loader=loader, progress=progress)
    elif isinstance(model, Path):
        program.export(model, output, progress=progress)
    elif source.gives_folder:
        from quantkit.backends.folders.export import pretrained

        pretrained.export(model, output, loader=loader, progress=progress)
    else:
        require_torch("onnxscript")
        from quantkit.backends.folders.export import module

        module.export(model, data, output)
