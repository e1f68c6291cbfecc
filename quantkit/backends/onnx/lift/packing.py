"""Finds the smallest form in which a float constant can be stored without any loss."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.backends.constants import LEAST_VALUES
from quantkit.model.arithmetic import Array

FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_LEAST_REPEATED = 128  # one Expand takes fewer bytes than those nodes
_MOST_DISTINCT = 1024  # grids and masks have fewer values than this; trained weights in 16 bits have more
_GLANCE = 4096  # so many values tell that a trained constant has no such form
_NARROWER = (ir.DataType.INT16, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT)


@dataclass(frozen=True, kw_only=True, eq=False)
class Packing:
    shape: tuple[int, ...]  # 1 along each axis on which the values only repeat
    dtype: ir.DataType  # that holds the values, or their indices into the palette
    palette: Array | None = None  # the distinct values, in the order of their bits

    @property
    def holds_integers(self) -> bool:
        return self.dtype not in FLOATS

    def pack(self, values: Array) -> Array:
        kept = values[tuple(map(slice, self.shape))]
        if self.palette is not None:
            kept = np.searchsorted(_bits(self.palette), _bits(kept))
        return kept.astype(self.dtype.numpy())


def packing_of(tensor: ir.TensorProtocol) -> Packing:
    """Kept with the tensor, since a search emits many plans."""
    if "packing" not in tensor.meta:
        tensor.meta["packing"] = _find(tensor)
    packing: Packing = tensor.meta["packing"]
    return packing


def _find(tensor: ir.TensorProtocol) -> Packing:
    if tensor.size < _LEAST_REPEATED:
        return Packing(shape=tuple(tensor.shape.numpy()), dtype=tensor.dtype)
    values = _without_repeats(tensor.numpy())
    if values.size < LEAST_VALUES:
        return Packing(shape=values.shape, dtype=tensor.dtype)
    glance = values.flat[:: -(-values.size // _GLANCE)]
    most = max(256, min(_MOST_DISTINCT, values.size // 10))
    if len(np.unique(_bits(glance))) <= most:
        distinct = np.unique(_bits(values))
        index_type = ir.DataType.UINT8 if len(distinct) <= 256 else ir.DataType.UINT16
        if len(distinct) <= most and index_type.itemsize < tensor.dtype.itemsize:
            return Packing(shape=values.shape, dtype=index_type, palette=distinct.view(values.dtype))
    for dtype in _NARROWER:
        if dtype.itemsize < tensor.dtype.itemsize and _fits(glance, dtype) and _fits(values, dtype):
            return Packing(shape=values.shape, dtype=dtype)
    return Packing(shape=values.shape, dtype=tensor.dtype)


def _bits(values: Array) -> Array:
    """Unlike floats, these tell -0 from 0, and find NaN equal to itself."""
    return values.view(f"u{values.itemsize}")


def _without_repeats(values: Array) -> Array:
    for axis in range(values.ndim):
        bits = np.moveaxis(_bits(values), axis, 0)
        if np.array_equal(bits[0], bits[-1]) and (bits == bits[0]).all():
            values = values.take([0], axis)
    return values


def _fits(values: Array, dtype: ir.DataType) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array_equal(_bits(values.astype(dtype.numpy()).astype(values.dtype)), _bits(values))
