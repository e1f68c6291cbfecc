"""Models that come with quantizers: from training, from another tool, or from quantkit."""

import numpy as np
import pytest

import quantkit
from tests.onnx.outcome import nodes, quantized, rule, samples, weight
from tests.onnx.spelled import normal, spell


def network():
    text = """(float[1,4,4,4] x) => (float[1,8] y) {
        [conv] c = Conv(x, W, B) r = Relu(c) f = Flatten(r) [fc] y = Gemm(f, V) }"""
    return spell(text, W=weight(4, 4, 1, 1), B=normal(4) / 4, V=weight(64, 8)), samples(x=(1, 4, 4, 4))


def assert_rounds_once(outcome):
    """No QuantizeLinear reads a DequantizeLinear."""
    for node in nodes(outcome.model.graph):
        source = outcome.producer(node.input[0]) if node.op_type == "QuantizeLinear" else None
        if source:
            assert source.op_type != "DequantizeLinear"


@pytest.mark.parametrize(
    "settings",
    [{}, {"form": "operators"}, {"target": "onnx"}, *({"preset": name} for name in ("dynamic", "weight_only", "int4"))],
    ids=str,
)
def test_a_result_is_not_quantized_again(settings):
    model, data = network()
    with pytest.raises(quantkit.QuantkitError, match="already quantized"):
        quantized(quantized(model, data, close=None, **settings).model, data)


@pytest.mark.parametrize(("left", "done"), [("conv", "fc"), ("fc", "conv")])
def test_the_rest_of_a_partly_quantized_model(left, done):
    model, data = network()
    half = quantized(model, data, mode="static", rules=[rule(left, mode="float")])
    whole = quantized(half.model, data)
    assert not whole.float_products
    for position in (0, 1):
        for before, after in zip(half.dequantized(done, position), whole.dequantized(done, position), strict=True):
            np.testing.assert_array_equal(before, after)
    assert_rounds_once(whole)


def fake(source, result, qparams, attributes=""):
    return f"""{result}_codes = QuantizeLinear{attributes}({source}, {qparams})
        {result} = DequantizeLinear{attributes}({result}_codes, {qparams})"""


@pytest.mark.parametrize(
    ("zero", "dtype"), [(", zero", np.int8), (", zero", np.uint8), ("", np.uint8)], ids=["i8", "u8", "implied"]
)
@pytest.mark.parametrize("with_data", [False, True])
def test_scales_from_training_are_kept(zero, dtype, with_data):
    text = f"""(float[1,4,4,4] x) => (float[1,4,4,4] y) {{
        {fake("x", "a", f"first{zero}")} {fake("W", "w", "steps, zeros", "<axis=0>")} [one] c = Conv(a, w, B)
        r = Relu(c) {fake("r", "b", f"second{zero}")} {fake("V", "v", "steps, zeros", "<axis=0>")} [two] d = Conv(b, v)
        {fake("d", "y", f"third{zero}")} }}"""
    steps = np.array([0.02, 0.03, 0.04, 0.05], np.float32)
    quantizer_constants = {
        "first": 0.01,
        "second": 0.02,
        "third": 0.03,
        "zero": np.zeros((), dtype),
        "zeros": np.zeros(4, np.int8),
    }
    model = spell(
        text, W=weight(4, 4, 1, 1), V=weight(4, 4, 1, 1, seed=1), B=normal(4) / 4, steps=steps, **quantizer_constants
    )
    data = samples(low=0, x=(1, 4, 4, 4))
    outcome = quantized(model, data if with_data else None, eval_data=data, close=0.04)
    assert outcome.kernels["QLinearConv"] == 2 and outcome.largest_float_constant <= 4
    assert [outcome.dequantized(name, 0)[1] for name in ("one", "two")] == [np.float32(0.01), np.float32(0.02)]
    np.testing.assert_array_equal(outcome.dequantized("two", 1)[1], steps)
    assert_rounds_once(outcome)


@pytest.mark.parametrize("zero", [", zero", ""], ids=["stated", "implied"])
def test_float_weights_between_trained_activations(zero):
    text = f"""(float[1,4,4,4] x) => (float[1,4,4,4] y) {{
        {fake("x", "a", f"step{zero}")} [one] c = Conv(a, W) r = Relu(c) {fake("r", "b", f"other{zero}")}
        p = MaxPool<kernel_shape=[1,1]>(b) [two] y = Conv(p, V) }}"""
    quantizer_constants = {"step": 0.005, "other": 0.01, "zero": np.zeros((), np.uint8)}
    model = spell(text, W=weight(4, 4, 1, 1), V=weight(4, 4, 1, 1, seed=1), **quantizer_constants)
    outcome = quantized(model, samples(low=0, x=(1, 4, 4, 4)))
    assert outcome.kernels["QLinearConv"] == 2
    assert [outcome.dequantized(name, 0)[1] for name in ("one", "two")] == [np.float32(0.005), np.float32(0.01)]
    assert_rounds_once(outcome)


@pytest.mark.parametrize(("with_data", "mode"), [(True, "static"), (False, "dynamic")])
def test_trained_weights_with_float_activations(with_data, mode):
    text = f"(float[2,32] x) => (float[2,8] y) {{ {fake('W', 'w', 'steps', '<axis=1>')} [fc] y = MatMul(x, w) }}"
    model = spell(text, W=np.abs(weight(32, 8)), steps=np.full(8, 0.005, np.float32))
    data = samples(x=(2, 32))
    outcome = quantized(model, data if with_data else None, eval_data=data)
    assert outcome.largest_float_constant <= 8 and outcome.modes["fc"] == mode
    assert any(np.array_equal(values, np.full(8, 0.005, np.float32)) for values in outcome.constants.values())
