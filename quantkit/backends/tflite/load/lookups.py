"""Brings TensorFlow's table lookups, as in StringLookup and IntegerLookup, into forms that TFLite runs."""

import numpy as np

from quantkit.backends.tensorflow.flow import Builder, Flow, Node, ints, tf
from quantkit.model.arithmetic import Array

FIND = "LookupTableFindV2"
_FILL = ("LookupTableImportV2", "InitializeTableV2")


def respell_lookups(flow: Flow) -> None:
    users: dict[str, list[Node]] = {node.name: [] for node in flow.nodes.values() if node.op == "HashTableV2"}
    for node in flow.nodes.values():
        if node.inputs and node.inputs[0] in users:
            users[node.inputs[0]].append(node)
    for nodes in users.values():
        finds = [node for node in nodes if node.op == FIND]
        others = [node for node in nodes if node.op != FIND]
        contents = _numbers(flow, others[0]) if len(others) == 1 else None
        for find in finds:
            result = _searched(flow, find, *contents) if contents else _with_rank(flow, find)
            find.op, find.inputs, find.attrs = "Identity", [result], {"T": find.attrs["Tout"]}
        if contents:
            others[0].op, others[0].inputs, others[0].attrs = "NoOp", [], {}
    flow.prune()


def _numbers(flow: Flow, fill: Node) -> tuple[Array, Array] | None:
    """The keys and values of a table from numbers to numbers. TFLite's tables have strings on one side."""
    if fill.op not in _FILL:
        return None
    keys, values = map(flow.value, fill.inputs[1:])
    return None if keys is None or values is None or not keys.size else (keys, values)


def _with_rank(flow: Flow, find: Node) -> str:
    """The converter loses the shape of what is found. It then refuses later layers, or LiteRT sizes them wrongly."""
    build = Builder(flow, find.name)
    return build("Reshape", flow.add(find.copy()), build("Shape", find.inputs[1]))


def _searched(flow: Flow, find: Node, keys: Array, values: Array) -> str:
    """A binary search for the last key that is not above the one wanted."""
    build = Builder(flow, find.name)
    _, wanted, default = find.inputs
    order = np.argsort(keys, kind="stable")
    sorted_keys = build.constant(keys[order], "keys")
    place = build("ZerosLike", build.cast(wanted, tf.int32))
    for power in reversed(range((keys.size - 1).bit_length())):
        further = build("Minimum", build("AddV2", place, ints(2**power)), ints(keys.size - 1))
        is_reached = build("LessEqual", build("GatherV2", sorted_keys, further, ints(0)), wanted)
        place = build("SelectV2", is_reached, further, place)
    is_found = build("Equal", build("GatherV2", sorted_keys, place, ints(0)), wanted)
    return build("SelectV2", is_found, build("GatherV2", values[order], place, ints(0)), default)
