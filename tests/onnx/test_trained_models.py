"""Models from quantization-aware training get integer kernels on their own scales, whatever stands between them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.backends.onnx.lift.units import lift
from tests.onnx.outcome import quantized, samples, weight
from tests.onnx.spelled import normal, operators, prepared, spell
from tests.onnx.test_already_quantized import assert_rounds_once, fake

STEP = np.float32(4 / 127)
GAIN = np.linspace(-1.5, 1.7, 16, dtype=np.float32)
VARIANCE = np.linspace(0.8, 1.5, 16, dtype=np.float32)
CONSTANTS = {"step": STEP, "zero": np.int8(0), "gain": GAIN, "shift": normal(16) / 4, "variance": VARIANCE}
NORM = "BatchNormalization<epsilon=0.0>(c, gain, shift, shift, variance)"
ROUNDED = "step, zero"


def trained(name, values):
    scale = np.abs(values).reshape(len(values), -1).max(1) / np.float32(127)
    return {name: values, f"{name}_scale": scale, f"{name}_zero": np.zeros(len(values), np.int8)}


def fake_weights(name):
    return fake(name, name.lower(), f"{name}_scale, {name}_zero", "<axis=0>")


def codes_of(constants, name):
    return np.rint(constants[name].T / constants[f"{name}_scale"]).T


def stored_steps(outcome, unit):
    codes, scale, zero_point, _ = outcome.dequantized(unit, 1)
    return (codes.T.astype(int) - zero_point).T, scale


KERNELS = trained("W", weight(16, 8, 3, 3)) | trained("V", weight(16, 16, 1, 1))
IMAGES = samples(8, x=(1, 8, 6, 6))
BETWEEN = {
    "relu": ("r = Relu(n)", {}),
    "relu6 and pool": ("six = Constant<value=float {6}>() u = Clip(n, , six) r = MaxPool<kernel_shape=[2,2]>(u)", {}),
    "silu": ("s = Sigmoid(n) r = Mul(n, s)", {"QLinearSigmoid": 1, "QLinearMul": 1}),
    "rounded silu": (f"{fake('n', 'm', ROUNDED)} s = Sigmoid(m) r = Mul(m, s)", {"QLinearSigmoid": 1, "QLinearMul": 1}),
    "transpose": ("r = Transpose<perm=[0,1,3,2]>(n)", {}),
}


def network(between, weights=None, **constants):
    text = f"""(float[N,8,6,6] x) => (float[N,16,?,?] y) {{
        {fake("x", "a", ROUNDED)} {weights or fake_weights("W")} [one] c = Conv(a, w) n = {NORM} {between}
        {fake("r", "b", ROUNDED)} {fake_weights("V")} [two] y = Conv(b, v) }}"""
    return spell(text, **(CONSTANTS | KERNELS | constants))


@pytest.mark.parametrize("between", BETWEEN)
def test_a_batch_norm_goes_into_the_trained_scales(between):
    text, kernels = BETWEEN[between]
    outcome = quantized(network(text), IMAGES, placement="table")
    assert outcome.kernels.items() >= (kernels | {"QLinearConv": 2}).items() and not outcome.float_products
    steps, scale = stored_steps(outcome, "one")
    np.testing.assert_array_equal(steps, (codes_of(KERNELS, "W").T * np.sign(GAIN)).T)
    np.testing.assert_allclose(scale, KERNELS["W_scale"] * np.abs(GAIN) / np.sqrt(VARIANCE), rtol=1e-6)
    assert [outcome.dequantized(name, 0)[1] for name in ("one", "two")] == [STEP, STEP]
    assert not any(unit.saturates for unit in outcome.report.units)
    assert_rounds_once(outcome)


@pytest.mark.parametrize("with_data", [True, False])
def test_a_batch_norm_between_two_quantizers(with_data):
    """PyTorch writes this where the modules were not fused before training."""
    text = f"""(float[N,8,6,6] x) => (float[N,16,?,?] y) {{ {fake("x", "a", ROUNDED)} {fake_weights("W")}
        raw = Conv(a, w) {fake("raw", "c", ROUNDED)} [norm] n = {NORM} {fake("n", "y", ROUNDED)} }}"""
    outcome = quantized(spell(text, **CONSTANTS, **KERNELS), IMAGES if with_data else None, eval_data=IMAGES)
    assert outcome.kernels["QLinearConv"] == 2 and outcome.modes["norm"] == "static"


def test_activations_that_were_trained_on_a_narrower_range():
    text = f"""(float[N,8,6,6] x) => (float[N,16,?,?] y) {{ {fake("x", "a", ROUNDED)} {fake_weights("W")} c = Conv(a, w)
        q = QuantizeLinear(c, {ROUNDED}) narrow = Clip(q, low, high) b = DequantizeLinear(narrow, {ROUNDED})
        {fake_weights("V")} y = Conv(b, v) }}"""
    outcome = quantized(spell(text, low=np.int8(-16), high=np.int8(15), **CONSTANTS, **KERNELS), IMAGES, close=0.05)
    assert (outcome.kernels["QLinearConv"], outcome.kernels["QuantizeLinear"]) == (2, 1)


def test_weights_whose_quantizer_the_exporter_folded():
    stored = "w = DequantizeLinear<axis=0>(codes, W_scale, W_zero)"
    outcome = quantized(network("r = Relu(n)", stored, codes=codes_of(KERNELS, "W").astype(np.int8)), IMAGES)
    assert outcome.kernels["QLinearConv"] == 2 and "BatchNormalization" not in outcome.operators


@pytest.mark.parametrize("settings", [{"bounded_pairs": False}, {"target": "onnx"}], ids=str)
def test_trained_weights_stay_signed_where_that_is_asked_for(settings):
    outcome = quantized(network("r = Relu(n)"), IMAGES, close=None, **settings)
    assert outcome.dequantized("one", 1)[0].dtype == np.int8 and "BatchNormalization" not in outcome.operators


@pytest.mark.parametrize("target", [None, "onnx"])
def test_weights_with_a_zero_point(target):
    lopsided = np.clip(weight(16, 8, 3, 3), -0.1, 0.4)
    weights = fake("W", "w", "fine, middle")
    model = network("r = Relu(n)", weights, W=lopsided, fine=0.002, middle=np.uint8(50), gain=np.abs(GAIN))
    outcome = quantized(model, IMAGES, target=target, close=0.03 if target is None else None)
    if target is None:
        np.testing.assert_array_equal(stored_steps(outcome, "one")[0], np.rint(lopsided / np.float32(0.002)))
    else:  # it takes symmetric weights only
        steps, scale = stored_steps(outcome, "one")
        folded = lopsided.T * np.abs(GAIN) / np.sqrt(VARIANCE)
        np.testing.assert_allclose(steps.T * scale, folded, atol=0.02)


@pytest.mark.parametrize("batch", ["1", "N"])
@pytest.mark.parametrize("with_data", [True, False])
def test_linear_layers_behind_a_transpose(batch, with_data):
    text = f"""(float[{batch},16,5] x) => (float[{batch},5,16] y) {{
        {fake("x", "a", ROUNDED)} tokens = Transpose<perm=[0,2,1]>(a)
        {fake_weights("W")} wt = Transpose(w) [one] m = MatMul(tokens, wt) h = Add(m, B) g = Gelu(h)
        {fake("g", "b", ROUNDED)} {fake_weights("V")} vt = Transpose(v) [two] p = MatMul(b, vt)
        bias = DequantizeLinear(bias_codes, bias_scale) y = Add(p, bias) }}"""
    matrices = trained("W", weight(32, 16, fan_in=16)) | trained("V", weight(16, 32, fan_in=32))
    biases = {"B": normal(32) / 4, "bias_codes": np.arange(16, dtype=np.int32), "bias_scale": 0.01}
    data = samples(8, x=(1, 16, 5))
    model = spell(text, opset=20, **CONSTANTS, **matrices, **biases)
    outcome = quantized(model, data if with_data else None, eval_data=data)
    assert not outcome.float_products and outcome.largest_float_constant <= 32
    if with_data:
        assert (outcome.modes["one"], outcome.modes["two"]) == ("static", "static")
        np.testing.assert_array_equal(outcome.dequantized("two", 1)[1], matrices["V_scale"])


@pytest.mark.parametrize("target", [None, "onnx"])
def test_a_model_with_channels_last(target):
    """TensorFlow's exports turn the weights behind their quantizer, and write a batch norm as arithmetic."""
    text = f"""(float[N,6,6,8] x) => (float[N,?,?,16] y) {{
        {fake("x", "a", ROUNDED)} first = Transpose<perm=[0,3,1,2]>(a)
        {fake("K", "k", "W_scale, W_zero", "<axis=3>")} w = Transpose<perm=[3,2,0,1]>(k) [one] c = Conv(first, w)
        last = Transpose<perm=[0,2,3,1]>(c) m = Mul(last, gain) n = Add(m, shift) {fake("n", "y", ROUNDED)} }}"""
    model = spell(text, **CONSTANTS, **KERNELS, K=KERNELS["W"].transpose(2, 3, 1, 0).copy())
    outcome = quantized(model, samples(8, x=(1, 6, 6, 8)), target=target, close=0.03 if target is None else None)
    assert outcome.kernels["QLinearConv"] == 1 and "left out" not in outcome.warnings
    np.testing.assert_allclose(stored_steps(outcome, "one")[1], KERNELS["W_scale"] * np.abs(GAIN), rtol=1e-6)


