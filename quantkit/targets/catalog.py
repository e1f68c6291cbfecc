"""Finds the target for a name, a model or an output file."""

from dataclasses import replace
from pathlib import Path

from quantkit.errors import RecipeError, did_you_mean
from quantkit.model.target import ModelFormat, Target
from quantkit.targets import onnx, tensorflow, tflite

TARGETS = {target.name: target for target in (*onnx.TARGETS, *tflite.TARGETS, *tensorflow.TARGETS)}
_SUFFIXES = tuple(dict.fromkeys(suffix for target in TARGETS.values() for suffix in target.suffixes))


def target_for_model(format: ModelFormat, name: str | None) -> Target:
    """The named target, or the first that reads the format."""
    fitting = [target for target in TARGETS.values() if format in target.reads]
    target = _named(name) if name else fitting[0]
    if target not in fitting:
        offers = ", ".join(f"{other.name} ({other.suffix})" for other in fitting)
        raise RecipeError(
            f"The target {target.name} ({target.suffix}) does not take {format} models. These do: {offers}."
        )
    return target


def target_for_output(path: Path, name: str | None, *, is_folder: bool = False) -> Target:
    """The named target, or the first that writes the path's suffix. A model that `is_folder` gives a folder."""
    target = _named(name) if name else None
    if is_folder:
        target = replace(target_for_model(ModelFormat.ONNX, name), writes_folder=True)
    if target and not writes(target, path):
        raise RecipeError(wrong_suffix(target, path))
    target = target or next((other for other in TARGETS.values() if writes(other, path)), None)
    if not target:
        raise RecipeError(f"The suffix of {path.name} names no output format. Use one of: {', '.join(_SUFFIXES)}.")
    return target


def writes(target: Target, path: Path) -> bool:
    """A folder may have any name that is not a model file's."""
    return path.suffix.lower() not in _SUFFIXES if target.writes_folder else path.suffix.lower() in target.suffixes


def wrong_suffix(target: Target, path: Path) -> str:
    """The message for a path that the target does not write."""
    if target.writes_folder:
        return f"This model gives a folder, not {path.name}. Drop the suffix, or give one .onnx file as the model."
    coding = [other.name for other in TARGETS.values() if other.code_suffix == (path.suffix.lower() or None)]
    remedy = "Change the suffix" + "".join(f", or quantize for the target {name}" for name in coding)
    return f"The target {target.name} writes {' or '.join(target.suffixes)}, not {path.name}. {remedy}."


def target_for_result(format: ModelFormat, name: str | None) -> Target:
    """The target whose runtime judges a quantized model of the format: the named one, or else the format's own."""
    own = TARGETS[
        {ModelFormat.ONNX: "onnxruntime", ModelFormat.TFLITE: "litert", ModelFormat.TENSORFLOW: "xla"}[format]
    ]
    target = _named(name) if name else own
    if target.suffix != own.suffix:
        offers = ", ".join(other.name for other in TARGETS.values() if other.suffix == own.suffix)
        raise RecipeError(f"The target {target.name} cannot judge a quantized {format} model. These can: {offers}.")
    return target


def _named(name: str) -> Target:
    target = TARGETS.get(name.strip().lower())
    if target is None:
        hint = did_you_mean(name, TARGETS) or f" The targets are: {', '.join(TARGETS)}."
        raise RecipeError(f"There is no target {name!r}.{hint}")
    return target
