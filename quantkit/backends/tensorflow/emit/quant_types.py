"""Integer kernels on StableHLO's `!quant.uniform` types.

TensorFlow has no such types, so a node carries its result's as an attribute, for the StableHLO writer to read.
"""

import numpy as np

from quantkit.backends.tensorflow import ops
from quantkit.backends.tensorflow.emit.arithmetic import Kernels, Product, as_filter, clamp_codes, clamped, known_pads
from quantkit.backends.tensorflow.emit.xla import convolution, dot, mirrored, spread_out
from quantkit.backends.tensorflow.flow import Builder, Node, tf
from quantkit.model.arithmetic import Array, IntType, QParams, QuantizedWeights
from quantkit.model.graph import Kind

ELEMENT = "_element"


class QuantTypeKernels(Kernels):
    type = IntType.I8

    def quantize(self, build: Builder, values: str, qparams: QParams) -> str:
        return _typed(build, build("Cast", values, DstT=tf.as_dtype(qparams.type.dtype)), _activation(qparams))

    def dequantize(self, build: Builder, codes: str, qparams: QParams) -> str:
        return build.cast(codes, tf.float32)

    def port(self, build: Builder, placeholder: str, qparams: QParams) -> None:
        super().port(build, placeholder, qparams)
        _typed(build, placeholder, _activation(qparams))

    def constant(self, build: Builder, values: Array, qparams: QParams) -> str:
        return _typed(build, super().constant(build, values, qparams), _activation(qparams))

    def select(self, build: Builder, node: Node, codes: str, qparams: QParams) -> str:
        return _typed(build, super().select(build, node, codes, qparams), _activation(qparams))

    def float_weights(
        self, build: Builder, weights: QuantizedWeights, layout: ops.Layout, shape: tuple[int, ...]
    ) -> str:
        """A type has scales along one axis, so a depthwise filter is stored with its two channel axes joined."""
        joined = (*shape[:-2], 1, shape[-2] * shape[-1]) if layout == "depthwise" else shape
        layout = "filter" if layout == "depthwise" else layout
        axis = {"rows": 0, "transposed_filter": len(shape) - 2}.get(layout, len(shape) - 1)
        codes = self._weights(build, weights, layout, ops.as_stored(weights.codes, layout, joined), axis)
        values = build.cast(codes, tf.float32)
        return values if joined == shape else build("Reshape", values, np.array(shape, np.int32))

    def product(self, build: Builder, product: Product) -> str:
        weights = product.weights
        window = product.unit.window
        cells = product.codes
        last = len(product.input_shape or (None, None)) - 1
        if window is None:
            sums = dot(build, cells, self._weights(build, weights, "rows", weights.codes[0], 0), last + 1)
        else:
            codes = weights.codes
            form = "filter"
            source = product.plan.inputs[0]
            if product.unit.kind is Kind.CONV_TRANSPOSE:
                codes = mirrored(codes, window)
                form = "mirrored"
                cells, window = spread_out(build, product, self.constant(build, np.zeros(()), source))
                _typed(build, cells, _activation(source))
            filter = self._weights(build, weights, form, as_filter(codes, window), last)
            pads = known_pads(window, product.input_shape)
            sums = convolution(build, cells, filter, window, len(codes), product.output_shape, pads)
        scales = product.scales if weights.per_channel else product.scales[:1]
        wide = _uniform("i32", scales, last if weights.per_channel else None)
        bias_type = _uniform("i32", scales, 0 if weights.per_channel else None)
        bias = _typed(build, build.constant(product.bias.astype(np.int32), "bias"), bias_type)
        sums = _typed(build, build("AddV2", _typed(build, sums, wide), bias), wide)
        qparams = product.output
        if qparams and clamp_codes(qparams, product.clamp) == (qparams.type.low, qparams.type.high):
            return self.quantize(build, sums, qparams)
        values = clamped(build, build.cast(sums, tf.float32), product.clamp)
        return self.quantize(build, values, qparams) if qparams else values

    def _weights(self, build: Builder, weights: QuantizedWeights, form: str, codes: Array, axis: int) -> str:
        storage = "i8<-127:127>" if weights.type is IntType.I8_NARROW else "i8"
        scales = weights.scale.ravel() if weights.per_channel else weights.scale.ravel()[:1]
        constant = self.stored(build, weights, f"typed {form}", codes)
        return _typed(build, constant, _uniform(storage, scales, axis if weights.per_channel else None))


def _typed(build: Builder, tensor: str, element: str) -> str:
    build.flow.producer(tensor).set(**{ELEMENT: element})
    return tensor


def _activation(qparams: QParams) -> str:
    storage = "u8" if qparams.type is IntType.U8 else "i8"
    return f"!quant.uniform<{storage}:f32, {qparams.scale:.9e}:{qparams.zero_point}>"


def _uniform(storage: str, scales: Array, axis: int | None) -> str:
    listed = ",".join(f"{scale:.9e}" for scale in scales)
    if axis is None:
        return f"!quant.uniform<{storage}:f32, {listed}>"
    return f"!quant.uniform<{storage}:f32:{axis}, {{{listed}}}>"