def test_a_sum_that_only_one_of_its_readers_rounds_is_an_integer_one():
    text = f"""(float[N,8,6,6] x) => (float[N,16,?,?] y) {{
        {fake("x", "a", ROUNDED)} {fake_weights("W")} c = Conv(a, w) {fake("c", "b", ROUNDED)} {fake_weights("V")}
        d = Conv(b, v) [sum] e = Add(d, c) {fake("e", "f", ROUNDED)} g = Conv(f, v) y = Add(g, e) }}"""
    outcome = quantized(spell(text, **CONSTANTS, **KERNELS), IMAGES, placement="table")
    assert outcome.modes["sum"] == "static" and outcome.kernels["QLinearConv"] == 3


def test_a_branch_that_training_left_in_float_is_calibrated():
    text = f"""(float[N,8,6,6] x) => (float[N,16,?,?] y) {{
        {fake("x", "a", ROUNDED)} {fake_weights("W")} c = Conv(a, w) n = {NORM} r = Relu(n)
        {fake("r", "b", ROUNDED)} {fake_weights("V")} d = Conv(b, v) e = Add(d, r) f = Relu(e)
        {fake("f", "y", ROUNDED)} }}"""
    outcome = quantized(spell(text, **CONSTANTS, **KERNELS), IMAGES)
    assert (outcome.kernels["QLinearConv"], outcome.kernels["QLinearAdd"]) == (2, 1)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    layer=st.sampled_from(["Conv", "Conv<group=2>", "ConvTranspose", "Gemm", "Gemm<transB=1>", "MatMul"]),
    per_channel=st.booleans(),
    limit=st.sampled_from([7, 127]),
    gains=st.lists(st.sampled_from([-2.5, -0.3, 0.0, 0.7]), min_size=3, max_size=3),
)
def test_folding_keeps_the_codes(layer, per_channel, limit, gains):
    shape = {"Conv": (4, 4, 1), "Conv<group=2>": (4, 2, 1), "ConvTranspose": (4, 4, 1)}.get(layer, (4, 4))
    axis = 0 if layer in ("Conv", "Conv<group=2>", "Gemm<transB=1>") else 1
    scale = np.array([0.01, 0.02, 0.03, 0.04] if per_channel else 0.02, np.float32)
    gain = np.array([*gains, 1], np.float32)
    open_axes = ",3" * (len(shape) - 2)
    text = f"""(float[2,4{open_axes}] x) => (float[2,4{open_axes}] y) {{
        q = QuantizeLinear<axis={axis}>(W, scale, zero) narrow = Clip(q, low, high)
        w = DequantizeLinear<axis={axis}>(narrow, scale, zero) c = {layer}(x, w)
        y = BatchNormalization<epsilon=0.0>(c, gain, ones, ones, ones) }}"""
    grid = {"scale": scale, "zero": np.zeros(scale.shape, np.int8), "low": np.int8(-limit), "high": np.int8(limit)}
    result = prepared(spell(text, W=normal(*shape), gain=gain, ones=np.ones(4, np.float32), **grid))
    assert "BatchNormalization" not in operators(result)
    (unit,) = lift(result, integer_only=False).units
    live = gain != 0
    np.testing.assert_allclose(unit.weights.qat_scale.ravel()[live], (scale * np.abs(gain))[live], rtol=1e-6)
    assert np.abs(unit.weights.read() / unit.weights.qat_scale).max() < limit + 0.01
