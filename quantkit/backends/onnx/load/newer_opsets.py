"""Reads a model of a later opset as one of the last in which ONNX Runtime quantizes.

Most later versions of an operator only add types. The others are written out as local functions.
"""

import onnx
import onnx_ir as ir

from quantkit.backends.onnx.prepare.inference import annotated

NEWEST_OPSET = 27  # ONNX Runtime has no QuantizeLinear kernel at 28, and loads nothing later
_DOMAIN = "quantkit.older"

# ONNX has no function for a float Mod or a signed BitShift. That for Celu needs a kernel that the runtime lacks.
_FLOORED_MOD = """Mod (a, b) => (c) {
    rest = Mod <fmod = 1> (a, b)
    nought = Constant <value_float = 0.0> ()
    zero = CastLike (nought, a)
    rest_is_negative = Less (rest, zero)
    b_is_negative = Less (b, zero)
    signs_differ = Xor (rest_is_negative, b_is_negative)
    wrapped = Add (rest, b)
    signed = Where (signs_differ, wrapped, rest)
    divides = Equal (rest, zero)
    c = Where (divides, rest, signed)
}"""
_CELU = """Celu <alpha: float = 1.0> (x) => (y) {
    float_alpha = Constant <value_float: float = @alpha> ()
    float_one = Constant <value_float = 1.0> ()
    scale = CastLike (float_alpha, x)
    one = CastLike (float_one, x)
    positive = Relu (x)
    negative = Sub (x, positive)
    scaled = Div (negative, scale)
    grown = Exp (scaled)
    less_one = Sub (grown, one)
    tail = Mul (less_one, scale)
    y = Add (positive, tail)
}"""
# A count that is negative or too large shifts every bit out.
_SIGNED_SHIFT = """BitShift (x, y) => (z) {{
    zero = Constant <value_int = 0> ()
    most = Constant <value_int = 63> ()
    wide = Cast <to = 7> (x)
    count = Cast <to = 7> (y)
    capped = Clip (count, zero, most)
    is_negative = Less (wide, zero)
    sign = Cast <to = 7> (is_negative)
    shifted_in = Constant <value_int = {negative_fill}> ()
    fill = Mul (sign, shifted_in)
    bits = BitwiseXor (wide, fill)
    unsigned_bits = Cast <to = 13> (bits)
    unsigned_count = Cast <to = 13> (capped)
    unsigned = BitShift <direction = "{direction}"> (unsigned_bits, unsigned_count)
    shifted = Cast <to = 7> (unsigned)
    fits = Equal (count, capped)
    kept = Where (fits, shifted, zero)
    filled = BitwiseXor (kept, fill)
    z = CastLike (filled, x)
}}"""


def lower_opset(model: ir.Model) -> None:
    source = model.opset_imports.get("", 0)
    if source > NEWEST_OPSET:
        for node, typed in zip(list(model.graph.all_nodes()), annotated(model).graph.all_nodes(), strict=True):
            function = _older_form(typed, source) if node.domain == "" else None
            if function:
                _call(model, node, function)
    for scope in (model.graph, *(function.graph for function in model.functions.values())):
        if scope.opset_imports.get("", 0) > NEWEST_OPSET:
            scope.opset_imports[""] = NEWEST_OPSET


def _older_form(node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    schema = onnx.defs.get_schema(node.op_type, opset) if onnx.defs.has(node.op_type, opset) else None
    if schema is None or schema.since_version <= NEWEST_OPSET:
        return None
    dtype = node.inputs[0].dtype if node.inputs and node.inputs[0] else None
    if node.op_type == "Mod":
        is_floored = not node.attributes.get_int("fmod") and not (dtype and dtype.is_integer())
        return _parsed(_FLOORED_MOD) if is_floored else None
    if node.op_type == "BitShift" and dtype and dtype.is_signed():
        is_right = node.attributes.get_string("direction") == "RIGHT"
        direction, negative_fill = ("RIGHT", -1) if is_right else ("LEFT", 0)
        return _parsed(_SIGNED_SHIFT.format(direction=direction, negative_fill=negative_fill))
    if node.op_type == "Celu":
        return None if dtype == ir.DataType.FLOAT else _parsed(_CELU)
    if onnx.defs.has(node.op_type, NEWEST_OPSET):
        older = onnx.defs.get_schema(node.op_type, NEWEST_OPSET)
        if node.attributes.keys() <= older.attributes.keys():
            return None
    return _standard_function(node, schema)


def _parsed(text: str) -> onnx.FunctionProto:
    return onnx.parser.parse_function(f'<domain: "{_DOMAIN}", opset_import: ["": {NEWEST_OPSET}]> {text}')


def _standard_function(node: ir.Node, schema: onnx.defs.OpSchema) -> onnx.FunctionProto | None:
    """ONNX's own definition of the operator in smaller ones, where it has one."""
    if schema.has_function:  # type: ignore[attr-defined]
        function: onnx.FunctionProto = schema.function_body
    elif schema.has_context_dependent_function and all(value.type for value in node.inputs if value):  # type: ignore[attr-defined]
        types = [ir.serde.serialize_value(value).type if value else onnx.TypeProto() for value in node.inputs]
        function = onnx.FunctionProto.FromString(
            schema.get_context_dependent_function(  # type: ignore[attr-defined]
                ir.serde.serialize_node(node).SerializeToString(), [kind.SerializeToString() for kind in types]
            )
        )
    else:
        return None
    defaults = [formal.default_value for formal in schema.attributes.values() if formal.default_value.name]
    function.attribute_proto.extend(defaults)
    function.attribute[:] = [name for name in function.attribute if all(each.name != name for each in defaults)]
    return function if function.node else None


def _call(model: ir.Model, node: ir.Node, proto: onnx.FunctionProto) -> None:
    proto.domain, proto.name = _DOMAIN, f"{node.op_type}{len(model.functions)}"
    function = ir.serde.deserialize_function(proto)
    model.functions[function.identifier()] = function
    model.opset_imports[_DOMAIN] = 1
    node.domain, node.op_type = proto.domain, proto.name
    for name in node.attributes.keys() - function.attributes.keys():
        del node.attributes[name]
