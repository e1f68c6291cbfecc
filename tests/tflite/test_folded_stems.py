"""A convolution with few input channels reads neighbouring cells as one, and gives the same codes."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.tflite.nets import SAME, VALID, Net, assert_close, nodes_of, ops_of, quantize, run


def of_fixed_width(net, image):
    """A model that takes any width is not folded."""
    return net.binary("MUL", image, net.normal(image.dims[2], 1))


@pytest.fixture(autouse=True)
def _at_any_size(tune):
    tune(most_layout_growth=np.inf)


@settings(max_examples=25)
@given(
    st.sampled_from([(1, 9), (None, 9), (1, None), (None, None)]),
    st.sampled_from([8, 12, 14, 15]),
    st.sampled_from([1, 2, 3, 4, 8, 12]),
    st.sampled_from([1, 4, 8, 16]),
    st.integers(2, 7),
    st.integers(1, 2),
    st.sampled_from([SAME, VALID]),
)
@example((None, None), 12, 3, 16, 3, 2, VALID)
def test_folding_changes_no_output(leading, width, channels, outputs, size, stride, padding):
    net = Net()
    x = net.input((1, 9, width, channels))
    y = net.conv(x, outputs, size, stride, padding=padding)
    z = of_fixed_width(net, y)
    for value in (x, y, z):
        value.shape = (leading[0], leading[1] and value.dims[1], *value.dims[2:])
    model, samples = net.build(z), net.samples(4)
    # Micro's table folds nothing. Without integer_only, litert would leave the last MUL in float.
    folded, plain = (
        quantize(model, samples, target=target, integer_only=True, equalize=False, rounding="nearest").model
        for target in ("litert", "tflite-micro")
    )
    sample = [net.normal(leading[0] or 2, leading[1] or 11, width, channels)]
    np.testing.assert_array_equal(run(folded, sample, plain=True), run(plain, sample, plain=True))


def test_a_strided_stem_of_three_channels_fills_the_lanes():
    net = Net()
    model = net.build(of_fixed_width(net, net.conv(net.input((None, 16, 16, 3)), 8, stride=2)))
    result = quantize(model, net.samples())
    assert nodes_of(result.model, "CONV_2D")[0].inputs[1].dims == (16, 3, 2, 12)
    assert result.report.units[0].kernel == "CONV_2D (XNNPACK)"


def test_a_layer_with_one_output_makes_several_that_divide_its_width():
    net = Net()
    model = net.build(of_fixed_width(net, net.conv(net.input((1, 8, 15, 16)), 1, size=7)))
    assert nodes_of(quantize(model, net.samples(4)).model, "CONV_2D")[0].inputs[1].dims == (3, 7, 3, 3 * 16)


@pytest.mark.parametrize("amounts", [(3, 3), (1, 1), (0, 4)])
def test_a_pad_before_a_folded_stem_is_written_next_to_it(amounts):
    net = Net()
    padded = net.op("PAD", net.input((1, 16, 16, 3)), [(0, 0), amounts, amounts, (0, 0)])
    model = net.build(of_fixed_width(net, net.conv(padded, 16, size=7, stride=2, padding=VALID)))
    samples = net.samples(4)
    result = quantize(model, samples).model
    assert "RESHAPE PAD CONV_2D" in " ".join(ops_of(result))
    assert_close(model, result, samples)
