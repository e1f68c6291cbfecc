"""Equalization passes a PReLU, a pad of the channels and a DEPTH_TO_SPACE, as in MediaPipe's networks."""

import numpy as np
import pytest

from tests.tflite.nets import RELU, Net, assert_close, ops_of, quantize, run

SIZES = np.geomspace(1, 1 / 100, 8).astype(np.float32)


def uneven_conv(net, x, sizes, **more):
    weights = net.normal(len(sizes), 1, 1, x.dims[-1], fan_in=x.dims[-1]) * sizes[:, None, None, None]
    return net.conv(x, weights=weights, bias=np.zeros(len(sizes)), **more)


def evening_conv(net, x, sizes):
    return net.conv(x, weights=net.normal(8, 1, 1, len(sizes), fan_in=len(sizes)) / sizes)


def test_scales_pass_a_prelu_without_a_pass_of_their_own():
    net = Net()
    sloped = net.op("PRELU", uneven_conv(net, net.input((1, 8, 8, 8)), SIZES), np.linspace(-1, 1, 8))
    model, samples = net.build(evening_conv(net, sloped, SIZES)), net.samples()
    result = quantize(model, samples)
    assert "MUL" not in ops_of(result.model)
    assert_close(model, result.model, samples)


@pytest.mark.parametrize("before", [0, 3])
def test_scales_pass_a_pad_of_the_channels(before):
    net = Net()
    x, wider = net.input((1, 8, 8, 8)), np.pad(SIZES, (before, 4 - before), constant_values=0.1)
    skip = net.op("PAD", uneven_conv(net, x, SIZES, activation=RELU), [[0, 0]] * 3 + [[before, 4 - before]])
    total = net.binary("ADD", skip, uneven_conv(net, x, wider))
    model, samples = net.build(evening_conv(net, total, wider)), net.samples()
    assert_close(model, quantize(model, samples).model, samples)


def test_scales_pass_the_upsampling_of_a_transposed_convolution_which_keeps_its_name():
    net = Net()
    weights = net.normal(8, 2, 2, 8, fan_in=8) * SIZES[:, None, None, None]
    options = {"table": "TransposeConv", "strideH": 2, "strideW": 2, "name": "grown"}
    grown = net.op("TRANSPOSE_CONV", [1, 8, 8, 8], weights, net.input((1, 4, 4, 8)), **options)
    model, samples = net.build(evening_conv(net, grown, SIZES)), net.samples()
    result = quantize(model, samples)
    assert (result.report.units[0].name, result.report.units[0].kernel) == ("grown", "CONV_2D (XNNPACK)")
    assert_close(model, result.model, samples)


def test_pixels_that_are_rearranged_first_do_not_round_at_ties():
    """From -1 to 1 they lie midway between the steps of that range, and a smooth ramp would come out ragged."""
    net = Net()
    row = net.reshape(net.input((1, 256)), 1, 1, 256, 1)
    model = net.build(net.conv(row, weights=np.array([-1.0, 1.0]).reshape(1, 1, 2, 1), bias=[0.0]))
    ramp = (np.arange(256, dtype=np.float32) / 127.5 - 1)[None]
    (steps,) = run(quantize(model, [ramp, -ramp]).model, [ramp])
    assert np.count_nonzero(np.diff(steps.ravel()[:255])) <= 2  # around mid-grey
