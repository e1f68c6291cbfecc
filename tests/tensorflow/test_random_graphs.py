"""Seeded random graphs over the operator tables."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.backends.tensorflow.library import quiet
from quantkit.model.fidelity import decibels
from tests.tensorflow.harness import normal, prepared_outputs, quantized, tf, traced


def filter(rng, size, inputs, outputs):
    return (rng.standard_normal((size, size, inputs, outputs)) / np.sqrt(size * size * inputs)).astype("f")


def vector(rng, x):
    return rng.uniform(0.5, 1.5, x.shape[-1]).astype("f")


def conv(rng, x, channels=None, stride=1):
    size = int(rng.integers(1, 4))
    return tf.nn.conv2d(x, filter(rng, size, x.shape[-1], channels or int(rng.choice([3, 4, 16]))), stride, "SAME")


def batch_norm(rng, x):
    return tf.compat.v1.nn.fused_batch_norm(x, *(vector(rng, x) for _ in range(4)), is_training=False)[0]


def upsample(rng, x):
    shape = [tf.shape(x)[0], 2 * x.shape[1], 2 * x.shape[2], 4]
    return tf.nn.conv2d_transpose(x, filter(rng, 2, 4, x.shape[-1]), shape, 2, "SAME")


STEPS = [
    conv,
    batch_norm,
    upsample,
    lambda rng, x: conv(rng, x, stride=2),
    lambda rng, x: tf.nn.depthwise_conv2d(x, filter(rng, 3, x.shape[-1], 1), [1] * 4, "SAME"),
    lambda rng, x: tf.einsum("bhwc,cd->bhwd", x, filter(rng, 1, x.shape[-1], 5)[0, 0]),
    lambda rng, x: tf.nn.relu(x + conv(rng, tf.nn.relu(conv(rng, x)), x.shape[-1])),
    lambda rng, x: conv(rng, x, 4) + conv(rng, x, 4),
    lambda rng, x: x * tf.sigmoid(tf.reduce_mean(x, [1, 2], keepdims=True)),
    lambda rng, x: tf.concat([x, conv(rng, x)], -1),
    lambda rng, x: x * vector(rng, x) - vector(rng, x),
    lambda rng, x: tf.nn.relu6(x * 3 + 1),
    lambda rng, x: tf.nn.leaky_relu(x),
    lambda rng, x: tf.tanh(x),
    lambda rng, x: tf.nn.max_pool2d(x, 3, 2, "SAME"),
    lambda rng, x: tf.nn.avg_pool2d(x, 2, 1, "SAME"),
    lambda rng, x: tf.pad(x, [[0, 0], [1, 0], [0, 2], [0, 0]]),
    lambda rng, x: tf.transpose(x, [0, 2, 1, 3]),
    lambda rng, x: tf.reshape(x, [tf.shape(x)[0], -1, 1, x.shape[-1]]),
    lambda rng, x: tf.reduce_max(x, 2, keepdims=True),
    lambda rng, x: x[:, ::2],
]


def network(steps, seed):
    def net(x):
        rng = np.random.default_rng(seed)
        tensors = [conv(rng, x)]
        for step in steps:
            y = STEPS[step](rng, tensors[-1])
            tensors.append(tf.ensure_shape(y, [None, *shape_of(tensors[-1], y)]))
        return [conv(rng, tensors[-1]), tensors[int(rng.integers(len(tensors)))]]

    return traced(net, (None, 6, 5, 3))


def shape_of(x, y):
    """TensorFlow cannot see through a reshape with both an open batch and a -1."""
    return [size or x.shape[1] * x.shape[2] for size in y.shape[1:]]


def contents(artifact):
    folder = getattr(artifact, "folder", None)
    if not folder:
        return artifact.native()
    return {file.name: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def sqnr(expected, actual):
    return decibels(float(np.square(expected).sum()), float(np.square(expected - actual).sum()))


@settings(max_examples=16)
@given(
    st.lists(st.integers(0, len(STEPS) - 1), min_size=3, max_size=7),
    st.integers(0, 999),
    st.sampled_from(["xla", "onednn", "stablehlo", "stablehlo-quant"]),
)
def test_random_graph(steps, seed, target):
    rows = [normal(16, 6, 5, 3, seed=seed)]
    with quiet():
        model = network(steps, seed)
        expected = [y.numpy() for y in model(rows[0])]
    result = quantized(model, rows, target, "default")
    for prepared, wanted in zip(prepared_outputs(result.backend, result.samples[0]), expected, strict=True):
        np.testing.assert_allclose(prepared, wanted, rtol=1e-3, atol=1e-4)
    (fused,), (plain,) = result.run(), result.run(plain=True)
    for index, wanted in enumerate(expected):
        assert sqnr(wanted, fused[f"output_{index}"]) > 20
        assert sqnr(plain[f"output_{index}"], fused[f"output_{index}"]) > 25
    assert contents(quantized(model, rows, target, "default").artifact) == contents(result.artifact)
