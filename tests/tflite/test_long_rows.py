"""A PAD of few channels runs along whole rows, and gives the same values."""

import numpy as np
import pytest

from quantkit.model.plan import Plan
from tests.tflite.nets import VALID, Net, assert_close, backend_of, nodes_of, quantize, run

AMOUNTS = [[0, 0], [1, 2], [3, 1], [0, 0]]


def of_fixed_size(net, channels):
    return net.conv(net.binary("MUL", net.input((None, 5, 6, 8)), net.normal(5, 6, 1)), channels)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_pad_of_few_channels_has_one_axis_less(channels):
    net = Net()
    model = net.build(net.op("PAD", of_fixed_size(net, channels), AMOUNTS))
    written, sample = backend_of(model).emit(Plan(units={})).native(), [net.normal(2, 5, 6, 8)]
    assert nodes_of(written, "PAD")[0].inputs[0].dims == (1, 5, 6 * channels)
    np.testing.assert_array_equal(run(written, sample), run(model, sample))


def test_codes_are_padded_with_their_zero_point():
    net = Net()
    padded = net.op("PAD", of_fixed_size(net, 2), AMOUNTS)
    model, samples = net.build(net.conv(net.pool("MAX_POOL_2D", padded))), net.samples(4)
    result = quantize(model, samples).model
    assert [(pad.inputs[0].type, len(pad.inputs[0].dims)) for pad in nodes_of(result, "PAD")][-1] == ("INT8", 3)
    assert_close(model, result, samples)


def test_a_pad_that_xnnpack_merges_into_a_convolution_stays():
    net = Net()
    model = net.build(net.conv(net.op("PAD", of_fixed_size(net, 8), AMOUNTS), padding=VALID))
    (pad,) = nodes_of(backend_of(model).emit(Plan(units={})).native(), "PAD")
    assert len(pad.inputs[0].dims) == 4
