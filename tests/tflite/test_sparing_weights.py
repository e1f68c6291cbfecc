"""A poor result spends bytes on float weights wherever they are worth it."""

import pytest

import quantkit
from tests.tflite.nets import Net, modes

pytestmark = pytest.mark.true_default

RECIPE = quantkit.Recipe(smooth=False, rounding="nearest", refine=False)


def coarse_layer(net, x, channels, outlier, name):
    """A large weight on a silent input widens each row's step. Its own first output is silent too."""
    weights = net.normal(channels, x.dims[-1], fan_in=x.dims[-1])
    weights[:, 0] = outlier / x.dims[-1] ** 0.5
    weights[0] = 0
    return net.dense(x, weights=weights, name=name)


def test_a_large_layer_is_spared_past_the_usual_cap_on_bytes():
    net = Net()
    x = coarse_layer(net, net.input((1, 16)), 128, 200, "worst")
    x = coarse_layer(net, x, 128, 45, "poor")
    for index in range(5):
        x = net.dense(x, 128, name=f"fine{index}")
    samples = [sample for (sample,) in net.samples(16)]
    for sample in samples:
        sample[:, 0] = 0
    result = quantkit.quantize(net.build(x), samples, recipe=RECIPE, task="other", progress=False)
    assert [name for name, mode in modes(result).items() if mode == "float"] == ["worst", "poor"]
    assert result.report.sqnr_db > 25
