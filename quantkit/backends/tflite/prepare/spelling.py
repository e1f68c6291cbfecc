"""Spells an operator that has no integer kernel as operators that have one."""

import dataclasses
import math

import numpy as np

from quantkit.backends.tflite.prepare.editing import Editor, Rule, binary, constant_operand
from quantkit.backends.tflite.program import Node, options


def square_to_mul(node: Node, editor: Editor) -> list[Node] | None:
    source = node.operands[0]
    return [binary("MUL", source, source, node.outputs[0])] if source.is_float else None


def neg_to_mul(node: Node, editor: Editor) -> list[Node] | None:
    source = node.operands[0]
    minus_one = editor.constant(source, np.array(-1, np.float32))
    return [binary("MUL", source, minus_one, node.outputs[0])] if source.is_float else None


def div_to_mul(node: Node, editor: Editor) -> list[Node] | None:
    """Division by a constant is multiplication by its reciprocal."""
    source, denominator = node.operands
    if denominator.floats is None or (np.abs(denominator.floats) < np.finfo(np.float32).tiny).any():
        return None
    reciprocal = editor.constant(denominator, np.asarray(1 / denominator.floats, np.float32))
    return [binary("MUL", source, reciprocal, node.outputs[0], getattr(node.options, "fusedActivationFunction", 0))]


def add_n_to_adds(node: Node, editor: Editor) -> list[Node] | None:
    total, *terms = node.operands
    result = node.outputs[0]
    if not result.is_float or not terms:
        return None
    adds = []
    for term in terms[:-1]:
        partial = result.with_qparams(editor.unique(f"{result.name}/partial"), None)
        adds.append(binary("ADD", total, term, partial))
        total = partial
    return [*adds, binary("ADD", total, terms[-1], result)]


def maximum_to_relu(node: Node, editor: Editor) -> list[Node] | None:
    found = constant_operand(node)
    if not found:
        return None
    source, floor = found
    if floor.any() or source.shape != node.outputs[0].shape:
        return None
    return [Node(op="RELU", inputs=[source], outputs=node.outputs)]


def lookup_to_gather(node: Node, editor: Editor) -> list[Node] | None:
    ids, table = node.operands
    gather = Node(op="GATHER", inputs=[table, ids], outputs=node.outputs, options=options("Gather"))
    return [gather] if table.is_float else None


def matmul_to_dense(node: Node, editor: Editor) -> list[Node] | None:
    """BATCH_MATMUL by one constant matrix is FULLY_CONNECTED, which has a scale for each channel, and a bias."""
    source, matrix = node.operands
    source_transposed = getattr(node.options, "adjX", False)
    matrix_transposed = getattr(node.options, "adjY", False)
    if matrix.floats is None or source_transposed or math.prod(matrix.dims[:-2]) != 1 or source.data is not None:
        return None
    if not 2 <= len(matrix.dims) <= len(source.dims):
        return None
    rows = matrix.floats.reshape(matrix.dims[-2:])
    weights = editor.constant(matrix, np.ascontiguousarray(rows if matrix_transposed else rows.T))
    output_axis = len(matrix.dims) - (2 if matrix_transposed else 1)
    qat_scales = matrix.qat_scales
    if qat_scales and (qat_scales.scale.size == 1 or qat_scales.axis == output_axis):
        weights.qat_scales = dataclasses.replace(qat_scales, axis=0)
    table = options("FullyConnected", keepNumDims=True)
    return [Node(op="FULLY_CONNECTED", inputs=[source, weights, None], outputs=node.outputs, options=table, version=5)]


def flatten_before_dense(node: Node, editor: Editor) -> list[Node] | None:
    """FULLY_CONNECTED cuts any input into rows. Written out, the input's last axis is the one that the weights read."""
    source, weights = node.operands[:2]
    if weights.floats is None or source.dims[-1:] == weights.dims[-1:] or getattr(node.options, "keepNumDims", False):
        return None
    rows = source.with_qparams(editor.unique(f"{source.name}/rows"), None)
    rows.dims = (max(1, math.prod(source.dims) // max(1, weights.dims[-1])), weights.dims[-1])
    rows.shape = rows.dims if source.shape and None not in source.shape else (None, weights.dims[-1])
    rows.qat_qparams = source.qat_qparams
    node.inputs[0] = rows
    return [editor.reshape(source, rows, (None, weights.dims[-1])), node]


RULES: dict[str, list[Rule]] = {
    "ADD_N": [add_n_to_adds],
    "BATCH_MATMUL": [matmul_to_dense],
    "DIV": [div_to_mul],
    "EMBEDDING_LOOKUP": [lookup_to_gather],
    "FULLY_CONNECTED": [flatten_before_dense],
    "MAXIMUM": [maximum_to_relu],
    "NEG": [neg_to_mul],
    "SQUARE": [square_to_mul],
}
