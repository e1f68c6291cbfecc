"""XNNPACK refuses a 1x1 pool with a stride, which would cut its graph in two. It takes a depthwise layer of ones."""

import numpy as np

from quantkit.backends.tflite.ops import ROWS
from quantkit.backends.tflite.program import Node, Program, Scales, Value, options
from quantkit.backends.tflite.schema import schema


def with_delegated_subsampling(program: Program) -> Program:
    """Changes the bodies of an emitted program."""
    for body in program.bodies:
        body.nodes = [_as_depthwise(node) if _only_subsamples(node) else node for node in body.nodes]
    return program


def _only_subsamples(node: Node) -> bool:
    window = node.options
    if node.op != "MAX_POOL_2D" or not window or (window.filterHeight, window.filterWidth) != (1, 1):
        return False
    source, result = node.operands[0], node.outputs[0]
    has_kernel = source.is_float or (source.type == "INT8" and source.qparams and source.qparams == result.qparams)
    return bool(has_kernel and source.sizes and source.sizes[-1] and max(window.strideH, window.strideW) > 1)


def _as_depthwise(pool: Node) -> Node:
    """With one scale on both sides and weights of exactly 1, the codes pass unchanged."""
    source, name, window = pool.operands[0], pool.outputs[0].name, pool.options
    channels, qparams = source.dims[-1], source.qparams
    ones, zeros = np.ones((1, 1, 1, channels), np.float32), np.zeros(channels, np.float32)
    weights, bias = Value.constant(f"{name};w", ones), Value.constant(f"{name};b", zeros)
    if qparams:
        weights = Value.constant(weights.name, ones.astype(np.int8), Scales.symmetric(np.ones(1)))
        bias = Value.constant(bias.name, zeros.astype(np.int32), Scales.symmetric(np.array([qparams.scale])))
    table = options(
        "DepthwiseConv2D",
        padding=schema.Padding.VALID,
        strideH=window.strideH,
        strideW=window.strideW,
        depthMultiplier=1,
        fusedActivationFunction=window.fusedActivationFunction,
    )
    op = "DEPTHWISE_CONV_2D"
    version = ROWS[op].int8 if qparams else 1
    return Node(op=op, inputs=[source, weights, bias], outputs=pool.outputs, options=table, version=version)
