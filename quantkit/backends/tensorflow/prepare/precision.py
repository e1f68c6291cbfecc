"""Makes a model compute in float32 where it used another float type, as under a Keras mixed-precision policy."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from quantkit.backends.tensorflow.flow import Builder, Flow, Node, attribute, tf
from quantkit.backends.tensorflow.functions import read_node
from quantkit.backends.tensorflow.prepare.plumbing import drop_plumbing

HALVES = (tf.float16, tf.bfloat16)


def compute_in_float32(flow: Flow, dtypes: Collection[Any] = HALVES, *, keep_ports: bool = True) -> bool:
    """Retypes all that has one of `dtypes`, loops and branches too. Returns whether there was any, and it could."""
    codes = {dtype.as_datatype_enum for dtype in dtypes}
    functions = flow.reachable_functions(name for node in flow.nodes.values() for name in node.functions)
    typed = [node for node in flow.nodes.values() if _retyped(node.attrs, codes)]
    inner = [read_node(proto) for body in functions for proto in body.node_def if _retyped(proto.attr, codes)]
    if not (typed or inner) or any(map(_needs_its_type, (*typed, *inner))):
        return False
    ports = [node for node in typed if node.name in flow.roots] if keep_ports else []
    for node in typed:
        if node not in ports:
            _retype(node, codes)
    _cast_at_ports(flow, ports)
    for function in functions:
        flow.library[function.signature.name] = _retyped_function(function, codes)
    for node in typed:
        if node.op == "Cast" and node["SrcT"] == node["DstT"]:
            node.op, node.attrs = "Identity", {"T": node.attrs["DstT"]}
    flow.prune()
    drop_plumbing(flow)
    return True


def _needs_its_type(node: Node) -> bool:
    """A variable that is written keeps the type of its saved value, and a Bitcast reads the very bits."""
    return node.op in ("Bitcast", "DecodeRaw") or (node.stateful and not node.functions)


def _retyped(attrs: Mapping[str, Any], codes: Collection[int]) -> dict[str, Any]:
    """The attributes that name one of the types, with float32 in its place."""

    def swapped(code: int) -> Any:
        return tf.float32 if code in codes else tf.as_dtype(code)

    return {
        name: attribute(swapped(value.type) if value.type else list(map(swapped, value.list.type)))
        for name, value in attrs.items()
        if value.type in codes or any(code in codes for code in value.list.type)
    }


def _retype(node: Node, codes: Collection[int]) -> None:
    node.attrs |= _retyped(node.attrs, codes)
    if node.value is not None:
        limit = np.finfo(np.float32).max  # a float64 mask's sentinel stays finite
        values = node.value.astype(np.float64) if node.value.itemsize > 4 else node.value.astype(np.float32)
        node.value = np.where(np.isinf(values), values, np.clip(values, -limit, limit)).astype(np.float32)


def _cast_at_ports(flow: Flow, ports: list[Node]) -> None:
    casts = {node.name: Builder(flow, node.name).cast(node.name, tf.float32) for node in ports if not node.inputs}
    added = set(casts.values())
    for node in flow.nodes.values():
        if node.name not in added:
            node.inputs = [casts.get(tensor, tensor) for tensor in node.inputs]
    for node in ports:
        if node.inputs:
            node.inputs = [Builder(flow, node.name)("Cast", node.inputs[0], SrcT=tf.float32, DstT=node["T"])]


def _retyped_function(old: Any, codes: Collection[int]) -> Any:
    function = deepcopy(old)
    for slot in (*function.signature.input_arg, *function.signature.output_arg):
        if slot.type in codes:
            slot.type = tf.float32.as_datatype_enum
        if slot.type == tf.variant.as_datatype_enum:  # a list, whose old element type is also noted here
            slot.ClearField("handle_data")
            slot.ClearField("experimental_full_type")
    for proto in function.node_def:
        proto.ClearField("experimental_type")
        if _retyped(proto.attr, codes):
            node = read_node(deepcopy(proto))
            node.controls = []
            _retype(node, codes)
            proto.ClearField("attr")
            node.write(proto, [])
    return function
