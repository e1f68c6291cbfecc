"""Each method on a tiny model that needs it: turned off, the result is clearly worse."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.model.arithmetic import IntType
from quantkit.model.pairs import Pairing
from quantkit.quantizer.weights.gptq import round_gptq
from quantkit.quantizer.weights.qparams import weight_qparams
from quantkit.quantizer.weights.scale_search import LEEWAY, round_under_best_scales
from tests.onnx.outcome import decibels, quantized, samples, uniform, weight
from tests.onnx.spelled import normal, spell


def fidelity(model, data, judged=None, **settings):
    """In dB, with the modes of the target's table. Without fusions, since the weight-only kernel rounds inputs too."""
    outcome = quantized(model, data, close=None, **{"placement": "table"} | settings)
    judged = judged or data
    expected = [outcome.reference.run(None, feeds)[0] for feeds in judged]
    return decibels(expected, [outcome.answers(feeds)[1][0] for feeds in judged])


def product(width=64, before=""):
    read = "h" if before else "x"
    text = f"(float[N,{width}] x) => (float[N,16] y) {{ {before} y = Gemm({read}, W, B) }}"
    return spell(text, W=weight(width, 16), B=normal(16))


def test_bias_correction_removes_the_mean_error_of_rounded_weights():
    data = samples(16, low=10, high=11, x=(16, 64))
    options = {"rounding": "nearest", "mode": "weight_only", "smooth": False}
    assert fidelity(product(), data, **options) > fidelity(product(), data, bias_correction=False, **options) + 15


def test_gptq_cancels_the_errors_of_weights_on_correlated_inputs():
    data = [{"x": normal(64, 4, seed=seed) @ normal(4, 64)} for seed in range(8)]
    options = {"mode": "weight_only", "smooth": False}
    assert fidelity(product(), data, **options) > fidelity(product(), data, rounding="nearest", **options) + 6


@pytest.mark.parametrize(
    "reader",
    [
        "r = HardSwish(a)",
        "s = Sigmoid(a) r = Mul(a, s)",
        "s = Sigmoid(a) r = Mul(s, x)",
        "b = Conv(x, V) s = Add(a, b) r = Relu(s)",
    ],
)
def test_narrowing_spends_no_steps_on_values_that_readers_cannot_tell_apart(reader, tune):
    """Half of the channels lie far below zero, where each of these readers gives zero."""
    text = f"(float[1,16,6,6] x) => (float[1,16,6,6] y) {{ a = Conv(x, W, B) {reader} y = Conv(r, V) }}"
    bias = np.repeat(np.float32([0, -100]), 8)
    model = spell(text, W=weight(16, 16, 1, 1), V=weight(16, 16, 1, 1, seed=1), B=bias)
    data = samples(16, x=(1, 16, 6, 6))
    narrowed = fidelity(model, data, equalize=False)
    tune(narrow_ranges=False)
    assert narrowed > fidelity(model, data, equalize=False) + 6


def test_centring_spends_no_steps_on_the_channels_offsets(tune):
    model = product(before="h = Abs(x)")
    data = [{"x": uniform(16, 64, seed=seed) + 30 * uniform(64)} for seed in range(16)]
    centred = fidelity(model, data)
    tune(gain_for_centring=math.inf)
    assert centred > fidelity(model, data) + 9


def two_layers(first, second):
    text = "(float[N,16] x) => (float[N,16] y) { a = Gemm(x, W) r = Relu(a) y = Gemm(r, V) }"
    return spell(text, W=np.float32(first), V=np.float32(second))


def test_a_range_follows_the_channels_that_are_read(tune):
    sizes = np.r_[8, np.ones(15)]
    model = two_layers(weight(16, 16) * sizes, weight(16, 16, seed=1) / sizes[:, None] ** 3)
    data = samples(16, x=(64, 16))
    tune(widest_channel_spread=1)  # or equalization would shrink the large channel first
    weighed = fidelity(model, data)
    tune(widest_channel_spread=1, weigh_ranges_by_readers=False)
    assert weighed > fidelity(model, data) + 3


def test_a_quiet_channel_keeps_room_to_fire_as_a_like_one_did(tune):
    model = two_layers(np.eye(16), weight(16, 16))
    data = samples(16, low=0, high=0.1, x=(64, 16))
    for feeds in data:
        feeds["x"][:, 0] /= 2
    data[0]["x"][0, 0] = 1
    later = samples(1, low=0, high=1, x=(64, 16))
    with_room = fidelity(model, data, later, ranges="minmax")
    tune(channel_headroom=False)
    assert with_room > fidelity(model, data, later, ranges="minmax") + 10


def test_pixels_between_minus_one_and_one_do_not_all_round_by_half_a_step(tune):
    data = [{"x": np.float32(np.floor(uniform(64, 64, high=256, seed=seed)) / 127.5 - 1)} for seed in range(4)]
    model = spell("(float[N,64] x) => (float[N,64] y) { y = MatMul(x, W) }", W=np.eye(64, dtype=np.float32))
    with_margin = fidelity(model, data, smooth=False)
    tune(symmetric_input_margin=1)
    assert with_margin > fidelity(model, data, smooth=False) + 2


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 2**16), st.sampled_from([3, 9, 27]), st.sampled_from(list(Pairing)))
def test_the_best_of_many_scales_is_never_worse_than_the_first(seed, k, pairing):
    weights, patches = normal(16, 2, k, seed=seed), normal(16, 200, k, seed=seed) + normal(16, 200, 1, seed=seed)
    weights[0, 0] = 0
    hessian = patches.swapaxes(1, 2) @ patches / 200
    first = weight_qparams(weights, IntType.I8_NARROW, pairing=pairing)
    codes, best = round_under_best_scales(weights, first, hessian, 64)

    def left(codes, qparams):
        errors = (weights - codes * qparams.scale).astype(float)
        return np.sum(errors @ hessian * errors, -1)

    before, after = left(round_gptq(weights, first, [hessian]), first), left(codes, best)
    assert (after <= before * 1.001).all() and after.sum() < (0.6 if k <= 9 else 0.9) * before.sum()
    assert not pairing.can_saturate(codes) and not codes[0, 0].any()
    assert (LEEWAY * best.scale < first.scale).all() and (best.scale > 0.98 * first.scale).all()
