"""Writes matrix products with constant weights, lookups in tables and recurrent layers."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.emit_builder import MICROSOFT, Builder
from quantkit.backends.onnx.emit_weights import (
    dequantized_rows,
    folded_at_load,
    offsets,
    row_grid,
    static_bias,
    stored_codes,
)
from quantkit.backends.onnx.ops import rank
from quantkit.model.arithmetic import QuantizedWeights
from quantkit.model.graph import Mode, Unit
from quantkit.model.plan import UnitPlan

_LAST_AXIS = np.array([-1], np.int64)


def write_matmul(builder: Builder, unit: Unit, plan: UnitPlan, as_operator: bool, is_table: bool) -> None:
    """`is_table`: lookups read the same weights, so they are stored by rows and turned when the model loads."""
    weights = plan.weights
    assert weights
    original = builder.values[unit.inputs[0]]
    source = builder.scaled(original, plan.input_factors, 0)
    if plan.input_offsets is not None:
        offset = builder.constant(plan.input_offsets, key=("offsets", plan.input_offsets.tobytes()))
        (source,) = builder.shared_op("Add", source, offset)
    if is_table:
        codes = builder.op("Transpose", stored_codes(builder, weights, weights.codes[0], "rows"), perm=[1, 0])
    else:
        codes = stored_codes(builder, weights, weights.codes[0].T, "columns")
    if plan.mode is Mode.DYNAMIC:
        result = _dynamic(builder, unit, plan, source, codes)
    elif plan.mode is Mode.WEIGHT_ONLY:
        result = builder.op("MatMul", source, _float_weights(builder, weights, codes, is_table), name=unit.name)
        result = _plus(builder, result, plan)
    elif as_operator and plan.outputs and plan.bias is None:
        (reads,), (writes,) = plan.inputs, plan.outputs
        operands = (
            builder.codes(source, reads),
            *builder.grid(reads),
            codes,
            *row_grid(weights),
            *builder.grid(writes),
        )
        product = builder.clamped_codes(builder.op("QLinearMatMul", *operands, name=unit.name), writes, unit.clamp)
        builder.define_codes(unit.outputs[0], product, writes)
        return
    elif as_operator:
        (reads,) = plan.inputs
        product = _integer_product(builder, unit, weights, codes, builder.codes(source, reads), *builder.grid(reads))
        result = _plus(builder, product, plan)
    else:
        source = builder.dequantized(builder.codes(source, plan.inputs[0]), plan.inputs[0])
        matrix, bias = dequantized_rows(builder, weights, codes, axis=1), static_bias(builder, plan)
        if unit.op == "Gemm" or rank(original) == 2:
            result = builder.op("Gemm", source, matrix, bias, name=unit.name)
        else:
            result = builder.op("MatMul", source, matrix, name=unit.name)
            result = result if bias is None else builder.op("Add", result, bias)
    if plan.outputs:
        builder.define_codes(unit.outputs[0], builder.rounded(result, plan.outputs[0], unit.clamp), plan.outputs[0])
    else:
        builder.define(unit.outputs[0], builder.clamped(result, unit.clamp))


def _plus(builder: Builder, product: ir.Value, plan: UnitPlan) -> ir.Value:
    return product if plan.bias is None else builder.op("Add", product, plan.bias)


def _integer_product(
    builder: Builder, unit: Unit, weights: QuantizedWeights, matrix: ir.Value, *quantized: ir.Value
) -> ir.Value:
    """The standard spelling of what the runtime fuses into one kernel with a float result."""
    codes, scale, zero_point = quantized
    scales, zero_points = row_grid(weights)
    zero_points = zero_points if zero_points.any() else np.zeros((), zero_points.dtype)
    sums = builder.op("MatMulInteger", codes, matrix, zero_point, zero_points, name=unit.name)
    step = builder.op("Mul", scale, builder.constant(scales, key=(weights, "scales")))
    return folded_at_load(builder, sums, step, None)


def _dynamic(builder: Builder, unit: Unit, plan: UnitPlan, source: ir.Value, codes: ir.Value) -> ir.Value:
    assert plan.weights
    peaks = None
    if plan.row_floor is not None:
        highs, lows = (_row_reduction(builder, op, source) for op in ("ReduceMax", "ReduceMin"))
        (peaks,) = builder.shared_op("Max", highs, builder.shared_op("Neg", lows)[0], np.float32(plan.row_floor))
        (source,) = builder.shared_op("Mul", source, builder.shared_op("Reciprocal", peaks)[0])
    quantized = builder.shared_op("DynamicQuantizeLinear", source, count=3)
    product = _integer_product(builder, unit, plan.weights, codes, *quantized)
    return _plus(builder, product if peaks is None else builder.op("Mul", product, peaks), plan)


def _row_reduction(builder: Builder, op: str, source: ir.Value) -> ir.Value:
    if builder.model.opset_imports[""] < 18:
        return builder.shared_op(op, source, axes=(-1,))[0]
    return builder.shared_op(op, source, _LAST_AXIS)[0]


def _block_grid(builder: Builder, weights: QuantizedWeights, *, by_rows: bool) -> tuple[ir.Value, ir.Value | None]:
    scale, zero_point = (part[0] if by_rows else part[0].T for part in (weights.scale, weights.zero_point))
    scales = builder.constant(scale, key=(weights, "block scales", by_rows))
    if not zero_point.any():
        return scales, None
    return scales, builder.constant(zero_point.astype(ml_dtypes.int4), key=(weights, "block zero points", by_rows))


def _float_weights(builder: Builder, weights: QuantizedWeights, codes: ir.Value, is_table: bool) -> ir.Value:
    """The runtime fuses this DequantizeLinear and its MatMul into MatMulNBits."""
    if not weights.block_size:
        return dequantized_rows(builder, weights, codes, axis=1)
    grid = _block_grid(builder, weights, by_rows=is_table)
    turned = (builder.op("Transpose", part, perm=[1, 0]) if part and is_table else part for part in grid)
    return builder.op("DequantizeLinear", codes, *turned, axis=0, block_size=weights.block_size)


def write_lookup(builder: Builder, unit: Unit, plan: UnitPlan) -> None:
    weights, indices = plan.weights, builder.node.inputs[1]
    assert weights
    table = stored_codes(builder, weights, weights.codes[0], "rows")
    if weights.block_size:
        grid = _block_grid(builder, weights, by_rows=True)
        options = {"block_size": weights.block_size, "gather_axis": 0, "quantize_axis": 1}
        rows = builder.op("GatherBlockQuantized", table, indices, *grid, name=unit.name, domain=MICROSOFT, **options)
    else:
        scale, zero_point = row_grid(weights)
        scales: ir.Value = builder.constant(scale, key=(weights, "scales"))
        shift = None if (values := offsets(zero_point)) is None else builder.constant(values)
        if scale.ndim:
            scales, shift = _per_row(builder, scales, indices), shift and _per_row(builder, shift, indices)
        rows = folded_at_load(builder, builder.op("Gather", table, indices, name=unit.name), scales, shift)
    builder.define(unit.outputs[0], builder.scaled(rows, plan.output_factors, 0))


def _per_row(builder: Builder, vector: ir.Value, indices: ir.Value | None) -> ir.Value:
    return builder.op("Unsqueeze", builder.op("Gather", vector, indices), _LAST_AXIS)


def write_recurrent(builder: Builder, unit: Unit, plan: UnitPlan) -> None:
    weights, node = plan.weights, builder.node
    assert weights
    matrices, grids = [], []
    for group, value in enumerate(node.inputs[1:3]):
        assert value and value.const_value
        directions, rows, k = value.const_value.shape.numpy()
        codes = weights.codes[group, :, :k].reshape(directions, rows, k)
        scale, zero_point = (part[group].reshape(directions, rows) for part in (weights.scale, weights.zero_point))
        if plan.mode is Mode.DYNAMIC and np.ptp(zero_point) == 0:  # the kernel takes one zero point
            matrices.append(stored_codes(builder, weights, codes.swapaxes(1, 2), f"columns {group}"))
            grids += [scale, zero_point.astype(codes.dtype)]
        else:
            stored = stored_codes(builder, weights, codes, f"rows {group}")
            matrices.append(folded_at_load(builder, stored, scale[..., None], offsets(zero_point[..., None])))
    if grids:
        rest = [*node.inputs[3:], *[None] * (8 - len(node.inputs))]
        operands = (node.inputs[0], *matrices, *rest, *grids)
        results = builder.like_original(*operands, op="DynamicQuantizeLSTM", domain=MICROSOFT, layout=None)
    else:
        results = builder.like_original(node.inputs[0], *matrices)
    for old, new in zip(list(node.outputs), results, strict=True):
        if old.name:
            builder.define(old.name, new)
