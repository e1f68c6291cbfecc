"""Where fixed ranges harm, LiteRT's hybrid kernels keep a layer in integer."""

import numpy as np
import pytest

import quantkit
from tests.tflite.nets import RELU, Net, assert_close, modes

pytestmark = pytest.mark.true_default


def test_answers_beyond_the_calibrated_ones_are_not_clipped():
    net = Net()
    x = net.conv(net.conv(net.input((1, 16, 16, 32)), 32, activation=RELU), 32, activation=RELU)
    model = net.build(net.dense(net.op("MEAN", x, [1, 2], table="Reducer"), 4, name="last"))
    calm = [(sample * (np.arange(16) < 2)[:, None, None].astype(np.float32),) for (sample,) in net.samples(8, -4, 4)]
    result = quantkit.quantize(model, calm, recipe=quantkit.Recipe(placement="table"), progress=False)
    assert modes(result)["last"] != "static"
    assert result.report.integer_share > 0.99
    assert_close(model, result.model, net.samples(2, -4, 4))


def test_pixels_of_very_different_sizes_get_ranges_of_their_own():
    net = Net()
    x = net.input((1, 4, 4, 256))
    for _ in range(3):
        x = net.conv(x, 256, size=1, bias=np.zeros(256), activation=RELU)
    model = net.build(net.op("L2_NORMALIZATION", x, table="L2Norm"))
    sizes = np.geomspace(1, 1e-3, 16, dtype=np.float32).reshape(4, 4, 1)
    samples, recipe = [sample * sizes for (sample,) in net.samples(8)], quantkit.Recipe(bias_correction=False)
    result = quantkit.quantize(model, samples, recipe=recipe, task="other", progress=False)
    assert [unit.kernel for unit in result.report.units if unit.mode == "dynamic"] == ["CONV_2D (XNNPACK)"] * 3
    assert result.report.sqnr_db > 30


def test_a_depthwise_layer_behind_a_prelu_keeps_float_activations():
    net = Net()
    x = net.input((1, 24, 24, 128))
    for index in range(6):
        apart = net.depthwise(net.op("PRELU", x, net.normal(128)), name=f"apart{index}")
        x = net.conv(apart, 128, size=1, name=f"point{index}")
    recipe = quantkit.Recipe(placement="table", rounding="nearest")
    found = modes(quantkit.quantize(net.build(x), net.samples(2), recipe=recipe, progress=False))
    assert (found["apart2"], found["point2"]) == ("weight_only", "static")
