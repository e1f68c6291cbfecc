"""A program is refined in stages, or through taps where it cannot be cut."""

import numpy as np
import pytest

from tests.tflite.nets import Net, quantize, run


@pytest.mark.parametrize("is_cut", [True, False])
def test_static_convolutions_gain(is_cut, monkeypatch):
    if not is_cut:
        monkeypatch.setattr("quantkit.backends.tflite.stages.has_state", lambda program: True)
    net = Net()
    coarse = net.normal(16, 1, 1, 4)
    coarse[..., 0] = 50  # on an input that is zero
    first = net.conv(net.input((1, 12, 12, 4)), weights=coarse)
    model = net.build(net.conv(net.binary("ADD", first, net.conv(net.depthwise(first), 16, size=1)), 8))
    fit, fresh = ([(x * np.float32([0, 1, 1, 1]),) for (x,) in net.samples(count)] for count in (16, 8))
    expected = np.array([run(model, sample) for sample in fresh])
    plain, refined = (quantize(model, fit, refine=refine, equalize=False) for refine in (False, True))
    before, after = (np.square([run(each.model, x) for x in fresh] - expected).mean() for each in (plain, refined))
    assert refined.report.trials[-1].kept
    assert after < 0.5 * before
