"""Made-up models of many shapes, each written as a list of layers that can be built for any format."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper

from quantkit.model.arithmetic import Array


@dataclass(frozen=True)
class Layer:
    """`abs` has no integer kernel, so it ends a stretch. `add` and `mul` join the input of the layer `size` back."""

    op: Literal["conv", "depthwise", "dense", "lstm", "relu", "abs", "sigmoid", "add", "mul", "pool", "prelu", "scale"]
    width: int = 0
    size: int = 1
    groups: int = 1  # this and the next are for `as_function` only
    grows: int = 1  # above 1, the convolution is a transposed one with this stride


@dataclass(frozen=True)
class Layered:
    name: str
    shape: tuple[int, ...]  # of the input, with the channels last
    layers: Sequence[Layer]

    @property
    def is_recurrent(self) -> bool:
        return self.layers[0].op == "lstm"

    def weighted(self) -> Iterator[tuple[Layer, Array, Array]]:
        """Each layer with random weights as [size, size, inputs, outputs], and a bias."""
        random, channels = np.random.default_rng(0), self.shape[-1]
        for layer in self.layers:
            inputs, channels = 1 if layer.op == "depthwise" else channels // layer.groups, layer.width or channels
            outputs = channels * (4 if layer.op == "lstm" else 1)
            weights = random.normal(0, inputs**-0.5 / layer.size, (layer.size, layer.size, inputs, outputs))
            yield layer, weights.astype(np.float32), random.normal(0, 0.1, outputs).astype(np.float32)


def models() -> Iterator[Layered]:
    """From far too small for integer kernels to well past the point where they pay."""
    relu, stop = Layer("relu"), Layer("abs")
    for rows, width in itertools.product((1, 8, 128), (16, 64, 128, 256, 512)):
        dense = Layer("dense", width)
        yield Layered(f"3 dense, {rows}x{width}", (rows, width), [dense, relu] * 3)
        yield Layered(f"4 dense apart, {rows}x{width}", (rows, width), [stop, dense] * 4)
    for rows, (inputs, outputs) in itertools.product((1, 64), ((16, 1024), (1024, 4), (1024, 64), (1024, 1024))):
        yield Layered(f"dense, {rows}x{inputs} to {outputs}", (rows, inputs), [Layer("dense", outputs)])
    for side, width in itertools.product((4, 12, 40), (4, 8, 16, 32, 96)):
        shape, label = (1, side, side, width), f"{side}x{side}x{width}"
        full, point, apart = Layer("conv", width, 3), Layer("conv", width), Layer("depthwise", size=3)
        yield Layered(f"3 conv 3x3, {label}", shape, [full, relu] * 3)
        yield Layered(f"3 conv 1x1, {label}", shape, [point, relu] * 3)
        yield Layered(f"2 conv 3x3 apart, {label}", shape, [full, stop] * 2)
        if width > 4:
            yield Layered(f"3 separable, {label}", shape, [apart, relu, point, relu] * 3)
        if width in (16, 96):
            yield Layered(f"3 depthwise 5x5, {label}", shape, [Layer("depthwise", size=5), relu] * 3)
            yield Layered(f"3 residual, {label}", shape, [point, relu, point, Layer("add", size=3)] * 3 + [point])
            yield Layered(f"3 gated, {label}", shape, [point, Layer("sigmoid"), Layer("mul")] * 3 + [point])
            for op in ("add", "sigmoid"):
                yield Layered(f"6 times {op} between convs, {label}", shape, [point, point, *[Layer(op)] * 6, point])
        if side > 4:
            yield Layered(f"pool between convs, {label}", shape, [point, Layer("pool"), point])
    for side, (inputs, width, size) in itertools.product((28, 96), ((1, 8, 5), (3, 16, 3), (3, 32, 3), (32, 1, 3))):
        first = [Layer("conv", width, size), relu]
        shape, label = (1, side, side, inputs), f"{size}x{size} to {width}, {side}x{side}x{inputs}"
        yield Layered(f"conv {label}", shape, first)
        yield Layered(f"2 conv, pooled, {label}", shape, [*first, Layer("pool"), Layer("conv", 2 * width, size)])
    for steps, width in itertools.product((2, 32), (16, 32, 64, 256)):
        yield Layered(f"LSTM, {steps}x{width}", (steps, 1, width), [Layer("lstm", width)])


def models_for_xla() -> Iterator[Layered]:
    """XLA gains only on wider layers than the other runtimes, and has a slow path for each rarer convolution."""
    relu = Layer("relu")
    for side, width in ((56, 64), (28, 128), (14, 256), (7, 512)):
        shape, label = (1, side, side, width), f"{side}x{side}x{width}"
        block = [Layer("conv", width, 3), relu, Layer("conv", 4 * width), relu, Layer("conv", width)]
        yield Layered(f"bottleneck, {label}", shape, [*block, Layer("add", size=5), relu, Layer("conv", width)])
        yield Layered(f"2 separable, {label}", shape, [Layer("depthwise", size=3), relu, Layer("conv", width)] * 2)
    for rows in (1, 4, 32):
        yield Layered(f"2 dense, {rows}x2048", (rows, 2048), [Layer("dense", 2048), relu] * 2)
    for side, width in ((20, 16), (20, 64), (20, 128), (4, 256), (40, 32)):
        shape, label = (1, side, side, width), f"{side}x{side}x{width}"
        for size in (2, 4):
            grown = Layer("conv", width, size, grows=2)
            yield Layered(f"2 transposed {size}x{size}, {label}", shape, [grown, relu] * 2)
        yield Layered(f"transposed by 4, {label}", shape, [Layer("conv", width, 4, grows=4)])
        for groups in (2, width // 4):
            yield Layered(f"2 conv in {groups} groups, {label}", shape, [Layer("conv", width, 3, groups), relu] * 2)
    for width in (16, 64, 128):
        yield Layered(f"2 conv 3x3x3, 6x12x12x{width}", (1, 6, 12, 12, width), [Layer("conv", width, 3), relu] * 2)


def models_for_litert() -> Iterator[Layered]:
    """XNNPACK runs a PReLU in float alone, and calls a kernel for each pixel where an operand is one of channels."""
    relu, prelu = Layer("relu"), Layer("prelu")
    for side, width in ((96, 16), (64, 24), (48, 32), (48, 64), (24, 128), (12, 256)):
        shape, label = (1, side, side, width), f"{side}x{side}x{width}"
        point, wide, apart = Layer("conv", width), Layer("conv", 4 * width), Layer("depthwise", size=3)
        block = [apart, point, Layer("add", size=2)]
        yield Layered(f"3 separable residual, {label}", shape, [*block, relu] * 3 + [point])
        yield Layered(f"3 separable residual with PReLU, {label}", shape, [*block, prelu] * 3 + [point])
        yield Layered(
            f"2 inverted residual, {label}", shape, [wide, relu, apart, relu, point, Layer("add", size=5)] * 2
        )
        yield Layered(f"3 scaled after a Relu, {label}", shape, [point, relu, Layer("scale")] * 3 + [apart])


def as_onnx(model: Layered, path: Path) -> Path:
    nodes, constants, values = [], dict[str, Array](), ["x"]
    for index, (layer, weights, bias) in enumerate(model.weighted()):
        op, operands, attributes = _onnx_node(layer, weights, bias)
        names = [f"{role}{index}" for role, _ in zip("wb", operands, strict=False)]
        constants |= dict(zip(names, operands, strict=True))
        others = [values[-1 - layer.size]] if layer.op in ("add", "mul") else names
        nodes.append(helper.make_node(op, [values[-1], *others], [f"y{index}"], **attributes))
        values.append(f"y{index}")
    shape = (1, model.shape[3], *model.shape[1:3]) if len(model.shape) == 4 else model.shape
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info(values[-1], onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "model", [x], [y], [numpy_helper.from_array(v, k) for k, v in constants.items()])
    built = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(onnx.shape_inference.infer_shapes(built), path)
    return path


def _onnx_node(layer: Layer, weights: Array, bias: Array) -> tuple[str, list[Array], dict[str, Any]]:
    match layer.op:
        case "conv" | "depthwise":
            attributes = {"pads": [layer.size // 2] * 4, "group": len(bias) if layer.op == "depthwise" else 1}
            return "Conv", [weights.transpose(3, 2, 0, 1), bias], attributes
        case "dense":
            return "Gemm", [weights[0, 0], bias], {}
        case "lstm":
            return "LSTM", [weights[0].swapaxes(1, 2), -weights[0].swapaxes(1, 2)], {"hidden_size": layer.width}
        case "pool":
            return "MaxPool", [], {"kernel_shape": [2, 2], "strides": [2, 2]}
        case _:
            return layer.op.capitalize(), [], {}


def as_function(model: Layered) -> Any:
    """A concrete function of TensorFlow. The model must have no LSTM."""
    import tensorflow as tf

    def forward(x: Any) -> Any:
        values = [x]
        for layer, weights, bias in model.weighted():
            match layer.op:
                case "conv" if layer.grows > 1:
                    grown = (1, x.shape[1] * layer.grows, x.shape[2] * layer.grows, len(bias))
                    x = tf.nn.bias_add(tf.nn.conv2d_transpose(x, weights.swapaxes(2, 3), grown, layer.grows), bias)
                case "conv" if len(model.shape) == 5:
                    x = tf.nn.bias_add(tf.nn.conv3d(x, np.stack([weights] * layer.size), [1] * 5, "SAME"), bias)
                case "conv":
                    x = tf.nn.bias_add(tf.nn.conv2d(x, weights, 1, "SAME"), bias)
                case "depthwise":
                    x = tf.nn.bias_add(tf.nn.depthwise_conv2d(x, weights.swapaxes(2, 3), [1] * 4, "SAME"), bias)
                case "dense":
                    x = tf.nn.bias_add(x @ weights[0, 0], bias)
                case "prelu":
                    x = tf.nn.relu(x) - bias * tf.nn.relu(-x)
                case "scale":
                    x = x * (1 + bias)
                case "pool":
                    x = tf.nn.max_pool2d(x, 2, 2, "VALID")
                case "add" | "mul":
                    x = x + values[-1 - layer.size] if layer.op == "add" else x * values[-1 - layer.size]
                case _:
                    x = {"relu": tf.nn.relu, "abs": tf.abs, "sigmoid": tf.sigmoid}[layer.op](x)
            values.append(x)
        return x

    return tf.function(forward, autograph=False).get_concrete_function(tf.TensorSpec(model.shape, name="x"))


def as_tflite(model: Layered, path: Path) -> Path:
    import tensorflow as tf
    import tf_keras

    if model.is_recurrent:  # only Keras 2 gives the converter its fused LSTM
        steps, _, width = model.shape
        layers = [tf_keras.Input((steps, width), batch_size=1), tf_keras.layers.LSTM(width, return_sequences=True)]
        converter = tf.lite.TFLiteConverter.from_keras_model(tf_keras.Sequential(layers))
    else:
        converter = tf.lite.TFLiteConverter.from_concrete_functions([as_function(model)], tf.Module())
    path.write_bytes(converter.convert())
    return path
