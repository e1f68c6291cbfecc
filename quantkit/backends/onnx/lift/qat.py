"""Reads the quantizers that training or another tool left in a model. Their parameters stay."""

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.ops import constant
from quantkit.backends.onnx.prepare.editor import Editor, made_only_for
from quantkit.model.arithmetic import Array, IntType, QParams

QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear"})
_TYPES = {np.dtype("uint8"): IntType.U8, np.dtype("int8"): IntType.I8, np.dtype("int16"): IntType.I16}
_INTEGER_WORDS = ("Quantize", "QLinear", "Integer", "QGemm", "QAttention", "NBits")


def qparams_of(node: ir.Node | None) -> QParams | None:
    """The grid of a quantizer with one constant scale."""
    if node is None or node.op_type not in QUANTIZERS:
        return None
    scale, zero_point = constant(node, 1), _zero_point(node)
    if scale is None or zero_point is None or scale.size != 1 or zero_point.dtype not in _TYPES:
        return None
    return QParams(type=_TYPES[zero_point.dtype], scale=float(scale.item()), zero_point=int(zero_point.item()))


def _zero_point(node: ir.Node) -> Array | None:
    """One that is left out is a zero of the codes' type."""
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        return constant(node, 2)
    codes = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    return np.zeros((), codes.dtype.numpy()) if codes and codes.dtype else None


def qparams_of_readers(value: ir.Value) -> QParams | None:
    """The grid that every reader of `value` rounds it to, if they agree."""
    all_qparams = {qparams_of(node) if node.op_type == "QuantizeLinear" else None for node in value.consumers()}
    return all_qparams.pop() if len(all_qparams) == 1 and not value.is_graph_output() else None


def holds_integers(model: ir.Model) -> bool:
    return any(
        any(word in node.op_type for word in _INTEGER_WORDS) or _reads_codes(node) for node in model.graph.all_nodes()
    )


def is_dequantized_constant(value: ir.Value | None) -> bool:
    producer = value.producer() if value else None
    if producer is None or producer.op_type != "DequantizeLinear" or producer.inputs[0] is None:
        return False
    return producer.inputs[0].const_value is not None


def _reads_codes(node: ir.Node) -> bool:
    """Weights stored as 8-bit integers behind a Cast or a lookup."""
    table = node.inputs[0].const_value if node.op_type in ("Cast", "Gather") and node.inputs[0] else None
    return table is not None and table.dtype in (ir.DataType.INT8, ir.DataType.UINT8) and len(table.shape) > 1


def store_trained_weights(model: ir.Model) -> int:
    """Turns each float weight behind a QuantizeLinear into the codes that it makes. Returns how many there were."""
    count = 0
    for node in list(model.graph.all_nodes()):
        if node.op_type != "QuantizeLinear" or node.attributes.get_int("block_size"):
            continue
        values, scale, zero_point = constant(node, 0), constant(node, 1), _zero_point(node)
        if values is None or scale is None or zero_point is None or zero_point.dtype not in _TYPES:
            continue
        shape = [1] * values.ndim
        if scale.size > 1:
            shape[node.attributes.get_int("axis", 1)] = -1
        type = _TYPES[zero_point.dtype]
        codes = np.clip(np.rint(values / scale.reshape(shape)) + zero_point.reshape(shape), type.low, type.high)
        _replace_by_constant(node, ir.tensor(np.asarray(codes, type.dtype)))
        count += 1
    return count


def unsign_activations(model: ir.Model) -> None:
    """Respells pairs of i8 quantizers as u8, which means the same numbers and which x86 runs on integer kernels."""
    names = {name for graph in (model.graph, *model.graph.subgraphs()) for name in graph.initializers}
    for node in list(model.graph.all_nodes()):
        qparams, codes = qparams_of(node), node.outputs[0]
        if node.op_type != "QuantizeLinear" or not qparams or qparams.type is not IntType.I8 or codes.is_graph_output():
            continue
        readers = list(codes.consumers())
        name = f"{codes.name}/zero_point"
        if name not in names and all(r.op_type == "DequantizeLinear" and qparams_of(r) == qparams for r in readers):
            zero_point = ir.val(name, const_value=ir.tensor(np.array(qparams.zero_point + 128, np.uint8)))
            model.graph.register_initializer(zero_point)
            node.attributes.pop("output_dtype", None)
            codes.dtype = ir.DataType.UINT8
            for quantizer in (node, *readers):
                quantizer.resize_inputs(3)
                quantizer.replace_input_with(2, zero_point)


def clamp_after_rounding(model: ir.Model) -> None:
    """Moves a Relu behind the quantizer that reads it. Before a grid with negative values it keeps its kernel float."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        qparams, relu = qparams_of(node), made_only_for(node, node.inputs[0], "Relu") if node.inputs else None
        if not (
            relu and qparams and node.op_type == "QuantizeLinear" and qparams.type is IntType.U8 and qparams.zero_point
        ):
            continue
        editor.visit(node)
        codes = editor.add("QuantizeLinear", relu.inputs[0], *node.inputs[1:])
        editor.replace(
            node.outputs[0], editor.add("Clip", codes, editor.constant(np.array(qparams.zero_point, np.uint8)))
        )


def _replace_by_constant(node: ir.Node, tensor: ir.TensorProtocol) -> None:
    graph, old = node.graph, node.outputs[0]
    assert graph is not None and old.name
    new = ir.val(old.name, const_value=tensor)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(node, safe=True)
    graph.register_initializer(new)
