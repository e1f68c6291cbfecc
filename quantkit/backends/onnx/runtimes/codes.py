"""Reads the integer weights of a layer in any tool's file."""

import math

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.ops import constant, producer_of
from quantkit.backends.onnx.runtimes.kernels import stored_codes, weight_positions
from quantkit.model.arithmetic import Array
from quantkit.model.backend import StoredCodes
from quantkit.model.rotation import hadamard
from quantkit.quantizer.tuning import TUNING

_FARTHEST_ROTATION = 3  # in nodes from its layer


def layer_codes(node: ir.Node) -> StoredCodes | None:
    is_lookup = node.op_type in ("Gather", "GatherBlockQuantized")
    position = 0 if is_lookup else weight_positions(node)[0]
    value = node.inputs[position] if position < len(node.inputs) else None
    tensor = stored_codes(value)
    if tensor is None or len(tensor.shape) < 2 or _is_rotated(node):
        return None
    if node.op_type == "MatMulNBits":
        return _packed(node, tensor, node.attributes.get_int("K", 0))
    if node.op_type == "GatherBlockQuantized" and tensor.dtype == ir.DataType.UINT8:
        return _packed(node, tensor, math.prod(tensor.shape.numpy()[1:]) * 8 // node.attributes.get_int("bits", 4))
    first, second, *window = tensor.shape.numpy()
    if node.op_type in ("Conv", "FusedConv", "QLinearConv", "ConvInteger"):
        shape = (first, math.prod(window), second)
        return StoredCodes(shape=shape, read=lambda: np.moveaxis(tensor.numpy(), 1, -1).reshape(shape))
    if window or not (is_lookup or "MatMul" in node.op_type or "Gemm" in node.op_type):
        return None
    by_rows = is_lookup or bool(node.attributes.get_int("transB"))
    block_size = node.attributes.get_int("block_size", 0)
    decoder = producer_of(value)
    while decoder is not None:
        if decoder.op_type == "Flatten":  # blocks that are decoded as the model loads; no attribute tells their size
            return None
        by_rows ^= decoder.op_type == "Transpose"
        block_size = decoder.attributes.get_int("block_size", block_size)
        decoder = producer_of(decoder.inputs[0])
    return StoredCodes(
        shape=(first, 1, second) if by_rows else (second, 1, first),
        read=lambda: (tensor.numpy() if by_rows else tensor.numpy().T)[:, None],
        block_size=block_size,
    )


def _is_rotated(node: ir.Node) -> bool:
    """Whether its input, or the rows that it looks up, pass the Hadamard transform. Its codes then show no weights."""
    step = ir.Node.successors if "Gather" in node.op_type else ir.Node.predecessors
    around = {node}
    for _ in range(_FARTHEST_ROTATION):
        around |= {other for each in around for other in step(each)}
    matrices = (constant(other, 1) for other in around if other.op_type == "MatMul")
    return any(np.array_equal(matrix, hadamard(TUNING.rotation)) for matrix in matrices if matrix is not None)


def _packed(node: ir.Node, tensor: ir.TensorProtocol, k: int) -> StoredCodes | None:
    """Several codes share a byte, the first in its lowest bits."""
    rows, bits = node.attributes.get_int("N", tensor.shape.numpy()[0]), node.attributes.get_int("bits", 4)
    is_shuffled = len(node.inputs) > 4 and node.inputs[4] is not None
    if 8 % bits or is_shuffled or node.attributes.get_int("weight_prepacked"):
        return None

    def read() -> Array:
        codes = tensor.numpy().reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
        return np.asarray(codes.reshape(rows, 1, -1)[..., :k])

    return StoredCodes(shape=(rows, 1, k), read=read, block_size=node.attributes.get_int("block_size", 0))
