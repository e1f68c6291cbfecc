"""Keeps the qparams that quantization-aware training (QAT), or an earlier quantizer, left in the model."""

import math

from quantkit.backends.tflite.ops import ROWS
from quantkit.backends.tflite.prepare.editing import Editor, Rule
from quantkit.backends.tflite.program import Body, Node, Program, Value
from quantkit.errors import ModelError
from quantkit.model.arithmetic import IntType, QParams

_WEIGHT_POSITIONS = {op: row.layout.weights for op, row in ROWS.items() if row.layout} | {
    "BATCH_MATMUL": (1,),
    "EMBEDDING_LOOKUP": (1,),
    "GATHER": (0,),
}


def refuse_if_quantized(program: Program) -> None:
    """Integer weights are the sign, unless float kernels read them between pairs that training left."""
    has_integers = has_floats = has_pairs = False
    for body in program.bodies:
        producers = body.producers()
        for node in body.nodes:
            first = producers.get(node.operands[0]) if node.operands else None
            if node.op == "FAKE_QUANT" or (node.op == "DEQUANTIZE" and first and first.op == "QUANTIZE"):
                has_pairs = True
            for value in filter(None, map(node.input, _WEIGHT_POSITIONS.get(node.op, ()))):
                while value in producers and producers[value].op in ("DENSIFY", "DEQUANTIZE", "FAKE_QUANT", "QUANTIZE"):
                    value = producers[value].operands[0]
                if value.data is not None and (node.op != "GATHER" or math.prod(value.dims[1:]) > 1):
                    has_integers |= bool(value.scales or value.parts)
                    has_floats |= "FLOAT" in value.type
    if has_integers and not has_floats and not has_pairs:
        raise ModelError("The model is already quantized: all its weights are integers. Pass the float model.")


def fake_quant_to_pair(node: Node, editor: Editor) -> list[Node] | None:
    """An 8-bit FAKE_QUANT is a QUANTIZE and a DEQUANTIZE. The kernel takes all 256 codes, narrow range or not."""
    source, limits = node.operands[0], node.options
    if limits.numBits != 8 or limits.narrowRange or not limits.min <= 0 <= limits.max or limits.min == limits.max:
        return None
    qparams = QParams.spanning(limits.min, limits.max, IntType.I8)
    codes = source.with_qparams(editor.unique(f"{source.name};int8"), qparams)
    return [
        Node(op="QUANTIZE", inputs=[source], outputs=[codes]),
        Node(op="DEQUANTIZE", inputs=[codes], outputs=node.outputs, version=2),
    ]


RULES: dict[str, list[Rule]] = {"FAKE_QUANT": [fake_quant_to_pair]}


def absorb_pairs(body: Body) -> None:
    """QUANTIZE then DEQUANTIZE becomes one tensor with QAT qparams. At other borders, the float side gets them."""
    producers = body.producers()
    uses = body.uses()
    ports = {*body.inputs, *body.outputs}
    merged: dict[Value, Value] = {}
    gone: set[Node] = set()
    for node in body.nodes:
        node.inputs = [merged.get(value, value) if value else None for value in node.inputs]
        if node.op == "QUANTIZE":
            source = node.operands[0]
            if uses[source] == 1 and source.is_float and not source.qat_qparams:
                source.qat_qparams = _signed(node.outputs[0].qparams)
        if node.op != "DEQUANTIZE":
            continue
        codes, result = node.operands[0], node.outputs[0]
        qparams = _signed(codes.qparams)
        if not qparams:
            continue
        quantize = producers.get(codes)
        result.qat_qparams = qparams
        if not quantize or quantize.op != "QUANTIZE" or uses[codes] > 1:
            continue
        source = quantize.operands[0]
        if source.qat_qparams != qparams or uses[source] > 1:
            continue
        if result not in ports:
            merged[result] = source
            uses[source] = uses[result]
            gone |= {quantize, node}
        elif source in producers and source not in ports:
            writer = producers[source]
            writer.outputs[writer.outputs.index(source)] = result
            gone |= {quantize, node}
    body.nodes = [node for node in body.nodes if node not in gone]


def _signed(qparams: QParams | None) -> QParams | None:
    return qparams.as_type(IntType.I8) if qparams and qparams.type is IntType.U8 else qparams
