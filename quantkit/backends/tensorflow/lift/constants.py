"""Shows the large float constants that are no layer's weights as units of their own, whichever operator reads them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quantkit.backends.constants import LEAST_VALUES, Loose, Need, constant_units
from quantkit.backends.tensorflow import ops
from quantkit.backends.tensorflow.flow import Flow, Node
from quantkit.model.graph import Kind, Unit

_PASSING = frozenset({"Abs", "Neg", "ConcatV2", "Pad", "Identity", "Enter", "Switch", "GatherV2", "GatherNd", "Tile"})
# By operator: what it needs, and of which operands. None stands for all.
_NEEDS: Mapping[str, tuple[Need, tuple[int, ...] | None]] = {
    **dict.fromkeys(("Equal", "NotEqual", "Floor", "Ceil", "Round", "Rint", "FloorDiv"), (Need.EXACT, None)),
    **dict.fromkeys(("FloorMod", "Cast", "Bitcast", "Bucketize", "Unique", "OneHot"), (Need.EXACT, None)),
    **dict.fromkeys(("LowerBound", "UpperBound", "CropAndResize", "CombinedNonMaxSuppression"), (Need.EXACT, None)),
    **dict.fromkeys((f"NonMaxSuppressionV{version}" for version in range(2, 6)), (Need.EXACT, None)),
    **dict.fromkeys(("Log", "Sqrt", "Rsqrt", "Reciprocal"), (Need.RELATIVE, None)),
    **dict.fromkeys(("RealDiv", "DivNoNan"), (Need.RELATIVE, (1,))),
    "FusedBatchNormV3": (Need.RELATIVE, (4,)),
    **dict.fromkeys(("Sin", "Cos", "Tan", "Exp"), (Need.ABSOLUTE, None)),
}

Readers = Mapping[str, Sequence[Node]]


def lift_constants(
    flow: Flow, readers: Readers, owners: Mapping[str, Unit], init: str | None
) -> tuple[dict[Unit, tuple[Node, list[Node]]], dict[str, str]]:
    """Each unit with its constant and the nodes that read it so, and why each other constant stays float.

    `owners` gives the unit of each node. What the `init` node needs, such as a table's values, is left alone.
    """
    at_start = {node.name for node in flow.ancestry([init] if init else [])}
    loose: dict[Loose, tuple[Node, list[Node]]] = {}
    for node in flow.nodes.values():
        values = node.value
        if values is None or values.dtype != np.float32 or values.size < LEAST_VALUES or node.controls:
            continue
        nodes = [each for each in readers.get(node.name, ()) if each.name in owners and not owners[each.name].weights]
        if nodes and node.name not in at_start:
            constant = Loose(
                name=node.name,
                values=values,
                read_by=[owners[each.name].name for each in nodes],
                needs=list(_needs(node, readers)),
                one_scale=any(each.op == "GatherV2" for each in nodes),  # so that only what it picks is decoded
            )
            loose[constant] = node, list(dict.fromkeys(nodes))
    all_values = sum(node.value.size for node in flow.nodes.values() if node.value is not None)
    found, reasons = constant_units(list(loose), all_values, {unit.name for unit in owners.values()})
    return {unit: loose[constant] for constant, unit in found.items()}, reasons


def _needs(constant: Node, readers: Readers) -> Iterator[tuple[str, Need]]:
    pending, seen = [constant.name], {constant.name}
    while pending:
        tensor = pending.pop()
        for node in readers.get(tensor, ()):
            own = {place for place, name in enumerate(node.inputs) if name == tensor}
            if node.op == "Pow":
                yield node.op, Need.ABSOLUTE if 1 in own else Need.RELATIVE
            elif node.op in _NEEDS:
                need, places = _NEEDS[node.op]
                if places is None or own.intersection(places):
                    yield node.op, need
            elif (node.op in _PASSING or ops.KINDS.get(node.op) is Kind.MOVE) and node.name not in seen:
                seen.add(node.name)
                pending.append(node.name)
