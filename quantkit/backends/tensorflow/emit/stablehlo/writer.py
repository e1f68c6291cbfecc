"""Writes an emitted graph as a StableHLO module, with a public function for each signature."""

from collections.abc import Mapping
from dataclasses import replace

from quantkit.backends.tensorflow.emit.arithmetic import Kernels
from quantkit.backends.tensorflow.emit.quant_types import ELEMENT
from quantkit.backends.tensorflow.emit.stablehlo.lowering import RULES, SHAPE_INPUTS, Step, no_form
from quantkit.backends.tensorflow.emit.stablehlo.text import BATCH, ELEMENTS, Body, Value, is_open, quoted
from quantkit.backends.tensorflow.emit.stablehlo.windows import WINDOW_RULES
from quantkit.backends.tensorflow.emit.units import PORT_SCALE, PORT_ZERO_POINT, Emitted, emit_units
from quantkit.backends.tensorflow.flow import Flow, Node, node_of, tensor_name
from quantkit.backends.tensorflow.lift.units import Lifted
from quantkit.backends.tensorflow.program import Entry, Program
from quantkit.backends.tensorflow.shapes import Shapes, infer_shapes
from quantkit.model.graph import Shape
from quantkit.model.plan import Plan

_RULES = RULES | WINDOW_RULES


def check_writable(lifted: Lifted) -> None:
    """Refuses, before any calibration, the operators, shapes and state that have no form here."""
    program = lifted.program
    if program.variables or program.init:
        raise no_form("this model", "it has tables or variables that it writes to")
    once, twice = _shapes(program, BATCH), _shapes(program, 2 * BATCH)
    for entry in program.distinct_entries.values():
        for node, tensor in _needed(program.flow, entry):
            what = f"{node.op} {node.name!r}"
            dtype = program.flow.dtype(tensor).name
            if node.op not in (*_RULES, "Const", "Placeholder") or dtype not in ELEMENTS:
                raise no_form(what, f"quantkit has no rule for it on {dtype}")
            if not _only_batch_is_open(once[tensor], twice[tensor]):
                raise no_form(what, "its shape is not fixed, apart from the inputs' first axis")


def _only_batch_is_open(shape: Shape | None, at_double_batch: Shape | None) -> bool:
    if shape is None or None in shape:
        return False
    return at_double_batch == tuple(2 * size if size and is_open(size) else size for size in shape)


def write_module(lifted: Lifted, plan: Plan, kernels: Kernels, taps: list[str]) -> str:
    emitted = emit_units(replace(lifted, shapes=_shapes(lifted.program, BATCH)), plan, kernels, taps, fuse=False)
    program = emitted.program
    constants: dict[tuple[str, bytes], str] = {}
    shapes = _shapes(program, BATCH)
    names = list(program.distinct_entries)
    names += [name for name in program.entries if name not in names]
    functions = [_function(emitted, name, index, shapes, Body(constants=constants)) for index, name in enumerate(names)]
    # XlaCallModule asks for this attribute before it fills in open sizes.
    header = "module @quantkit attributes {jax.uses_shape_polymorphism = true} {"
    return "\n".join([header, *functions, *constants.values(), "}\n"])


def _shapes(program: Program, batch: int) -> Shapes:
    fed: dict[str, Shape | None] = {}
    for entry in program.entries.values():
        for name in entry.inputs.values():
            stated = program.flow.nodes[name]["shape"]
            sizes = [axis.size if axis.size >= 0 else None for axis in stated.dim]
            if sizes and sizes[0] is None:
                sizes[0] = batch
            fed[name] = None if stated.unknown_rank else tuple(sizes)
    return infer_shapes(program.flow, fed)


def _needed(flow: Flow, entry: Entry) -> list[tuple[Node, str]]:
    """The tensors to write, in running order. Control edges lead only to assertions here, which are left out."""
    ends = [*entry.inputs.values(), *entry.outputs.values()]
    nodes = flow.ancestry(ends)
    wanted = set(ends)
    sources = set(map(node_of, wanted))
    for node in reversed(nodes):
        if node.name in sources:
            read = [tensor for position, tensor in enumerate(node.inputs) if position != SHAPE_INPUTS.get(node.op)]
            wanted.update(read)
            sources.update(map(node_of, read))
    outputs = ((node, tensor_name(node.name, i)) for node in nodes for i in range(len(node.output_slots())))
    return [(node, tensor) for node, tensor in outputs if tensor in wanted]


class _Values(dict[str, Value]):
    """Constants are written when they are first read, since most only hold a setting."""

    def __init__(self, flow: Flow, body: Body) -> None:
        self._flow = flow
        self._body = body

    def __missing__(self, tensor: str) -> Value:
        node = self._flow.producer(tensor)
        assert node.value is not None
        return self._body.constant(node.value, node[ELEMENT])


def _function(emitted: Emitted, name: str, index: int, shapes: Shapes, body: Body) -> str:
    flow = emitted.program.flow
    entry = emitted.program.entries[name]
    values = _Values(flow, body)

    def described(tensor: str, label: str = "") -> Value:
        shape = tuple(size or 0 for size in shapes[tensor] or ())
        return Value(label, shape, flow.dtype(tensor).name, flow.producer(tensor)[ELEMENT])

    values |= {node: described(node, f"%arg{position}") for position, node in enumerate(entry.inputs.values())}
    body.batch = next((value for value in values.values() if any(map(is_open, value.shape))), None)
    for node, tensor in _needed(flow, entry):
        if tensor not in values and node.value is None:
            body.location = next(iter(emitted.units[node.group]), "") if node.group else node.name
            step = Step(body=body, flow=flow, node=node, tensor=tensor, result=described(tensor), values=values)
            values[tensor] = _RULES[node.op](step)
    arguments = ", ".join(
        f"{values[node].name}: {_port(flow, values, port, node)}" for port, node in entry.inputs.items()
    )
    results = ", ".join(_port(flow, values, port, node) for port, node in entry.outputs.items())
    returned = [values[node] for node in entry.outputs.values()]
    body.lines.append(f"return {', '.join(v.name for v in returned)} : {', '.join(v.type for v in returned)}")
    symbol = f"signature_{index}" if index else "main"
    head = f"  func.func @{symbol}({arguments}) -> ({results})"
    return "\n    ".join([f"{head} attributes {{quantkit.signature = {quoted(name)}}} {{", *body.lines]) + "\n  }"


def _port(flow: Flow, values: Mapping[str, Value], port: str, node: str) -> str:
    scale, zero_point = flow.nodes[node][PORT_SCALE], flow.nodes[node][PORT_ZERO_POINT]
    qparams = f", quantkit.scale = {scale:.9e} : f32, quantkit.zero_point = {zero_point} : i32" if scale else ""
    return f"{values[node].type} {{quantkit.name = {quoted(port)}{qparams}}}"
