"""Reads a frozen GraphDef as a function, between the inputs and outputs that it has or that the user names."""

from collections.abc import Sequence
from typing import Any

from quantkit.backends.tensorflow.library import require
from quantkit.errors import ModelError, did_you_mean

_NEVER_OUTPUTS = frozenset({"Const", "NoOp", "Placeholder", "PlaceholderWithDefault", "Assert", "SaveV2", "RestoreV2"})
_VARIABLES = frozenset({"Variable", "VariableV2", "VarHandleOp"})


def frozen_function(graph_def: Any, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[Any, list[str], list[str]]:
    """The function of positional inputs, with the names of its inputs and outputs."""
    tf = require()
    if not graph_def.node:
        raise ModelError("The frozen graph holds no operators. Export it again.")
    whole = tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(graph_def, name=""), [])
    fetches = [_tensor(whole.graph, name) for name in outputs] or _loose_ends(whole.graph)
    feeds = [_tensor(whole.graph, name) for name in inputs]
    needed = _operators_between(feeds, fetches)
    variables = [op.name for op in needed if op.type in _VARIABLES]
    if variables:
        raise ModelError(f"The graph is not frozen: {variables[0]!r} is a variable. Pass its SavedModel instead.")
    unfed = [op.outputs[0] for op in needed if op.type == "Placeholder"]
    if feeds and unfed:
        raise ModelError(f"The outputs also depend on {unfed[0].op.name!r}. Add it to the inputs.")
    feeds = feeds or unfed
    if not feeds or not fetches:
        raise ModelError(
            "Cannot find the graph's inputs and outputs. Name them: quantkit.load(path, inputs=, outputs=)."
        )
    input_names = [tensor.name.removesuffix(":0") for tensor in feeds]
    output_names = [tensor.name.removesuffix(":0") for tensor in fetches]
    return whole.prune(feeds, dict(zip(output_names, fetches, strict=True))), input_names, output_names


def _tensor(graph: Any, name: str) -> Any:
    try:
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    except (KeyError, ValueError) as error:
        hint = did_you_mean(name, (op.name for op in graph.get_operations()))
        raise ModelError(f"The graph has no tensor {name!r}.{hint}") from error


def _loose_ends(graph: Any) -> list[Any]:
    """What nothing reads, if it depends on an input."""
    operators = graph.get_operations()
    read = {source for op in operators for source in (*(tensor.op for tensor in op.inputs), *op.control_inputs)}
    fed = {op for op in operators if op.type == "Placeholder"}
    for op in operators:  # the importer creates them in running order
        if any(tensor.op in fed for tensor in op.inputs):
            fed.add(op)
    ends = [op for op in operators if op in fed and op not in read and op.type not in _NEVER_OUTPUTS]
    return [tensor for op in ends for tensor in (op.outputs[:1] if "BatchNorm" in op.type else op.outputs)]


def _operators_between(feeds: Sequence[Any], fetches: Sequence[Any]) -> list[Any]:
    cut = {tensor.name for tensor in feeds}
    found = set()
    pending = [tensor.op for tensor in fetches if tensor.name not in cut]
    while pending:
        op = pending.pop()
        if op not in found:
            found.add(op)
            pending += [tensor.op for tensor in op.inputs if tensor.name not in cut] + op.control_inputs
    return [op for op in fetches[0].graph.get_operations() if op in found] if fetches else []
