"""Rewrites of the quantizers that QAT left in a model. They keep its function, and let integer kernels run it."""

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.lift.qat import INT_TYPES, qparams_of, zero_point_of
from quantkit.backends.onnx.ops import constant
from quantkit.backends.onnx.prepare.editor import Editor, made_only_for
from quantkit.backends.onnx.storage import graphs_of
from quantkit.model.arithmetic import IntType


def store_trained_weights(model: ir.Model) -> int:
    """Turns each float weight behind a QuantizeLinear into the codes that it makes. Returns how many there were."""
    count = 0
    for node in list(model.graph.all_nodes()):
        if node.op_type != "QuantizeLinear" or node.attributes.get_int("block_size"):
            continue
        values, scale, zero_point = constant(node, 0), constant(node, 1), zero_point_of(node)
        if values is None or scale is None or zero_point is None or zero_point.dtype not in INT_TYPES:
            continue
        shape = [1] * values.ndim
        if scale.size > 1:
            shape[node.attributes.get_int("axis", 1)] = -1
        type = INT_TYPES[zero_point.dtype]
        codes = np.clip(np.rint(values / scale.reshape(shape)) + zero_point.reshape(shape), type.low, type.high)
        _replace_by_constant(node, ir.tensor(np.asarray(codes, type.dtype)))
        count += 1
    return count


def unsign_activations(model: ir.Model) -> None:
    """Respells pairs of i8 quantizers as u8, which means the same numbers and which x86 runs on integer kernels."""
    names = {name for graph in graphs_of(model) for name in graph.initializers}
    for node in list(model.graph.all_nodes()):
        qparams = qparams_of(node)
        codes = node.outputs[0]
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
    """Moves a Relu behind its quantizer. In front of one whose range has negative values, it keeps a kernel float."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        qparams = qparams_of(node) if node.op_type == "QuantizeLinear" else None
        if qparams is None or qparams.type is not IntType.U8 or qparams.zero_point == 0:
            continue
        relu = made_only_for(node, node.inputs[0], "Relu")
        if relu is None:
            continue
        editor.visit(node)
        codes = editor.add("QuantizeLinear", relu.inputs[0], *node.inputs[1:])
        zero_point = editor.constant(np.array(qparams.zero_point, np.uint8))
        editor.replace(node.outputs[0], editor.add("Clip", codes, zero_point))


def _replace_by_constant(node: ir.Node, tensor: ir.TensorProtocol) -> None:
    graph = node.graph
    old = node.outputs[0]
    assert graph is not None and old.name
    new = ir.val(old.name, const_value=tensor)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(node, safe=True)
    graph.register_initializer(new)
