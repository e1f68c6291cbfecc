"""Dead channels and unread pixels in TensorFlow. tests/onnx/test_trimming.py holds the analysis to its rules."""

import numpy as np
import pytest

from tests.tensorflow.harness import RUNNABLE, normal, opened, quantized, samples_for, tf, traced

LIVE = np.arange(32) % 2 == 0


def weights(*shape, dead=False):
    values = normal(*shape) / np.float32(np.sqrt(np.prod(shape[:-1])))
    return values * np.where(LIVE, 1, 1e-20).astype(np.float32) if dead else values


def conv(x, size, outputs, stride=1, dead=False):
    return tf.nn.conv2d(x, weights(size, size, x.shape[-1], outputs, dead=dead), stride, "SAME") + normal(outputs) / 4


def network(x):
    short = tf.nn.relu(conv(x, 1, 8))
    x = tf.nn.relu6(conv(short, 3, 32, dead=True))
    x = tf.nn.relu(conv(x * tf.sigmoid(x), 1, 8) + short)
    x = tf.nn.leaky_relu(conv(x, 1, 32, stride=2, dead=True))
    x = tf.nn.depthwise_conv2d(x, normal(2, 2, 32, 1), [1] * 4, "VALID")
    x = tf.reshape(tf.reduce_mean(tf.concat([x, tf.tanh(x)], -1), [1, 2], keepdims=True), [-1, 64])
    return tf.matmul(x, weights(64, 5).T, transpose_b=True) + normal(5)


def test_the_trimmed_graph_answers_the_same_at_any_size():
    backend = opened(traced(network, (None, None, None, 3)))
    rows = [normal(2, height, width, 3) for height, width in ((8, 6), (7, 9))]
    with backend.prepared.open() as runner:
        for x, sample in zip(rows, samples_for(backend, rows), strict=True):
            np.testing.assert_allclose(*runner.run(sample).values(), network(x), atol=1e-5)
    shapes = [unit.weights.shape for unit in backend.graph.units if unit.weights]
    assert shapes == [(1, 8, 3), (1, 16, 72), (1, 8, 16), (1, 16, 8), (16, 1, 4), (1, 5, 32)]
    assert [unit.window.strides for unit in backend.graph.units if unit.op == "Conv2D"][1:] == [(2, 2), (1, 1), (1, 1)]


@pytest.mark.parametrize("target", RUNNABLE)
def test_each_target_runs_it_in_integer(target):
    rows = [normal(1, 8, 7, 3, seed=seed) for seed in range(8)]
    result = quantized(traced(network, (1, 8, 7, 3)), rows, target)
    expected = np.array([network(x) for x in rows])
    np.testing.assert_allclose(result.outputs(), expected, atol=0.03 * np.ptp(expected))
    assert set(result.modes("Conv2D", "MaxPool")) == {"static"}
