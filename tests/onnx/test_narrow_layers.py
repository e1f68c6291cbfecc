"""Convolutions with too few channels for the fast kernel, at any width, and the float start of a model."""

import numpy as np
import pytest

from quantkit.quantizer import planner
from tests.onnx.outcome import quantized, samples, weight
from tests.onnx.spelled import normal, spell

# The input's declared shape, the operator, the weights' shape, and the shapes at which it is run.
OPEN, SIZES = "N,C,H,W", [(5, 16), (4, 17), (3, 6)]
LAYERS = {
    "one output": (OPEN, "Conv<pads=[1,2,1,0]>", (1, 4, 3, 3), SIZES),
    "strided": (OPEN, "Conv<strides=[1,3], dilations=[2,1], pads=[2,0,0,1]>", (6, 8, 2, 4), SIZES),
    "wide window": ("N,C,W", "Conv<pads=[9,9]>", (8, 4, 19), [(32,), (7,)]),
    "fixed and uneven": ("N,C,42,51", "Conv", (3, 4, 1, 2), [(42, 51)]),
    "transposed": (OPEN, "ConvTranspose<strides=[2,2], pads=[1,1,1,1]>", (4, 1, 4, 4), SIZES),
    "open stem": (OPEN, "Conv<strides=[2,2], pads=[1,1,1,1]>", (16, 3, 3, 3), SIZES),
    "uneven stem": ("N,C,5,7", "Conv<pads=[1,1,1,1]>", (16, 3, 3, 3), [(5, 7)]),
}


def narrow_layer(name):
    declared, call, shape, sizes = LAYERS[name]
    outputs, inputs = shape[1::-1] if name == "transposed" else shape[:2]
    text = f"""(float[{declared.replace("C", str(inputs))}] x) => (float[{",".join("?" * len(shape))}] y) {{
        [layer] c = {call}(x, W, B) y = Relu(c) }}"""
    return spell(text, W=weight(*shape), B=0.3 + normal(outputs) / 4), samples(x=(1, inputs, *sizes[0]))


@pytest.mark.parametrize("name", LAYERS)
def test_several_cells_at_once_change_no_output(name, monkeypatch, tune):
    tune(most_layout_growth=np.inf)
    model, data = narrow_layer(name)
    inputs, sizes = data[0]["x"].shape[1], LAYERS[name][-1]
    rewritten = quantized(model, data)
    monkeypatch.setattr(planner, "for_fast_kernels", lambda job, plan: plan)
    plain = quantized(model, data)
    assert rewritten.units["layer"].kernel == "QLinearConv" and "saturate" not in rewritten.warnings
    assert rewritten.kernels["Reshape"] > plain.kernels["Reshape"]
    assert rewritten.kernels["Transpose"] == plain.kernels["Transpose"]
    for batch, size in ((0, sizes[0]), *((2, size) for size in sizes)):
        feeds = {"x": normal(batch, inputs, *size)}
        np.testing.assert_array_equal(rewritten.answers(feeds)[0][0], plain.answers(feeds)[0][0], strict=True)


def test_a_filter_bank_before_a_logarithm_stays_float():
    times = np.arange(64)
    filters = (np.hanning(64) ** 2 * np.cos(np.arange(2, 30, 2)[:, None] * times * np.pi / 32)).astype(np.float32)
    text = """(float[1,1,512] x) => (float[1,512,15] y) { [bank] f = Conv<strides=[32]>(x, F) p = Mul(f, f)
        q = Add(p, least) l = Log(q) [layer] y = Conv(l, W) }"""
    model = spell(text, F=filters[:, None], least=1e-7, W=weight(512, 14, 1))
    tones = [np.sin(np.arange(512) * pitch) + normal(512, seed=i) / 1e3 for i, pitch in enumerate((0.2, 0.5, 0.7, 0.9))]
    outcome = quantized(model, [{"x": tone.astype(np.float32)[None, None]} for tone in tones], close=None)
    assert "filter bank" in outcome.units["bank"].reason and outcome.modes["bank"] == "float" != outcome.modes["layer"]
    assert outcome.report.sqnr_db > 30


def test_convolutions_behind_a_computed_shape_stay_channels_last():
    text = """(float[N,H,W,1] x, int64[4] sizes) => (float[?,?,?,?] y) {
        s = Mul(x, half) r = Reshape(s, sizes) a = Conv(r, V) b = Relu(a) y = Conv(b, W) }"""
    model = spell(text, opset=13, half=[0.5], V=weight(16, 4, 1, 1), W=weight(16, 16, 1, 1))
    data = [{**each, "sizes": np.array([1, 4, 3, 3])} for each in samples(x=(1, 6, 6, 1))]
    assert quantized(model, data).kernels["Transpose"] == 2


@pytest.mark.true_default
@pytest.mark.parametrize(("inputs", "channels", "is_thin"), [(1, 16, True), (64, 128, False)])
def test_only_thin_first_layers_compute_in_float(inputs, channels, is_thin):
    lines = " ".join(f"t{i + 1} = Conv<pads=[1,1,1,1]>(t{i}, W{i})" for i in range(1, 6))
    text = f"""(float[1,{inputs},24,24] x) => (float[1,64,6,6] t6) {{ [first] a = Conv<pads=[1,1,1,1]>(x, V) r = Relu(a)
        [second] d = Conv<group={channels}, strides=[4,4]>(r, D) t1 = Conv(d, U) {lines} }}"""
    filters = {f"W{i}": weight(64, 64, 3, 3, seed=i) for i in range(1, 6)}
    model = spell(
        text, V=weight(channels, inputs, 3, 3), D=weight(channels, 1, 4, 4), U=weight(64, channels, 1, 1), **filters
    )
    outcome = quantized(model, samples(x=(1, inputs, 24, 24)), close=None)
    assert ("thin" in outcome.units["first"].reason) == is_thin
    assert outcome.kernels["QLinearConv"] >= 5


def test_the_layers_before_whole_numbers_stay_float():
    text = """(float[1,8,64] x) => (float[1,32,64] y) { [lengths] a = Conv(x, V) n = Ceil(a) m = Mul(n, turn)
        s = Sin(m) [voice] y = Conv(s, W) }"""
    model = spell(text, V=30 * weight(8, 8, 1), turn=2.0, W=weight(32, 8, 1))
    outcome = quantized(model, samples(x=(1, 8, 64)), close=None)
    assert "whole numbers" in outcome.units["lengths"].reason and outcome.modes["voice"] == "static"
    assert len(outcome.report.trials) <= 3 and outcome.report.sqnr_db > 30
