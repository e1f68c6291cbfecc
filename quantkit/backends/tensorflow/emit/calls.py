"""Turns each group of emitted nodes into a named function, and hands runs of them to XLA."""

from collections import defaultdict
from collections.abc import Collection

from quantkit.backends.tensorflow import ops
from quantkit.backends.tensorflow.emit.units import Emitted
from quantkit.backends.tensorflow.flow import Flow, Node, node_of
from quantkit.backends.tensorflow.functions import MUST_COMPILE, merge_equal_constants, outline
from quantkit.backends.tensorflow.program import Program

UNITS = "_quantkit_units"
# Float operators that XLA merges into the loops around the integer kernels, and the arithmetic of shapes.
_FUSIBLE = frozenset({*ops.KINDS, "Shape", "Pack", "Prod", "GatherV2", "Cast", "SelectV2"}) - {"ResizeBilinear"}


def as_functions(emitted: Emitted, *, compiled: bool, merged: bool) -> Program:
    """`merged`: XLA compiles each unbroken run of integer units as a whole, not each unit alone."""
    flow = emitted.program.flow
    merge_equal_constants(flow)
    groups = defaultdict(list)
    for node in flow.nodes.values():
        if node.group:
            groups[node.group].append(node)
    attrs: dict[str, dict[str, object]] = {group: {UNITS: emitted.units[group]} for group in groups}
    calls = outline(flow, groups, attrs)
    if compiled:
        integer = {call.name for group, call in zip(groups, calls, strict=True) if group in emitted.integer_groups}
        runs = _runs(emitted.program, integer) if merged else [[flow.nodes[name]] for name in sorted(integer)]
        regions = {f"compiled_{index}": run for index, run in enumerate(runs)}
        outline(flow, regions, {name: {MUST_COMPILE: True} for name in regions})
    return emitted.program


def _runs(program: Program, integer: Collection[str]) -> list[list[Node]]:
    """Nodes of one run serve the same signatures, and have left XLA equally often. So no run waits for itself."""
    flow = program.flow
    served = defaultdict(list)
    for name, entry in program.distinct_entries.items():
        for node in flow.ancestry(entry.outputs.values()):
            served[node.name].append(name)
    members = _members(flow, integer)
    exits: dict[str, int] = {}
    runs = defaultdict(list)
    for node in flow.nodes.values():
        inside = node.name in members
        counts = [0]
        for source in node.sources:
            leaves_xla = source in members and not inside
            counts.append(exits.get(source, 0) + (1 if leaves_xla else 0))
        exits[node.name] = max(counts)
        if inside:
            runs[exits[node.name], *served[node.name]].append(node)
    return list(runs.values())


def _members(flow: Flow, integer: Collection[str]) -> set[str]:
    """XLA compiles anew for each value of an integer operand, so those must be constants or come from shapes."""
    members = set(integer)
    static: set[str] = set()  # nodes whose values XLA knows as it compiles
    excluded = ops.guarded_nodes(flow) | set(flow.roots)
    awaited = {name for node in flow.nodes.values() for name in node.controls}
    for node in flow.nodes.values():
        if node.value is not None or node.op == "Shape" or (node.op in _FUSIBLE and static.issuperset(node.sources)):
            static.add(node.name)
        if node.op in _FUSIBLE and node.name not in excluded and node.name not in awaited:
            known = all(node_of(name) in static or flow.dtype(name).is_floating for name in node.inputs)
            if (known or node.op == "Shape") and any(source in members for source in node.sources):
                members.add(node.name)
    return members
