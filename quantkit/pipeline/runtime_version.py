"""Holds a run to an older version of the target's runtime, and refuses early what that version could not run."""

from dataclasses import replace

from quantkit.errors import ModelError, RecipeError
from quantkit.model.arithmetic import IntType
from quantkit.model.backend import Artifact, Backend, Demanding, Versioned
from quantkit.model.graph import Kind, Unit
from quantkit.model.target import Target
from quantkit.model.versions import Releases, Requirement, Version
from quantkit.quantizer.job import Job
from quantkit.targets.catalog import TARGETS


def held_to(target: Target, text: str | None) -> Target:
    """Without a `text`, the target keeps its own default."""
    if text is None:
        return target
    releases = target.releases
    if releases is None:
        known = ", ".join(other.name for other in TARGETS.values() if other.releases)
        raise RecipeError(
            f"`runtime_version=` has no meaning for the target {target.name}. Leave it out, or choose one of: {known}."
        )
    example = f"`runtime_version='{releases.oldest}'`"
    if not isinstance(text, str):  # as a number, 1.20 would be 1.2
        raise RecipeError(f"Give the runtime's version as text, such as {example}.")
    try:
        version = Version.parse(text)
    except ValueError:
        raise RecipeError(f"{text!r} is no version of {releases.runtime}. Give one such as {example}.") from None
    if version < releases.oldest:
        raise RecipeError(
            f"quantkit writes for {releases.runtime} {releases.oldest} and later, not for {version}. Give {example}."
        )
    return replace(target, runtime_version=version)


def check_before_planning(backend: Backend, job: Job) -> None:
    target = job.target
    if not (target.releases and target.runtime_version):
        return
    for unit in job.graph.units:
        for setting, version in _asked_for(job, unit, target.releases):
            if version > target.runtime_version:
                shortfall = _shortfall(target, version)
                raise RecipeError(f"The recipe's {setting} {shortfall} Change the recipe, or {_raise_to(version)}")
    if isinstance(backend, Demanding):
        _require(target, backend.least_requirement(), "The model", "Export it without that")


def check_result(artifact: Artifact, target: Target) -> None:
    if target.runtime_version and isinstance(artifact, Versioned):
        _require(target, artifact.requirement(), "The result", 'Give that operator mode = "float" in a recipe')


def _asked_for(job: Job, unit: Unit, releases: Releases) -> list[tuple[str, Version]]:
    settings, kernel = job.settings[unit.name], job.kernel(unit)
    may_be_static = settings.mode in ("auto", "static")
    asked = []
    if unit.weights and settings.mode != "float" and job.weight_type(unit) is IntType.I4:
        asked.append(('weights = "int4"', releases.int4))
    elif job.block_size(unit):
        asked.append(("block_size with 8 bits", releases.int8_blocks))
    if may_be_static and kernel.sixteen_bit and job.activation_type(unit) is IntType.I16:
        asked.append(('activations = "int16"', releases.int16))
    is_conv = unit.kind in (Kind.CONV, Kind.DEPTHWISE)
    if may_be_static and is_conv and settings.per_channel and not settings.symmetric_weights:
        asked.append(("symmetric_weights = false for convolutions", releases.channel_zero_points))
    return asked


def _require(target: Target, needed: Requirement | None, subject: str, remedy: str) -> None:
    if needed and target.runtime_version and needed.version > target.runtime_version:
        shortfall = _shortfall(target, needed.version)
        raise ModelError(f"{subject} {shortfall} It has {needed.reason}. {remedy}, or {_raise_to(needed.version)}")


def _shortfall(target: Target, needed: Version) -> str:
    assert target.releases
    return f"needs {target.releases.runtime} {needed}, and this run is held to {target.runtime_version}."


def _raise_to(version: Version) -> str:
    return f"give `runtime_version='{version}'`."
