"""Rewrites of the quantizers that QAT left in a model. They keep its function, and let integer kernels run it."""

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.lift.qat import INT_TYPES, qparams_of, zero_point_of
from quantkit.backends.onnx.ops import constant
from quantkit.backends.onnx.prepare.editor import Editor, made_only_for
from quantkit.backends.onnx.prepare.sizes import scalar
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
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        qparams = qparams_of(node)
        if node.op_type != "QuantizeLinear" or not qparams or qparams.type is not IntType.I8:
            continue
        clips = [reader for reader in node.successors() if _has_constant_limits(reader)]  # to a narrower range
        codes = [writer.outputs[0] for writer in (node, *clips)]
        readers = [reader for value in codes for reader in value.consumers() if reader not in clips]
        are_pairs = all(reader.op_type == "DequantizeLinear" and qparams_of(reader) == qparams for reader in readers)
        if not are_pairs or any(value.is_graph_output() for value in codes):
            continue
        zero_point = editor.constant(np.array(qparams.zero_point + 128, np.uint8), f"{codes[0].name}/zero_point")
        node.attributes.pop("output_dtype", None)
        for value in codes:
            value.type = ir.TensorType(ir.DataType.UINT8)
        for quantizer in (node, *readers):
            editor.set_input(quantizer, 2, zero_point)
        for clip in clips:
            for position, limit in enumerate(map(scalar, clip.inputs[1:]), 1):
                if limit is not None:
                    editor.set_input(clip, position, editor.constant(np.array(limit + 128, np.uint8), "limit"))


def _has_constant_limits(node: ir.Node) -> bool:
    return node.op_type == "Clip" and all(scalar(limit) is not None for limit in node.inputs[1:] if limit)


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
