"""An app may resize an input against its declared shape. The result then answers as its source does, or refuses."""

import numpy as np
import pytest

from tests.tflite.nets import RELU, VALID, Net, nodes_of, ops_of, quantize, run, worst_error


def assert_same_at(shape, net, model, quantized):
    sample = [net.rng.uniform(-1, 1, shape).astype(np.float32)]
    for plain in (False, True):
        (expected,), (actual,) = run(model, sample, plain), run(quantized, sample, plain)
        assert actual.shape == expected.shape
        assert worst_error([[expected]], [[actual]]) < 0.05


def padded_conv(net, x, channels):
    """As Keras's applications spell a stride of 2."""
    padded = net.op("PAD", x, [[0, 0], [0, 1], [0, 1], [0, 0]])
    return net.conv(padded, channels, stride=2, padding=VALID, activation=RELU)


@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
def test_a_fully_convolutional_model_takes_any_size(mode):
    net = Net()
    x = net.conv(net.input((1, 16, 16, 3)), 16, stride=2)
    model = net.build(net.pool("AVERAGE_POOL_2D", padded_conv(net, x, 8), size=4, padding=VALID))
    quantized = quantize(model, net.samples(), mode=mode).model
    for shape in [(1, 16, 16, 3), (1, 32, 32, 3), (2, 21, 37, 3)]:
        assert_same_at(shape, net, model, quantized)


@pytest.mark.parametrize("channels", [8, 16])
def test_a_classifier_keeps_its_folded_stem_at_other_sizes(channels):
    net = Net()
    x = padded_conv(net, net.input((1, 16, 16, 3)), channels)
    model = net.build(net.dense(net.op("MEAN", padded_conv(net, x, 64), [1, 2], table="Reducer")))
    result = quantize(model, net.samples(64, -1.5, 1.5))
    assert nodes_of(result.model, "CONV_2D")[0].inputs[1].dims[-1] > 3
    for shape in [(1, 32, 32, 3), (1, 8, 32, 3), (3, 15, 20, 3)]:
        assert_same_at(shape, net, model, result.model)
    assert run(result.model, [net.normal(0, 16, 16, 3)], plain=True)[0].shape == (0, 8)
    assert "no multiple of" in result.report.notes[0]
    with pytest.raises(RuntimeError):
        run(result.model, [net.normal(2, 16, 15, 3)])


def test_a_model_that_needs_its_size_keeps_the_plainest_forms():
    net = Net()
    x = net.pool("AVERAGE_POOL_2D", padded_conv(net, net.input((1, 16, 16, 3)), 16), size=8, stride=8, padding=VALID)
    model = net.build(net.dense(net.reshape(x, -1, 16)))
    result = quantize(model, net.samples())
    assert ops_of(result.model)[1:-1] == ["RESHAPE", "CONV_2D", "MEAN", "RESHAPE", "FULLY_CONNECTED"]
    assert not result.report.notes
    assert_same_at((3, 16, 16, 3), net, model, result.model)


def test_a_sequence_that_is_squeezed_keeps_its_length_open():
    net = Net()
    x = net.conv(net.op("EXPAND_DIMS", net.input((None, 12, 16)), 1), 8)
    model = net.build(net.op("SQUEEZE", x, table="Squeeze", squeezeDims=[1]))
    assert_same_at((2, 24, 16), net, model, quantize(model, net.samples()).model)


@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
def test_a_classifier_with_an_open_batch_size_takes_an_empty_batch(mode):
    net = Net()
    x = net.conv(net.input((None, 16, 16, 3)), 8, stride=2)
    model = net.build(net.dense(net.op("MEAN", net.conv(x, 16), [1, 2], table="Reducer")))
    quantized = quantize(model, net.samples(4), mode=mode).model
    for plain in (False, True):
        assert run(quantized, [net.normal(0, 16, 16, 3)], plain)[0].shape == (0, 8)
