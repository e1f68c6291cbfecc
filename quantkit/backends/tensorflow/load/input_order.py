"""Finds the order in which a SavedModel's function takes its inputs. Its signatures only have them by name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from quantkit.backends.tensorflow.library import require
from quantkit.model.signature import Signature


def with_order(signature: Signature, order: Sequence[str]) -> Signature:
    """An empty `order` says that the model states none."""
    places = {name: place for place, name in enumerate(order)}
    return replace(signature, inputs=tuple(replace(port, place=places.get(port.name)) for port in signature.inputs))


def saved_order(meta: Any, signature: str) -> list[str]:
    """A signature only wraps the function that was exported, so the arguments of that call give the order."""
    objects = meta.object_graph_def
    wrapper = _child(objects, _child(objects, objects.nodes[0] if objects.nodes else None, "signatures"), signature)
    if wrapper is None:
        return []
    saved = wrapper.bare_concrete_function
    functions = {function.signature.name: function for function in meta.graph_def.library.function}
    if saved.concrete_function_name not in functions:
        return []
    body = functions[saved.concrete_function_name]
    names = dict(zip((argument.name for argument in body.signature.input_arg), saved.argument_keywords, strict=False))
    for node in body.node_def:
        order = [names[source] for source in node.input if source in names]
        if node.op.endswith("PartitionedCall") and sorted(order) == sorted(names.values()):
            called = node.attr["f"].func.name
            if called not in objects.concrete_functions:  # a dict's values would be passed by their sorted keys
                return [] if order == sorted(order) else order
            structure = objects.concrete_functions[called].canonicalized_input_signature
            coder = require("tensorflow.python.saved_model.nested_structure_coder")
            return order if is_positional(coder.decode_proto(structure)) else []
    return []


def is_positional(structure: object) -> bool:
    """Whether no dict in a function's arguments holds several tensors."""
    if isinstance(structure, Mapping):
        return sum(hasattr(leaf, "shape") for leaf in require().nest.flatten(structure)) < 2
    return not isinstance(structure, tuple | list) or all(map(is_positional, structure))


def _child(objects: Any, parent: Any, name: str) -> Any:
    children = () if parent is None else parent.children
    found = next((child.node_id for child in children if child.local_name == name), None)
    return objects.nodes[found] if found is not None and 0 <= found < len(objects.nodes) else None
