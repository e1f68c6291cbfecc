"""Lists the large constants that a file still holds in float, each with the reason."""

from collections.abc import Iterable, Mapping, Sequence

from quantkit.model.backend import StoredFloats
from quantkit.model.graph import Graph, Kind, Mode
from quantkit.report.facts import FloatConstant, UnitFacts

_LEAST_BYTES = 4096


def float_constants(
    stored: Iterable[StoredFloats], graph: Graph, units: Sequence[UnitFacts], *, is_ours: bool
) -> list[FloatConstant]:
    """The largest first. Of another tool's file, nothing is known of the reasons."""
    by_name = {facts.name: facts for facts in units}
    reasons = dict(graph.kept_constants)
    for unit in graph.units:
        facts = by_name[unit.name]
        if unit.weights and unit.weights.source and facts.mode is Mode.FLOAT:
            reasons[unit.weights.source] = facts.reason
    found = [
        FloatConstant(
            name=floats.name,
            bytes=floats.bytes,
            unit=floats.reader if floats.reader in by_name else "",
            reason=floats.reason or (_reason(floats, reasons, by_name) if is_ours else "the file leaves it in float"),
        )
        for floats in stored
        if floats.bytes >= _LEAST_BYTES
    ]
    return sorted(found, key=lambda constant: (-constant.bytes, constant.name))


def _reason(floats: StoredFloats, reasons: Mapping[str, str], units: Mapping[str, UnitFacts]) -> str:
    if floats.name in reasons:
        return reasons[floats.name]
    reader = units.get(floats.reader)
    if reader is None or (reader.weights and reader.mode is not Mode.FLOAT):
        return "it holds the scales or the bias of a layer"
    if reader.weights:
        return reader.reason
    if reader.kind == Kind.NORM:
        return "it is a norm's gain or bias, which takes in the channel scales of the next layers"
    return f"{reader.op} reads it in float: {reader.reason}"
