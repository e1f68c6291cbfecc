"""Optional inputs, which ONNX spells as an input with an initializer of the same name."""

import onnx_ir as ir

_FIRST_IR_VERSION = 4  # before it, every initializer had to be listed as an input
_DEFAULT = "default"


def _overridable(model: ir.Model) -> list[ir.Value]:
    if model.ir_version < _FIRST_IR_VERSION:
        return []
    return [value for value in model.graph.inputs if value.is_initializer()]


def optional_inputs(model: ir.Model) -> list[ir.Value]:
    """None of a model that lists most of its weights as inputs: old exporters did, and no caller feeds those."""
    listed = _overridable(model)
    if not listed:
        return []
    held = [value.const_value for value in model.graph.initializers.values()]
    for node in model.graph.all_nodes():
        held += [each.value for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]
    listed_size = sum(value.const_value.size for value in listed if value.const_value is not None)
    return listed if 2 * listed_size <= sum(tensor.size for tensor in held if tensor is not None) else []


def about_defaults(source: ir.Model) -> list[str]:
    """The report's note on the inputs that a caller of the source could leave out."""
    listed = _overridable(source)
    if not listed:
        return []
    if not optional_inputs(source):
        return [f"The model lists its weights as inputs, {len(listed)} in all. They are constants in the result."]
    names = ", ".join(repr(value.name) for value in listed)
    return [
        f"The inputs {names} stay optional. A sample without them was run with their defaults,"
        " so put the other values that you use into the samples."
    ]


def set_defaults_aside(model: ir.Model) -> None:
    """Optional inputs become plain ones, which no rewrite takes for constants. Listed weights stop being inputs."""
    graph = model.graph
    for value in optional_inputs(model):
        value.meta[_DEFAULT] = value.const_value
        graph.initializers.pop(value.name or "").const_value = None
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]


def has_default(value: ir.Value | None) -> bool:
    return value is not None and _DEFAULT in value.meta


def with_defaults(model: ir.Model) -> ir.Model:
    """The model as it must be run or saved, with the defaults that were set aside."""
    if not any(map(has_default, model.graph.inputs)):
        return model
    model = model.clone()
    for value in filter(has_default, model.graph.inputs):
        value.const_value = value.meta[_DEFAULT]
        model.graph.register_initializer(value)
    return model
