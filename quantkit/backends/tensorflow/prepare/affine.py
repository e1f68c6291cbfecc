"""Folds constant scales and shifts into the weights and the bias before them."""

import math

import numpy as np

from quantkit.backends.tensorflow.flow import Node, ints, tensor_name
from quantkit.backends.tensorflow.ops import (
    RESHAPES,
    WEIGHTED,
    clamp_of,
    constant_inputs,
    layout_of,
    output_channels,
    per_output,
    weights_of,
)
from quantkit.backends.tensorflow.prepare.rewriter import Rewriter
from quantkit.model.arithmetic import Array
from quantkit.model.graph import Kind

_NEWER = {"Add": "AddV2", "Div": "RealDiv", "BatchMatMul": "BatchMatMulV2", "BiasAddV1": "BiasAdd"}
_COMMUTATIVE = ("AddV2", "Mul", "Maximum", "Minimum")


def one_spelling(rewriter: Rewriter, node: Node) -> str | None:
    """Old names become new ones, constants go to the right, and Maximum(x, 0) becomes Relu."""
    flow = rewriter.flow
    if node.op in _NEWER and (node["T"].is_floating or (node.op == "Add" and node["T"].is_integer)):
        node.op = _NEWER[node.op]
    if node.op == "Gather":
        return rewriter.builder(node)("GatherV2", node.inputs[0], node.inputs[1], ints(0))
    if node.op == "PadV2" and flow.value(node.inputs[2]) == 0:
        node.op, node.inputs = "Pad", node.inputs[:2]
    if node.op in _COMMUTATIVE and flow.value(node.inputs[0]) is not None:
        node.inputs.reverse()
    if node.op == "Maximum" and node["T"].is_floating and clamp_of(flow, node) == (0, math.inf):
        node.op, node.inputs = "Relu", node.inputs[:1]
    return None


def spell_out_batch_norm(rewriter: Rewriter, node: Node) -> str | None:
    """A FusedBatchNorm with stored statistics becomes a Mul and an Add."""
    if not node.op.startswith("FusedBatchNorm") or "Grad" in node.op or node["is_training"]:
        return None
    values = constant_inputs(rewriter.flow, node.inputs[1:])
    others_read = any(rewriter.uses[tensor_name(node.name, index)] for index in range(1, 6))
    if values is None or others_read or node["T"] != np.float32:
        return None
    gain, offset, mean, variance = (value.astype(np.float64) for value in values)
    scale = gain / np.sqrt(variance + node["epsilon"])
    axes_after_channels = len(node["data_format"].partition("C")[2])
    shape = (-1,) + (1,) * axes_after_channels
    build = rewriter.builder(node)
    scaled = build("Mul", node.inputs[0], scale.astype(np.float32).reshape(shape))
    return build("AddV2", scaled, (offset - mean * scale).astype(np.float32).reshape(shape))


def fold_affine(rewriter: Rewriter, node: Node) -> str | None:
    """A constant Add, Sub, Mul or Div after a kernel joins its bias and weights, also across reshapes."""
    flow = rewriter.flow
    if node.op not in ("AddV2", "BiasAdd", "Sub", "Mul", "RealDiv") or node["data_format"] == "NCHW":
        return None
    constant = flow.value(node.inputs[1])
    source, _ = _before_reshapes(rewriter, node.inputs[0])
    bias_add = rewriter.sole(source, "BiasAdd")
    kernel = rewriter.sole(bias_add.inputs[0] if bias_add else source, *WEIGHTED)
    weights = weights_of(flow, kernel) if kernel and WEIGHTED[kernel.op].kind is not Kind.EMBEDDING else None
    if kernel is None or weights is None or constant is None:
        return None
    layout = layout_of(kernel)
    channels = output_channels(weights, layout)
    bias = flow.value(bias_add.inputs[1]) if bias_add else np.zeros(channels, np.float32)
    amounts = _per_channel(rewriter, node.inputs[0], constant, channels, reshaped=source != node.inputs[0])
    if bias is None or amounts is None or (node.op == "RealDiv" and not amounts.all()):
        return None
    if node.op in ("Mul", "RealDiv"):
        gains = amounts if node.op == "Mul" else 1 / amounts
        position = WEIGHTED[kernel.op].weights
        if not rewriter.may_scale(kernel.inputs[position], gains):
            return None
        spread = per_output(gains, layout, weights.shape)
        trained = flow.producer(kernel.inputs[position]).trained_scale
        scaled = rewriter.set_constant(kernel, position, weights * spread)
        scaled.trained_scale = None if trained is None else trained * np.abs(spread)
        bias = bias * gains
    else:
        bias = bias - amounts if node.op == "Sub" else bias + amounts
    if bias_add:
        rewriter.set_constant(bias_add, 1, bias)
    elif bias.any():
        return _insert(rewriter, node, rewriter.builder(kernel)("BiasAdd", source, bias))
    return node.inputs[0]


