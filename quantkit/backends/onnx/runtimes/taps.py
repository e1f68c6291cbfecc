"""Makes inner tensors of a float or quantized model readable, without changing which kernels the runtime picks."""

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.packing.tokens import PLACES, REAL_TOKENS
from quantkit.backends.onnx.prepare.editor import Names
from quantkit.backends.onnx.prepare.sizes import scalar
from quantkit.backends.onnx.runtimes.kernels import MOVERS
from quantkit.model.arithmetic import IntType, QParams

# What quantizers append to a tensor's name for its integer form: quantkit, ONNX Runtime and tools built on it.
INTEGER_SUFFIXES = ("/q", "_quantized", "_QuantizeLinear_Output")
# Where an integer operator has the scale of its output. The zero point follows it.
_OUTPUT_SCALES = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QLinearConv": 6,
    "QLinearMatMul": 6,
    "QLinearAdd": 6,
    "QLinearMul": 6,
    "QGemm": 7,
    "QLinearAveragePool": 3,
    "QLinearGlobalAveragePool": 3,
    "QLinearLeakyRelu": 3,
    "QLinearSigmoid": 3,
    "QLinearSoftmax": 3,
}


_PORT_TYPES = {ir.DataType.INT8: IntType.I8, ir.DataType.UINT8: IntType.U8, ir.DataType.INT16: IntType.I16}


def port_qparams(port: ir.Value) -> QParams | None:
    """The qparams of an input or output that carries quantized values."""
    found = _dequantizer_operands(port) if port.dtype in _PORT_TYPES else None
    if found is None or port.dtype is None:
        return None
    operands, _ = found
    numbers = [scalar(value) for value in operands if value]
    scale = numbers[0]
    zero_point = numbers[1] if len(numbers) > 1 else 0
    if scale is None or zero_point is None:
        return None
    return QParams(type=_PORT_TYPES[port.dtype], scale=scale, zero_point=int(zero_point))


def with_taps(model: ir.Model, taps: Collection[str]) -> tuple[ir.Model, dict[str, str]]:
    """A clone with more outputs, and the output for each tap that the main graph has."""
    model = model.clone()
    graph = model.graph
    results = [output for node in graph for output in node.outputs]
    values = {value.name: value for value in (*graph.inputs, *results) if value.name}
    names = Names(model)
    outputs_by_tap = {}
    for tap in sorted(taps):
        tapped = values.get(tap)
        codes = _codes_of(tapped) if tapped else None
        if tapped is None:
            codes = next((values[tap + suffix] for suffix in INTEGER_SUFFIXES if tap + suffix in values), None)
        operands = _dequantizer_operands(codes) if codes else None
        if operands is not None:
            # A reader of its own: one more reader of the float form would keep the runtime from fusing.
            inputs, attributes = operands
            for number in inputs:
                if number and number.graph is None:
                    number.name = names.for_value(f"{tap}/qparams")
                    graph.register_initializer(number)
            tapped = ir.Value(name=names.for_value(f"{tap}/tap"))
            graph.append(
                ir.node("DequantizeLinear", [codes, *inputs], attributes, outputs=[tapped], name=names.for_node("tap"))
            )
        if tapped is not None and tapped.shape and REAL_TOKENS in map(str, tapped.shape) and PLACES in values:
            tapped = _padded(graph, names, tapped, values[PLACES])
        if tapped is not None:
            if not tapped.is_graph_output():
                if not tapped.is_graph_input():
                    tapped.shape = None  # the emitter may have given it more channels than it declares
                graph.outputs.append(tapped)
            outputs_by_tap[tap] = tapped.name or ""
    return model, outputs_by_tap


def _padded(graph: ir.Graph, names: Names, packed: ir.Value, places: ir.Value) -> ir.Value:
    """A tensor of the real tokens alone, in the shape that it has in the float model."""
    first = ir.Value(name=names.for_value("tap/first"), const_value=ir.tensor(np.array(0, np.int64)))
    graph.register_initializer(first)
    for indices in (first, places):
        gathered = ir.Value(name=names.for_value("tap/padded"))
        graph.append(ir.node("Gather", [packed, indices], outputs=[gathered], name=names.for_node("tap")))
        packed = gathered
    return packed


def _codes_of(value: ir.Value) -> ir.Value | None:
    """The integer tensor that stands for a float one, if the runtime may never compute the float one."""
    producer = value.producer()
    if port_qparams(value):
        return value
    if value.is_graph_output():
        return None
    if producer and producer.op_type == "DequantizeLinear":
        return producer.inputs[0]
    readers = value.consumers()
    if readers and all(reader.op_type == "QuantizeLinear" and reader.graph is value.graph for reader in readers):
        return readers[0].outputs[0]
    return None


def _stated_qparams(port: ir.Value) -> QParams | None:
    """quantkit writes an integer port's scale and zero point into its metadata."""
    try:
        kind = _PORT_TYPES[port.dtype or ir.DataType.UNDEFINED]
        scale, zero_point = float(port.metadata_props["scale"]), int(port.metadata_props["zero_point"])
    except (KeyError, ValueError):
        return None
    fits = 0 < scale < math.inf and kind.low <= zero_point <= kind.high
    return QParams(type=kind, scale=scale, zero_point=zero_point) if fits else None


def _dequantizer_operands(codes: ir.Value) -> tuple[list[ir.Value | None], dict[str, ir.Attr]] | None:
    """The scale and zero point of an integer tensor, and the attributes that go with them."""
    stated = _stated_qparams(codes)
    if stated and codes.dtype:
        scale = np.array(stated.scale, np.float32)
        zero_point = np.array(stated.zero_point, codes.dtype.numpy())
        return [ir.Value(const_value=ir.tensor(number)) for number in (scale, zero_point)], {}
    written = _written_with(codes)  # before its readers: a gate reads the codes with its slope in the scale
    if written:
        return written
    for reader in codes.consumers():
        if reader.op_type == "DequantizeLinear" and reader.graph is codes.graph:
            return list(reader.inputs[1:]), dict(reader.attributes)
    return None


def _written_with(codes: ir.Value) -> tuple[list[ir.Value | None], dict[str, ir.Attr]] | None:
    producer = codes.producer()
    while producer is not None and producer.inputs:
        if producer.op_type in _OUTPUT_SCALES:
            position = _OUTPUT_SCALES[producer.op_type]
            qparams = list(producer.inputs[position : position + 2])
            is_scalar = bool(qparams) and scalar(qparams[0]) is not None
            return (qparams, {}) if is_scalar else None
        if producer.op_type == "DynamicQuantizeLinear":
            return list(producer.outputs[1:]), {}
        source = producer.inputs[0] if producer.op_type in MOVERS else None
        producer = source.producer() if source else None
    return None
