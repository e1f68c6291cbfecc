"""The integer arithmetic of a static unit in NumPy, cell by cell, with nothing folded or rearranged."""

import numpy as np

from quantkit.model.graph import Kind


def reference_codes(unit, plan, values, output_shape):
    """The unit's result in steps of its output scale, counted from the zero point."""
    source, target, weights = plan.inputs[0], plan.outputs[0], plan.weights
    x = source.quantize(values).astype(np.int64) - source.zero_point
    w = weights.codes.astype(np.int64) - weights.zero_point
    sums = x @ w[0].T if unit.window is None else _convolve(unit, x, w, output_shape)
    sums = sums + (0 if plan.bias_codes is None else plan.bias_codes)
    real = np.clip(sums * (source.scale * weights.scale.ravel().astype(np.float64)), *unit.clamp)
    return target.quantize(real).astype(np.int64) - target.zero_point


def _convolve(unit, x, w, output_shape):
    window, (groups, out, _) = unit.window, w.shape
    w = w.reshape(groups, out, *window.size, -1)
    transposed = unit.kind is Kind.CONV_TRANSPOSE
    wide, narrow = (output_shape, x.shape) if transposed else (x.shape, output_shape)
    wide, narrow = np.array(wide[1:-1]), np.array(narrow[1:-1])
    overhang = (narrow - 1) * window.strides + (np.array(window.size) - 1) * window.dilations + 1 - wide
    before = np.maximum(overhang, 0) // 2 if window.pads is None else np.array(window.pads)[:, 0]
    sums = np.zeros(output_shape, np.int64)
    for cell in np.ndindex(*narrow):
        for tap in np.ndindex(*window.size):
            other = np.array(cell) * window.strides + np.array(tap) * window.dilations - before
            if (other >= 0).all() and (other < wide).all():
                read, written = (cell, other) if transposed else (other, cell)
                channels = x[:, *read].reshape(len(x), groups, -1)
                sums[:, *written] += np.einsum("bgi,goi->bgo", channels, w[:, :, *tap]).reshape(len(x), -1)
    return sums
