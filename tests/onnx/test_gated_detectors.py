"""What detectors are made of: SiLU, split blocks, and their tails."""

import numpy as np
import pytest

from tests.onnx.outcome import quantized, samples, weight
from tests.onnx.spelled import normal, spell


def split_block():
    """Its channels differ a hundred times in size, and the weights that read them make up for that."""
    text = """(float[1,16,6,6] x) => (float[1,16,6,6] y) {
        c = Conv(x, U) [gate] g = Sigmoid(c) s = Mul(c, g) a, b = Split<axis=1>(s)
        d = Conv(b, V) j = Concat<axis=1>(b, d, a) y = Conv(j, W) }"""
    sizes = np.random.default_rng(0).permutation(np.geomspace(0.3, 30, 32, dtype=np.float32))[:, None, None]
    joined = np.concatenate([sizes[16:], np.ones_like(sizes[16:]), sizes[:16]])
    filters = {"U": weight(32, 16, 1, 1) * sizes[..., None], "V": weight(16, 16, 1, 1) / sizes[16:]}
    return spell(text, W=weight(16, 48, 1, 1) / joined, **filters), samples(8, x=(1, 16, 6, 6))


def test_channel_scales_pass_a_silu_and_a_split():
    scaled, plain = (quantized(*split_block(), placement="table", close=None, equalize=on) for on in (True, False))
    assert set(scaled.modes.values()) == {"static"} and scaled.units["gate"].kernel == "QLinearSigmoid"
    assert scaled.kernels["DequantizeLinear"] == 1 and scaled.report.sqnr_db > plain.report.sqnr_db + 10


def binned_head():
    text = """(float[N,8,5,5] x) => (float[N,1,4,25] y) { [head] c = Conv(x, W) r = Reshape(c, shape)
        t = Transpose<perm=[0,2,1,3]>(r) [bins] p = Softmax<axis=1>(t) [mean] y = Conv(p, places) }"""
    places = np.arange(8, dtype=np.float32).reshape(1, 8, 1, 1)
    model = spell(text, W=3 * weight(32, 8, 1, 1), shape=[0, 4, 8, 25], places=places)
    return model, samples(x=(2, 8, 5, 5))


@pytest.mark.parametrize("target", ["onnxruntime", "onnx"])
def test_the_mean_of_a_softmax_over_bins_is_not_rounded(target):
    outcome = quantized(*binned_head(), target=target, close=0.02)
    assert [outcome.modes[name] for name in ("head", "bins", "mean")] == ["static", "float", "float"]
    assert "Softmax" not in outcome.operators and outcome.operators["Transpose"] == 1


@pytest.mark.parametrize(("last", "is_respelt"), [("y = Softmax(t)", True), ("p = Softmax(t) y = Log(p)", False)])
def test_a_last_softmax_over_two_classes_is_a_sigmoid(last, is_respelt):
    text = f"""(float[1,4,16,16] x) => (float[1,256,2] y) {{
        c = Conv(x, W) r = Reshape(c, shape) t = Transpose<perm=[0,2,1]>(r) {last} }}"""
    outcome = quantized(spell(text, W=weight(2, 4, 1, 1), shape=[1, 2, 256]), samples(x=(1, 4, 16, 16)))
    assert ("Softmax" not in outcome.kernels) == is_respelt


def test_a_detector_clips_in_its_early_layers_only():
    lines = " ".join(f"[c{i}] t{i + 1} = Conv(t{i}, W)" for i in range(1, 7))
    text = f"""(float[1,8,64,64] x) => (float[1,8,4096] y) {{ [c0] t1 = Conv(x, V) {lines}
        r = Reshape(t7, shape) a, b = Split<axis=1>(r) s = Sigmoid(b) m = Mul(a, size) y = Concat<axis=1>(m, s) }}"""
    same = np.eye(8, dtype=np.float32)[..., None, None]
    model = spell(text, V=same, W=same, shape=[1, 8, 4096], size=50.0)
    data = [{"x": np.sinh(normal(1, 8, 64, 64, seed=seed))} for seed in range(4)]
    outcome = quantized(model, data, task="detection", placement="table", close=None)
    early, late = (float(outcome.dequantized(name, 0)[1]) for name in ("c1", "c4"))
    assert early < 0.9 * late


def test_a_hard_sigmoid_reads_only_the_values_that_it_tells_apart():
    text = "(float[1,8,4,4] x) => (float[1,8,4,4] y) { [logits] c = Conv(x, V) g = HardSigmoid(c) y = Conv(g, W) }"
    outcome = quantized(
        spell(text, V=40 * weight(8, 8, 1, 1), W=weight(8, 8, 1, 1)), samples(x=(1, 8, 4, 4)), close=None
    )
    quantizer = next(node for node in outcome.model.graph.node if outcome.node("logits").output[0] in node.input)
    assert 255 * outcome.constants[quantizer.input[1]] < 7  # it is flat beyond 2.5 on either side
