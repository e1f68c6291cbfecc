"""Writes a weight-only product as MatMulNBits. In the body of an If or a Loop the runtime cannot make one itself.

That kernel takes unsigned codes as [outputs, blocks, bytes], with the first of two 4-bit codes in the low half.

Each constant operand passes a Reshape, which the runtime folds into a constant of the body. With those of an outer
graph it can crash on Arm (onnxruntime issue 31137), and with constant codes but computed scales it gives zeros.
"""

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.emit.builder import MICROSOFT, Builder
from quantkit.backends.onnx.emit.weights import block_qparams, stored_codes
from quantkit.model.arithmetic import Array, QuantizedWeights
from quantkit.model.graph import Unit

_BLOCK = 32  # for weights with one scale to a row; the runtime's own fusion takes the same


def packed_product(
    builder: Builder, unit: Unit, weights: QuantizedWeights, source: ir.Value, *, is_table: bool
) -> ir.Value:
    """`is_table`: lookups read the same codes, so the kernel's form is worked out from theirs as the model loads."""
    _, rows, k = weights.codes.shape
    bits, size = weights.type.bits, weights.block_size or _BLOCK
    blocks = -(-k // size)
    middle = 2 ** (bits - 1)
    shift = middle if weights.type.low < 0 else 0
    if is_table:
        codes = _packed_at_load(builder, weights, shift, blocks * size - k)
    else:
        padded = np.pad(weights.codes[0].astype(np.int16) + shift, ((0, 0), (0, blocks * size - k)))
        codes = builder.constant(_packed(padded, bits), key=(weights, "packed"))
    codes = builder.op("Reshape", codes, _ints(rows, blocks, size * bits // 8))
    if weights.block_size:
        scales, _ = block_qparams(builder, weights, by_rows=True)
    else:
        column = builder.constant(weights.scale[0], key=(weights, "row scales"))
        scales = builder.op("Expand", column, _ints(rows, blocks))
    scales = builder.op("Reshape", scales, _ints(-1))
    unsigned = np.broadcast_to(weights.zero_point[0].astype(np.int16) + shift, (rows, blocks))
    zero_points = None
    if (unsigned != middle).any():
        stored = builder.constant(_packed(unsigned, bits), key=(weights, "packed zero points"))
        zero_points = builder.op("Reshape", stored, _ints(-1))
    form = {"K": k, "N": rows, "bits": bits, "block_size": size, "accuracy_level": 4}
    return builder.op("MatMulNBits", source, codes, scales, zero_points, name=unit.name, domain=MICROSOFT, **form)


def _packed(unsigned: Array, bits: int) -> Array:
    """Each row starts on a new byte."""
    if bits == 8:
        return unsigned.astype(np.uint8)
    even = np.pad(unsigned, ((0, 0), (0, unsigned.shape[1] % 2))).astype(np.uint8)
    return np.asarray(even[:, ::2] | even[:, 1::2] << 4)


def _packed_at_load(builder: Builder, weights: QuantizedWeights, shift: int, padding: int) -> ir.Value:
    table = stored_codes(builder, weights, weights.codes[0], "rows")
    codes = builder.op("Add", builder.op("Cast", table, to=ir.DataType.FLOAT), np.float32(shift))
    if padding:
        codes = builder.op("Pad", codes, _ints(0, 0, 0, padding))
    if weights.type.bits == 4:
        codes = builder.op("MatMul", builder.op("Reshape", codes, _ints(-1, 2)), np.array([[1], [16]], np.float32))
    return builder.op("Cast", codes, to=ir.DataType.UINT8)


def _ints(*numbers: int) -> Array:
    return np.array(numbers, np.int64)
