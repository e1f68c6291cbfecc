"""The passes around dynamic kernels go where the answers feel them, and centres fold into norms."""

from dataclasses import replace

import numpy as np
import pytest

from quantkit.quantizer.tuning import TUNING
from tests.onnx.outcome import decibels, quantized, weight
from tests.onnx.spelled import normal, spell

WIDTH = 128


def tokens(seed):
    return {"x": normal(1, 24, WIDTH, seed=seed)}


def two_branches(shares):
    """In both, one token is far larger than the others. The norm behind them hides how large."""
    text = f"""(float[1,T,{WIDTH}] x) => (float[1,T,{WIDTH}] y) {{ n = LayerNormalization(x, gain)
        a = MatMul(n, A) ga = Gelu(a) ma = Mul(ga, sizes) [left] la = MatMul(ma, C) sa = Mul(la, first)
        b = MatMul(n, B) gb = Gelu(b) mb = Mul(gb, sizes) [right] lb = MatMul(mb, C2) sb = Mul(lb, second)
        s = Sum(sa, sb, n) y = LayerNormalization(s, gain) }}"""
    sizes = np.ones((24, 1), np.float32)
    sizes[0] = 20
    matrices = {name: weight(WIDTH, WIDTH, seed=seed) for seed, name in enumerate(("A", "B", "C", "C2"))}
    numbers = {"first": shares[0], "second": shares[1], "gain": np.ones(WIDTH, np.float32), "sizes": sizes}
    return spell(text.replace("T", "24"), 20, 9, **matrices, **numbers)


@pytest.mark.parametrize(("shares", "loud", "quiet"), [((1.0, 0.01), "left", "right"), ((0.01, 1.0), "right", "left")])
def test_only_the_unit_that_the_answers_feel_gets_per_token_scales(shares, loud, quiet):
    data = [tokens(seed) for seed in range(4)]
    outcome = quantized(two_branches(shares), data, mode="dynamic", task="other")
    assert "rows differ" in outcome.units[loud].reason and "rows differ" not in outcome.units[quiet].reason
    assert outcome.report.sqnr_db > 33


def test_a_gelu_spares_the_search_for_the_low_end_of_each_row(monkeypatch):
    monkeypatch.setattr(
        "quantkit.pipeline.TUNING",
        replace(TUNING, gain_for_per_token=0.01, least_token_spread=0, db_per_doubled_time=0),
    )
    text = f"(float[N,{WIDTH}] x) => (float[N,{WIDTH}] y) {{ g = Gelu(x) y = MatMul(g, W) }}"
    data = [{"x": normal(24, WIDTH, seed=seed)} for seed in range(4)]
    outcome = quantized(spell(text, 20, 9, W=weight(WIDTH, WIDTH)), data, mode="dynamic", smooth=False)
    assert (outcome.operators["ReduceMax"], outcome.operators["ReduceMin"]) == (1, 0)
    for size in (0.5, 100):
        feeds = {"x": size * normal(5, WIDTH, seed=9)}
        assert decibels(outcome.reference.run(None, feeds)[0], outcome.answers(feeds)[0][0]) > 33


@pytest.mark.parametrize(
    ("ending", "adds"),
    [
        ("y = Identity(d)", 2),  # as before a pre-norm block
        ("y = Add(d, n)", 3),  # as in BERT
        ("y = Mul(d, n)", 3),  # nothing can take the shift back, so its Add stays
    ],
)
def test_a_centre_goes_into_the_bias_of_the_norm(ending, adds):
    text = f"""(float[1,T,{WIDTH}] x) => (float[1,T,{WIDTH}] y) {{ [norm] n = LayerNormalization(x, gain, shift)
        [up] p = MatMul(n, U) u = Add(p, bias) t = Tanh(u) [down] q = MatMul(t, D) d = Add(q, bias) {ending} }}"""
    shift = 8 * normal(WIDTH, seed=1)
    matrices = {"U": weight(WIDTH, WIDTH), "D": weight(WIDTH, WIDTH, seed=1)}
    constants = {"gain": np.exp(normal(WIDTH) / 2), "shift": shift, "bias": -shift @ matrices["U"], **matrices}
    outcome = quantized(spell(text, **constants), [tokens(seed) for seed in range(4)], mode="dynamic", task="other")
    assert outcome.operators["Add"] == adds
    assert min(outcome.units[name].sqnr_db for name in ("norm", "up", "down")) > 25
