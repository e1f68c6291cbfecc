"""Moves nodes out of FunctionDefs and into them."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from quantkit.backends.tensorflow.flow import Flow, Node, attribute, node_of, output_index, tensor_name, tf
from quantkit.errors import ModelError

MAX_NODES = 1_000_000
MAX_CALL_DEPTH = 200
MAX_GRAPH_BYTES = 2**31 - 1  # of a protocol buffer
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
MUST_COMPILE = "_XlaMustCompile"
_LARGEST_INNER_CONSTANT = 16384  # bytes; larger ones are arguments
_LARGEST_COPIED_CONSTANT = 128  # and so are these if others read them too: a copy would take more than an argument
_PLACEMENT = ("_class", "_has_manual_control_dependencies")


def read_node(proto: Any) -> Node:
    node = Node(
        name=proto.name,
        op=proto.op,
        inputs=[name.removesuffix(":0") for name in proto.input if not name.startswith("^")],
        controls=[name[1:] for name in proto.input if name.startswith("^")],
        attrs={name: value for name, value in proto.attr.items() if name not in _PLACEMENT},
    )
    if node.op == "Const" and is_numeric(node["dtype"]):
        tensor = node.attrs.pop("value").tensor
        if math.prod(axis.size for axis in tensor.tensor_shape.dim) * node["dtype"].size > MAX_GRAPH_BYTES:
            raise ModelError(f"The constant {node.name!r} claims over 2 GB, more than a graph holds. Export it again.")
        node.value = tf.make_ndarray(tensor)
    return node


def is_numeric(dtype: Any) -> bool:
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool)


def inline_calls(flow: Flow) -> None:
    """Replaces each call by the function's body. Nodes keep the names that they have there, numbered if taken."""
    pending = [(node, 0) for node in reversed(flow.nodes.values())]
    while pending:
        call, depth = pending.pop()
        name = call["f"].name if call.op in CALLS else call.op
        if name not in flow.library:
            continue
        if depth > MAX_CALL_DEPTH or len(flow.nodes) > MAX_NODES:
            raise ModelError(
                f"The model's functions nest over {MAX_CALL_DEPTH} deep or unfold to over {MAX_NODES:,} operators. "
                "Export it without recursion."
            )
        pending += [(node, depth + 1) for node in reversed(_inline(flow, call, flow.library[name]))]


def _inline(flow: Flow, call: Node, function: Any) -> list[Node]:
    """The call becomes an IdentityN of the results, so its readers need no change."""
    body = {proto.name: read_node(proto) for proto in function.node_def}
    for node in body.values():
        if node.op in flow.library:
            signature = flow.library[node.op].signature
            node.attrs = _call_attrs(node.op, signature.input_arg, signature.output_arg)
            node.op = "StatefulPartitionedCall"
        flow.add(node)
    arguments = dict(zip((argument.name for argument in function.signature.input_arg), call.inputs, strict=True))
    direct = {proto.name: proto.op for proto in function.node_def if proto.op in flow.library}

    def outer(inner: str) -> str:
        if inner in arguments:
            return arguments[inner]
        name, slot, *position = inner.split(":")
        if name in direct:
            slots = [f"{argument.name}:0" for argument in flow.library[direct[name]].signature.output_arg]
        else:
            slots = [slot for slot, _ in body[name].output_slots()]
        return tensor_name(body[name].name, slots.index(f"{slot}:{position[0] if position else 0}"))

    for node in body.values():
        node.inputs = [outer(inner) for inner in node.inputs]
        node.controls = [body[name].name if name in body else node_of(arguments[name]) for name in node.controls]
        if node.stateful:  # the others compute the same whenever they run
            node.controls += call.controls
    results = function.signature.output_arg
    call.op = "IdentityN" if results else "NoOp"
    call.inputs = [outer(function.ret[result.name]) for result in results]
    call.attrs = {"T": attribute([tf.as_dtype(result.type) for result in results])} if results else {}
    call.controls += [body[name].name for name in sorted(function.control_ret.values())]
    return list(body.values())


def _call_attrs(name: str, arguments: Sequence[Any], results: Sequence[Any]) -> dict[str, Any]:
    return {
        "f": tf.compat.v1.AttrValue(func={"name": name}),
        "Tin": attribute([tf.as_dtype(argument.type) for argument in arguments]),
        "Tout": attribute([tf.as_dtype(result.type) for result in results]),
    }


