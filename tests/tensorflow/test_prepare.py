"""Each rewrite keeps the float function and leaves the units that it should."""

import numpy as np
import pytest

from quantkit.backends.tensorflow.library import require
from tests.tensorflow.harness import normal, opened, prepared_outputs, samples_for, tf, traced

IMAGE, ROWS = (2, 6, 6, 3), (2, 5, 6)
FIRST, LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def conv(x, channels=4):
    return tf.nn.conv2d(x, normal(3, 3, x.shape[-1], channels), 1, "SAME")


def batch_norm(x, axis=-1):
    n, layout = x.shape[axis], "NHWC" if axis == -1 else "NCHW"
    statistics = normal(n), normal(n, seed=1), normal(n, seed=2), np.abs(normal(n, seed=3)) + 0.1
    return tf.compat.v1.nn.fused_batch_norm(x, *statistics, is_training=False, data_format=layout)[0]


def channels_first(x):
    x = tf.pad(tf.transpose(x, FIRST), [[0, 0], [0, 0], [1, 0], [2, 1]])
    x = tf.nn.conv2d(x, normal(3, 2, 3, 4), [1, 1, 2, 1], "VALID", data_format="NCHW")
    x = tf.nn.relu(batch_norm(tf.nn.bias_add(x, normal(4), "NCHW"), 1))
    return tf.transpose(tf.nn.max_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID", "NCHW"), LAST)


def channels_first_in_numpy_order(x):
    x = tf.nn.conv2d(tf.pad(x, [[0, 0], [1, 0], [2, 1], [0, 0]]), normal(3, 2, 3, 4), [2, 1], "VALID")
    return tf.nn.max_pool2d(tf.nn.relu(batch_norm(x + normal(4))), [1, 2], [1, 2], "VALID")


def read_twice(x):
    y = conv(x)
    return tf.nn.relu(y * normal(4)) + y


def in_bfloat16(x):
    return tf.cast(tf.cast(x, tf.bfloat16) @ tf.cast(tf.constant(normal(6, 4)), tf.bfloat16), tf.float32)


CASES = {
    "fused batch norm": (IMAGE, lambda x: tf.nn.relu(batch_norm(conv(x) + normal(4))), ["Conv2D"]),
    "depthwise multiplier": (
        IMAGE,
        lambda x: batch_norm(tf.nn.depthwise_conv2d(x, normal(3, 3, 3, 2), [1] * 4, "SAME")),
        ["DepthwiseConv2dNative"],
    ),
    "transposed": (
        IMAGE,
        lambda x: batch_norm(tf.nn.conv2d_transpose(x, normal(2, 2, 3, 3), [2, 12, 12, 3], 2, "SAME")),
        ["Conv2DBackpropInput"],
    ),
    "scales and shifts": (IMAGE, lambda x: tf.maximum(0.0, (2 * conv(x) - normal(1, 1, 4)) / normal(4)), ["Conv2D"]),
    "shift by position": (IMAGE, lambda x: conv(x, 6) + normal(6, 1), ["Conv2D", "AddV2"]),
    "shift that adds an axis": ((2, 6), lambda x: x @ normal(6, 4) + normal(3, 1, 4), ["MatMul", "AddV2"]),
    "subtracted from": (IMAGE, lambda x: normal(4) - conv(x), ["Conv2D", "Sub"]),
    "scale after relu": (IMAGE, lambda x: tf.nn.relu(conv(x)) * -2, ["Conv2D", "Mul"]),
    "second reader": (IMAGE, read_twice, ["Conv2D", "Mul", "AddV2"]),
    "transposes cancel": (
        IMAGE,
        lambda x: conv(tf.transpose(tf.tanh(tf.transpose(x, FIRST)), LAST)),
        ["Tanh", "Conv2D"],
    ),
    "conv1d": (
        ROWS,
        lambda x: tf.nn.relu(tf.nn.conv1d(x, normal(3, 6, 4), 1, "SAME") + normal(4)),
        ["ExpandDims", "Conv2D", "Squeeze"],
    ),
    "reshape mixes channels": (
        (2, 6),
        lambda x: tf.reshape(x @ normal(6, 4), [4, 2]) * normal(4, 1),
        ["MatMul", "Reshape", "Mul"],
    ),
    "einsum to heads": (
        ROWS,
        lambda x: tf.einsum("abc,cde->abde", x, normal(6, 2, 3)) + normal(2, 3),
        ["BatchMatMulV2", "Reshape"],
    ),
    "einsum from heads": (
        IMAGE,
        lambda x: tf.einsum("...cd,dec->...e", x, normal(3, 4, 6)),
        ["Reshape", "BatchMatMulV2"],
    ),
    "weights on the left": ((6, 2), lambda x: tf.matmul(normal(4, 6), x), ["Transpose", "BatchMatMulV2", "Transpose"]),
    "transposed data": ((6, 2), lambda x: tf.matmul(x, normal(4, 6), True, True), ["Transpose", "BatchMatMulV2"]),
    "weights with a batch axis": (ROWS, lambda x: tf.matmul(x, normal(1, 6, 4)), ["BatchMatMulV2"]),
    "channels first": (IMAGE, channels_first, ["Conv2D", "MaxPool"]),
    "bfloat16 casts": ((2, 6), in_bfloat16, ["MatMul"]),
}
SAME_FUNCTION = {channels_first: channels_first_in_numpy_order, in_bfloat16: lambda x: x @ normal(6, 4)}


@pytest.mark.parametrize("case", CASES)
def test_rewrite(case):
    shape, function, expected_ops = CASES[case]
    backend, x = opened(traced(function, shape)), normal(*shape)
    assert [unit.op for unit in backend.graph.units] == expected_ops
    (output,) = prepared_outputs(backend, samples_for(backend, [x])[0])
    np.testing.assert_allclose(output, SAME_FUNCTION.get(function, function)(tf.constant(x)), rtol=1e-4, atol=1e-4)


def test_keras_layers_become_one_unit_each_under_their_names():
    keras = require("keras")
    layers = [
        keras.layers.Conv2D(4, 3, name="stem"),
        keras.layers.BatchNormalization(moving_mean_initializer="ones", beta_initializer="random_normal"),
        keras.layers.ReLU(6),
        keras.layers.Flatten(),
        keras.layers.Dense(3, "relu", name="head", bias_initializer="ones"),
    ]
    model, x = keras.Sequential([keras.Input(IMAGE[1:]), *layers]), normal(*IMAGE)
    backend = opened(model)
    stem, _, head = backend.graph.units
    assert ("stem" in stem.name, stem.clamp, "head" in head.name, head.clamp) == (True, (0, 6), True, (0, np.inf))
    np.testing.assert_allclose(prepared_outputs(backend, samples_for(backend, [x])[0])[0], model(x), atol=1e-5)


def test_only_operators_that_keep_the_last_axis_apart_keep_channels():
    operators = {
        "spatial_mean": (lambda x: tf.reduce_mean(x, [1, 2]), True),
        "channel_mean": (lambda x: tf.reduce_mean(x, -1), False),
        "rows": (lambda x: tf.reshape(x, [-1, 4]), True),
        "flat": (lambda x: tf.reshape(x, [1, -1]), False),
        "swap": (lambda x: tf.transpose(x, [0, 1, 3, 2]), False),
        "pad": (lambda x: tf.pad(x, [[0, 0], [1, 1], [0, 0], [0, 0]]), True),
        "pad_with_ones": (lambda x: tf.pad(x, [[0, 0], [1, 1], [0, 0], [0, 0]], constant_values=1), False),
        "sum": (lambda x: x + x, True),
        "shift": (lambda x: x + normal(4), False),
        "square": (lambda x: x * x, False),
        "reversed": (lambda x: x[..., ::-1], False),
        "pool": (lambda x: tf.nn.avg_pool2d(x, 2, 2, "SAME"), True),
    }
    graph = opened(traced(lambda x: {name: row[0](x) for name, row in operators.items()}, (1, 4, 4, 4))).graph
    found = [graph.producers[tensor].keeps_channels for tensor in graph.outputs]
    assert dict(zip(operators, found, strict=True)) == {name: row[1] for name, row in operators.items()}


def test_aggregators_give_the_finite_extremes_and_flag_the_rest():
    backend = opened(traced(lambda x: tf.math.log(x), (None,)))
    (tensor,), rows = backend.graph.outputs, [np.float32([1, 0, np.e, -1]), np.float32([np.e]), np.float32([])]
    with backend.observe((), [tensor]) as observe:
        broken, clean, empty = (observe(sample)[tensor] for sample in samples_for(backend, rows))
    np.testing.assert_allclose(broken, [0, 1, np.nan], atol=1e-6)
    np.testing.assert_allclose(clean, 1, atol=1e-6)
    assert empty.size == 0
