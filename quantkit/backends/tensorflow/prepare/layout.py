"""Puts channels last, and then moves transposes down the graph until they meet and cancel."""

import numpy as np

from quantkit.backends.tensorflow.flow import Node, ints
from quantkit.backends.tensorflow.ops import POINTWISE, WEIGHTED
from quantkit.backends.tensorflow.prepare.rewriter import Rewriter
from quantkit.model.arithmetic import Array

_WINDOWED = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "MaxPool", "AvgPool", "AvgPool3D")
_ELEMENTWISE = (
    *POINTWISE,
    "AddV2",
    "Sub",
    "Mul",
    "Maximum",
    "Minimum",
    "Relu",
    "Relu6",
    "LeakyRelu",
    "Sigmoid",
    "Tanh",
)


def channels_last(rewriter: Rewriter, node: Node) -> str | None:
    """An operator on NCHW data becomes one on NHWC data between two transposes."""
    if node.op not in (*_WINDOWED, "BiasAdd") or not node["data_format"].startswith("NC"):
        return None
    position = (WEIGHTED[node.op].data or 0) if node.op in WEIGHTED else 0
    rank = rewriter.rank(node.inputs[0]) if node.op == "BiasAdd" else len(node["data_format"])
    if rank is None or node["data_format"] == "NCHW_VECT_C":
        return None
    build = rewriter.builder(node)
    order = [0, *range(2, rank), 1]
    node.inputs[position] = build("Transpose", node.inputs[position], ints(order))
    if position:
        node.inputs[0] = build("GatherV2", node.inputs[0], ints(order), ints(0))
    node.set(data_format="N" + node["data_format"][2:] + "C")
    for name in ("strides", "dilations", "ksize", "explicit_paddings"):
        if node[name]:
            node.set(**{name: np.reshape(node[name], (rank, -1))[order].ravel().tolist()})
    rewriter.reshaped(node)
    return build("Transpose", node.name, ints(np.argsort(order)))


def join_transposes(rewriter: Rewriter, node: Node) -> str | None:
    second = _order(rewriter, node.name)
    if second is None:
        return None
    first = _order(rewriter, node.inputs[0])
    if first is not None:
        node.inputs[0] = rewriter.flow.producer(node.inputs[0]).inputs[0]
        second = first[second]
        rewriter.uses[node.inputs[0]] += 1
        rewriter.set_constant(node, 1, second.astype(node["Tperm"].as_numpy_dtype))
    return node.inputs[0] if (second == np.arange(len(second))).all() else None


def sink_transpose(rewriter: Rewriter, node: Node) -> str | None:
    """An element-wise operator or a Pad whose inputs are all transposed alike works on the untransposed ones."""
    flow = rewriter.flow
    order = _order(rewriter, node.inputs[0]) if node.op in (*_ELEMENTWISE, "Pad") else None
    if order is None:
        return None
    operands: list[str | Array] = []
    for tensor in node.inputs:
        other = _order(rewriter, tensor)
        value = flow.value(tensor)
        if value is not None and node.op == "Pad":
            operands.append(value[np.argsort(order)])
        elif value is not None and value.ndim <= len(order):
            full = value.reshape((1,) * (len(order) - value.ndim) + value.shape)
            operands.append(full.transpose(np.argsort(order)) if value.ndim else value)
        elif other is not None and np.array_equal(other, order):
            operands.append(flow.producer(tensor).inputs[0])
        else:
            return None
    build = rewriter.builder(node)
    node.inputs = [operand if isinstance(operand, str) else build.constant(operand) for operand in operands]
    rewriter.uses.update(node.inputs)
    rewriter.reshaped(node)
    return build("Transpose", node.name, order)


def pad_in_convolution(rewriter: Rewriter, node: Node) -> str | None:
    """Zeros that are put around the input of a Conv2D become its own padding."""
    if node.op != "Conv2D" or node["padding"] != "VALID" or node["data_format"] != "NHWC":
        return None
    pad = rewriter.flow.producer(node.inputs[0])
    amounts = rewriter.flow.value(pad.inputs[1]) if pad.op == "Pad" and pad.name not in rewriter.fixed else None
    if amounts is not None and not amounts[[0, -1]].any():
        node.inputs[0] = pad.inputs[0]
        rewriter.uses[pad.inputs[0]] += 1
        node.set(padding="EXPLICIT", explicit_paddings=amounts.ravel().tolist())
    return None


def _order(rewriter: Rewriter, tensor: str) -> Array | None:
    node = rewriter.flow.producer(tensor)
    order = rewriter.flow.value(node.inputs[1]) if node.op == "Transpose" and node.name not in rewriter.fixed else None
    return None if order is None else order % max(len(order), 1)


TO_CHANNELS_LAST = (channels_last,)
RULES = (join_transposes, sink_transpose, pad_in_convolution)