def clamp_before_reshape(rewriter: Rewriter, node: Node) -> str | None:
    """A Relu after a kernel's reshapes, as in Conv1D, moves up to the kernel."""
    if node.op not in ("Relu", "Relu6"):
        return None
    source, reshape = _before_reshapes(rewriter, node.inputs[0])
    if reshape is None or not rewriter.sole(source, "BiasAdd", *WEIGHTED):
        return None
    return _insert(rewriter, node, rewriter.builder(node)(node.op, source))


def add_grouped_bias_apart(rewriter: Rewriter, node: Node) -> str | None:
    """With oneDNN off, TensorFlow fuses a Conv2D with its BiasAdd, and the fused kernel fails on groups."""
    kernel = rewriter.flow.producer(node.inputs[0]) if node.op == "BiasAdd" else None
    if kernel is None or kernel.op != "Conv2D" or node["data_format"] != "NHWC":
        return None
    image, weights = (rewriter.shapes.get(tensor) for tensor in kernel.inputs)
    if image and weights and image[-1] and weights[-2] and image[-1] != weights[-2]:
        node.op, node.attrs = "AddV2", {"T": node.attrs["T"]}
    return None


def _before_reshapes(rewriter: Rewriter, tensor: str) -> tuple[str, Node | None]:
    """The tensor that a chain of reshapes with one reader each starts from, and the first of them."""
    first = None
    reshape = rewriter.sole(tensor, *RESHAPES)
    while reshape:
        first = reshape
        tensor = reshape.inputs[0]
        reshape = rewriter.sole(tensor, *RESHAPES)
    return tensor, first


def _insert(rewriter: Rewriter, node: Node, added: str) -> str:
    """Puts `added` before the reshapes that lead to `node`, and returns what then stands for `node`."""
    source, reshape = _before_reshapes(rewriter, node.inputs[0])
    rewriter.shapes[added] = rewriter.shapes.get(source)
    if reshape is None:
        return added
    reshape.inputs[0] = added
    return node.inputs[0]


def _per_channel(rewriter: Rewriter, tensor: str, constant: Array, channels: int, *, reshaped: bool) -> Array | None:
    """The constant as one value for each of the kernel's channels, if it broadcasts so against the tensor."""
    shape = rewriter.shapes.get(tensor)
    if not np.isfinite(constant).all() or constant.ndim > (1 if shape is None else len(shape)):
        return None
    if constant.size == 1 and (shape is not None or not reshaped or not constant.ndim):
        return np.full(channels, constant.item(), np.float32)
    tails = [[channels]]
    if reshaped:  # the channels may then span several trailing axes
        sizes = [size or 0 for size in shape or ()]
        tails = [sizes[start:] for start in reversed(range(len(sizes)))]
    for tail in tails:
        padded = (1,) * len(tail) + constant.shape
        fits = all(own in (1, size) for own, size in zip(padded[-len(tail) :], tail, strict=True))
        if math.prod(tail) == channels and fits and math.prod(padded[: -len(tail)]) == 1:
            return np.broadcast_to(constant.reshape(padded[-len(tail) :]), tail).ravel()
    return None


RULES_OF_SPELLING = (one_spelling, spell_out_batch_norm)
RULES = (fold_affine, clamp_before_reshape)
LAST_RULES = (add_grouped_bias_apart,)
