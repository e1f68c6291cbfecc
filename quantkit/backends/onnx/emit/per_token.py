"""Rounds each row of a product's input with a scale of its own."""

from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.emit.builder import LAST_AXIS, Builder
from quantkit.model.plan import TokenScales

BY_ROWS = "quantkit.by_rows"  # in the meta of a node that serves rows of any number and arrangement


def row_scales(builder: Builder, source: ir.Value, scales: TokenScales) -> ir.Value:
    """[..., 1]: the least scale that fits each row. Siblings share it."""
    qparams = scales.qparams
    ends = [("ReduceMax", qparams.high), *([("ReduceMin", qparams.low)] if scales.measures_low else [])]
    fitting = [builder.shared_op("Mul", _reduced(builder, op, source), np.float32(1 / end))[0] for op, end in ends]
    return builder.shared_op("Max", *fitting, np.float32(scales.least))[0]


def row_codes(builder: Builder, source: ir.Value, steps: ir.Value, width: int, scales: TokenScales) -> ir.Value:
    """A quantizer with a scale along an axis divides and rounds in one pass, and no range spans the rows."""
    _, zero_point = builder.scale_and_zero_point(scales.qparams)
    by_rows = partial(builder.marked, BY_ROWS)
    rows = by_rows("Reshape", source, np.array([-1, width], np.int64))
    steps = by_rows("Reshape", steps, LAST_AXIS)
    zero_points = by_rows("Expand", zero_point, by_rows("Shape", steps))
    codes = by_rows("QuantizeLinear", rows, steps, zero_points, axis=0)
    return by_rows("Reshape", codes, by_rows("Shape", source), allowzero=1)


def _reduced(builder: Builder, op: str, source: ir.Value) -> ir.Value:
    if builder.model.opset_imports[""] < 18:
        return builder.shared_op(op, source, axes=(-1,))[0]
    return builder.shared_op(op, source, LAST_AXIS)[0]