def merge_equal_constants(flow: Flow) -> None:
    """Those that are large enough to be worth sharing."""
    first: dict[tuple[object, ...], str] = {}
    moved = {}
    for node in flow.nodes.values():
        if node.value is not None and not _is_setting(node) and not node.controls:
            content = hashlib.sha256(node.value.tobytes()).digest()
            moved[node.name] = first.setdefault((node.value.dtype, node.value.shape, content), node.name)
    flow.redirect(moved)
    flow.prune()


def outline(flow: Flow, groups: Mapping[str, Sequence[Node]], attrs: Mapping[str, Mapping[str, object]]) -> list[Node]:
    """Moves each group of nodes into a function, and returns the calls. `attrs` go on the calls."""
    home = {node.name: label for label, members in groups.items() for node in members}
    leaving = {
        tensor
        for node in flow.nodes.values()
        for tensor in node.inputs
        if home.get(node_of(tensor)) != home.get(node.name)
    }
    readers: dict[str, set[str | None]] = defaultdict(set)
    for node in flow.nodes.values():
        for tensor in node.inputs:
            readers[tensor].add(home.get(node.name))
    shared = {tensor for tensor, homes in readers.items() if len(homes) > 1}
    calls = []
    moved: dict[str, str] = {}
    for label, members in groups.items():
        outputs = (tensor_name(node.name, index) for node in members for index in range(len(node.output_slots())))
        results = [tensor for tensor in outputs if tensor in leaving]
        function, arguments = _function(flow, members, results, shared)
        name = "quantkit_" + re.sub(r"\W", "_", label, flags=re.ASCII)
        while name in flow.library:
            name = f"{name}_{len(flow.library)}"
        function.signature.name = name
        flow.library[name] = function
        call = Node(name=node_name(label), op="PartitionedCall", inputs=arguments)
        call.attrs = _call_attrs(name, function.signature.input_arg, function.signature.output_arg)
        call.set(**attrs[label])
        if MUST_COMPILE in call.attrs:
            function.attr[MUST_COMPILE].CopyFrom(call.attrs[MUST_COMPILE])
        flow.add(call)
        calls.append(call)
        moved |= {tensor: tensor_name(call.name, index) for index, tensor in enumerate(results)}
    flow.redirect(moved)
    flow.prune()
    return calls


def node_name(text: str) -> str:
    """The nearest name that a node may have."""
    return re.sub(r"^[^A-Za-z0-9]+", "", re.sub(r"[^\w./-]", "_", text, flags=re.ASCII)) or "tensor"


def _is_setting(node: Node) -> bool:
    return node.value is not None and node.value.nbytes <= _LARGEST_COPIED_CONSTANT


def _function(
    flow: Flow, members: Collection[Node], results: Sequence[str], shared: Collection[str]
) -> tuple[Any, list[str]]:
    inside = {node.name: node for node in members}
    read = dict.fromkeys(tensor for node in members for tensor in node.inputs if node_of(tensor) not in inside)
    arguments: dict[str, str] = {}
    for tensor in read:
        value = flow.value(tensor)
        largest = _LARGEST_COPIED_CONSTANT if tensor in shared else _LARGEST_INNER_CONSTANT
        if value is not None and value.nbytes <= largest:
            inside[tensor] = Node.constant(tensor, value)
        else:
            arguments[tensor] = f"quantkit_input_{len(arguments)}"

    # The function's name tells the unit, so what an emitter made needs no scope, which would outweigh small weights.
    names = {
        name: f"{node.op.lstrip('_')}.{index}" if node.group or _is_setting(node) else name
        for index, (name, node) in enumerate(inside.items())
    }

    def inner(tensor: str) -> str:
        if tensor in arguments:
            return arguments[tensor]
        return f"{names[node_of(tensor)]}:{flow.producer(tensor).output_slots()[output_index(tensor)][0]}"

    function = tf.compat.v1.GraphDef().library.function.add()
    for tensor, name in arguments.items():
        function.signature.input_arg.add(name=name, type=flow.dtype(tensor).as_datatype_enum)
    for node in inside.values():
        replace(node, name=names[node.name]).write(function.node_def.add(), [inner(tensor) for tensor in node.inputs])
    for index, tensor in enumerate(results):
        result = function.signature.output_arg.add(name=f"output_{index}", type=flow.dtype(tensor).as_datatype_enum)
        function.ret[result.name] = inner(tensor)
    return function, list(arguments)
