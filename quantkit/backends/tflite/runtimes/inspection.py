"""Reads from a file, and from the runtime that has loaded it, how each unit runs."""

from collections.abc import Collection, Mapping, Sequence

from quantkit.backends.tflite.lift.edges import EDGE_OPS, find_edges
from quantkit.backends.tflite.ops import ROWS
from quantkit.backends.tflite.program import Body, Node, Program, Value
from quantkit.model.backend import Execution, StoredFloats
from quantkit.model.graph import Graph, Kind, Mode, Unit

_EPILOGUES = ("QUANTIZE", "DEQUANTIZE", "MUL", "RESHAPE")  # conversions, channel scales and a folded width


def executions(
    program: Program, graph: Graph, partitions: Sequence[tuple[Collection[int], Collection[int]]]
) -> dict[str, Execution]:
    producers = {value: node for body in program.bodies for value, node in body.producers().items()}
    values = {value.name: value for body in program.bodies for value in body.values()}
    # The runtime shows its partitions for the first subgraph only.
    engines = dict.fromkeys(program.bodies[0].nodes, " (builtin)")
    engines |= dict.fromkeys(_delegated(program.bodies[0], partitions), " (XNNPACK)")
    carried = {edge.name: edge for edge in find_edges(program)}
    dequantized = {value for node in program.nodes() if node.op == "DEQUANTIZE" for value in node.operands}
    found = {}
    for unit in graph.units:
        if unit.kind is Kind.CONSTANT:
            stored = values.get(unit.weights.source or unit.name) if unit.weights else None
            if stored:
                mode = Mode.WEIGHT_ONLY if stored.floats is None else Mode.FLOAT
                found[unit.name] = Execution(mode=mode, kernel=unit.op)
            continue
        output = unit.outputs[0] if unit.outputs else unit.name
        edge = carried.get(unit.name) or carried.get(output)
        if unit.kind is Kind.STATE and edge:
            is_integer = any(value.qparams for value in edge.values)
            found[unit.name] = Execution(mode=Mode.STATIC if is_integer else Mode.FLOAT, kernel=unit.op)
            continue
        node = _kernel(unit, values.get(output), producers)
        if node:
            kernel = (node.custom or node.op) + engines.get(node, "")
            found[unit.name] = Execution(mode=_mode(unit, node, producers, dequantized), kernel=kernel)
    return found


def stored_floats(program: Program, graph: Graph) -> list[StoredFloats]:
    producers = {value: node for body in program.bodies for value, node in body.producers().items()}
    values = {value.name: value for body in program.bodies for value in body.values()}
    kernels = {_kernel(unit, values.get(unit.outputs[0]), producers): unit for unit in graph.units if unit.outputs}
    found: dict[object, StoredFloats] = {}  # by buffer, which tensors may share
    for node in program.nodes():
        reader = kernels[node].name if node in kernels else ""
        for value in node.operands:
            writer = producers.get(value)
            stored = writer.operands[0] if writer and writer.op == "DEQUANTIZE" else value  # from 16 bits
            if stored.data is not None and "FLOAT" in stored.type and node.op != "DEQUANTIZE":
                floats = StoredFloats(name=stored.name, bytes=stored.data.nbytes, reader=reader)
                found.setdefault(stored.native.buffer if stored.native else stored, floats)
    return list(found.values())


def _delegated(body: Body, partitions: Sequence[tuple[Collection[int], Collection[int]]]) -> set[Node]:
    producers = {value.native.index: node for value, node in body.producers().items()}
    taken: set[Node] = set()
    for inputs, outputs in partitions:
        border = set(inputs)
        pending = list(outputs)
        while pending:
            index = pending.pop()
            if index not in border and index in producers and producers[index] not in taken:
                taken.add(producers[index])
                pending += (value.native.index for value in producers[index].operands)
    return taken


def _kernel(unit: Unit, value: Value | None, producers: Mapping[Value, Node]) -> Node | None:
    """The node that computes the unit."""
    while value and value in producers:
        node = producers[value]
        if node.op == unit.op or node.op not in _EPILOGUES or not node.operands:
            return node if unit.kind is not Kind.STATE or node.op in EDGE_OPS else None
        value = node.operands[0]
    return None


def _mode(unit: Unit, node: Node, producers: Mapping[Value, Node], dequantized: Collection[Value]) -> Mode:
    if unit.kind is Kind.EMBEDDING:
        table = node.input(1 if node.op == "EMBEDDING_LOOKUP" else 0)
        if not table or not table.scales:
            return Mode.FLOAT
        return Mode.WEIGHT_ONLY if node.outputs[0].is_float or node.outputs[0] in dequantized else Mode.STATIC
    if any(value.qparams for value in (*node.operands, *node.outputs) if value.data is None):
        return Mode.STATIC
    if any(value.scales or value.parts for value in node.operands):
        return Mode.DYNAMIC
    row = ROWS.get(node.op)
    for weights in map(node.input, row.layout.weights if row and row.layout else ()):
        writer = producers.get(weights) if weights else None
        if writer and writer.op == "DEQUANTIZE" and writer.operands[0].scales and writer.operands[0].data is not None:
            return Mode.WEIGHT_ONLY
    return Mode.FLOAT
