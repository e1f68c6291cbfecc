"""Refining fits each layer from the quantized network's own inputs, over stages that compute what the model does."""

import io
import os
import sys
from contextlib import closing

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantkit
from quantkit import memory
from quantkit.backends.formats import identify, open_backend
from quantkit.backends.onnx.runtimes import session
from quantkit.calibration import runner, side_by_side
from quantkit.calibration.stages import Walk
from quantkit.pipeline import evidence, planning
from quantkit.quantizer.refine.layers import Regression
from quantkit.quantizer.refine.solve import beyond_chance
from quantkit.quantizer.refine.sums import ErrorSums, InputSums
from quantkit.report.measure import comparison
from quantkit.targets.catalog import TARGETS
from tests.folders import tiny
from tests.onnx.outcome import decibels, quantized, rule, samples, uniform, weight
from tests.onnx.spelled import normal, sample, spell

REFINED = "each layer refined on the quantized network's inputs"
COARSE = {"per_channel": False, "smooth": False, "equalize": False}


@pytest.fixture(autouse=True)
def _without_advice(monkeypatch):
    """Each remedy that it tries would be refined anew."""
    monkeypatch.setattr(planning, "advised", lambda report, *_: report)


def is_refined(report):
    return any(trial.label == REFINED and trial.kept for trial in report.trials)


def fidelity(outcome, data):
    expected = [outcome.reference.run(None, feeds)[0] for feeds in data]
    return decibels(expected, [outcome.answers(feeds)[0][0] for feeds in data])


def gain(model, data, preset=None, **settings):
    """In dB, on samples that neither result saw."""
    fit, fresh = data[:-8], data[-8:]
    settings = {"placement": "table", "close": None, **settings}
    plain, refined = (quantized(model, fit, preset, refine=refine, **settings) for refine in (False, True))
    assert is_refined(refined.report) and not is_refined(plain.report)
    assert refined.kernels == plain.kernels
    return fidelity(refined, fresh) - fidelity(plain, fresh)


def products(last="W3"):
    text = f"""(float[1,T,64] x) => (float[1,T,64] y) {{
        a = MatMul(x, W0) ab = Add(a, B) n = LayerNormalization(ab, G) b = MatMul(n, W1) r = Tanh(b)
        c = MatMul(r, W2) s = Add(ab, c) d = MatMul(s, {last}) y = Add(d, B) }}"""
    layers = {"W0": weight(64, 64), "W1": weight(64, 128), "W2": weight(128, 64), last: weight(64, 64, seed=1)}
    return spell(text, B=normal(64), G=uniform(64, low=0.2, high=3), **layers)


def rows(count=32):
    """Of few directions, so that the errors of one layer can be told from its signal."""
    return [{"x": normal(1, 64, 12, seed=seed) @ weight(12, 64) + 1} for seed in range(count)]


def convolutions():
    """With channels that get padded, a stem that gets folded, and channel scales."""
    text = """(float[1,3,16,16] x) => (float[1,12,8,8] y) {
        a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, W0, B) r = Relu(a) b = Conv<pads=[1,1,1,1], group=28>(r, D, B)
        t = Relu(b) c = Conv(t, W1, B) s = Add(r, c) y = Conv(s, W2) }"""
    first = weight(28, 3, 3, 3) * uniform(28, 1, 1, 1, low=0.1, high=4)
    return spell(text, W0=first, B=normal(28), D=weight(28, 1, 3, 3), W1=weight(28, 28, 1, 1), W2=weight(12, 28, 1, 1))


def test_products_with_4_bits_gain():
    assert gain(products(), rows(), "int4") > 1.5


@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
def test_a_product_makes_up_for_a_coarse_one_before_it(mode):
    text = "(float[64,8] x) => (float[64,16] y) { a = Gemm(x, W, B) n = LayerNormalization(a, G) y = Gemm(n, V, C) }"
    first = weight(8, 64) + 30 * (np.arange(8 * 64) == 0).reshape(8, 64).astype(np.float32)
    model = spell(text, W=first, B=normal(64), G=uniform(64, low=0.1, high=9), V=weight(64, 16), C=normal(16))
    model.graph.node[0].name = "first"
    data = [{"x": each["x"] * np.float32([0.01, *[1] * 7])} for each in samples(24, x=(64, 8))]
    assert gain(model, data, mode=mode, rules=[rule("first", **COARSE)]) > 3


def test_static_convolutions_gain_and_keep_their_layout():
    coarse = [rule(kind="conv", per_channel=False)]  # or the weights' errors are too small to show
    assert gain(convolutions(), samples(40, x=(1, 3, 16, 16)), mode="static", rules=coarse) > 0.15


def test_a_move_that_only_fits_noise_is_not_made():
    """Exact weights on rounded activations: with four patches a column, least squares would add a quarter."""
    rng = np.random.default_rng(0)
    patches, noise, signs = rng.normal(size=(1, 256, 64)), rng.normal(size=(1, 256, 32)), rng.choice([-1, 1], (256, 1))
    wanted = rng.normal(size=(1, 32, 64))

    def move(errors):
        cross, chance = ((errors * each).swapaxes(1, 2) @ patches for each in (1, signs))
        hessian = (patches.swapaxes(1, 2) @ patches).astype(np.float32)
        found = Regression(
            weights=None, count=256, mean=None, mean_error=None, hessian=hessian, cross=cross, chance=chance
        )
        return beyond_chance(hessian, found, np.ones(1))

    assert np.abs(move(noise)).mean() < 0.01
    assert decibels(wanted, move(noise + patches @ wanted.swapaxes(1, 2))) > 10


def test_a_layer_makes_up_for_the_drift_of_the_stream_that_it_adds_to():
    """The second layer's own input is exact, so all that it gains is the first one's error."""
    text = "(float[1,T,64] x) => (float[1,T,64] y) { a = MatMul(x, W) p = MatMul(a, V) b = MatMul(x, U) y = Add(a, b) }"
    model = spell(text.replace("y) {", "y, float[1,T,64] p) {"), **{n: weight(64, 64, seed=ord(n)) for n in "WVU"})
    for node in model.graph.node:
        node.name = node.output[0]
    rules = [rule("b", weights="int8"), rule("p", weights="int8")]
    assert gain(model, samples(24, x=(1, 64, 64)), "int4", rules=rules) > 6


def test_shared_weights_stay_one_tensor():
    model, data = products(last="W0"), rows()
    plain, refined = (quantized(model, data, "int4", close=None, refine=refine) for refine in (False, "auto"))
    assert is_refined(refined.report)
    assert refined.report.quantized_bytes == plain.report.quantized_bytes
    assert fidelity(refined, data) > fidelity(plain, data)


def test_it_is_off_for_other_models_and_skipped_without_samples():
    model, data = products(), rows(8)
    assert not is_refined(quantized(model, data, close=None).report)
    stats = quantkit.calibrate(model, data, recipe="int4", progress=False)
    for evaluation in (None, data):
        report = quantized(model, None, "int4", close=None, stats=stats, eval_data=evaluation).report
        assert not is_refined(report)
        assert any("Refining was skipped" in note for note in report.notes)


def test_small_convolutions_are_refined_unasked_where_samples_were_kept_out(tune):
    def was_tried(count, **settings):
        report = quantized(convolutions(), samples(count, x=(1, 3, 16, 16)), mode="static", **settings).report
        return any(trial.label == REFINED for trial in report.trials)

    tune(enough_db=60)
    assert was_tried(32) and not was_tried(8) and not was_tried(32, refine=False)
    tune(enough_db=60, most_unasked_work=1e6)
    assert not was_tried(32)


def test_a_worse_plan_is_dropped(tune):
    model, data = products(), rows()
    tune(refine_move=20)
    dropped, plain = (quantized(model, data, "int4", close=None, refine=refine) for refine in (True, False))
    assert dropped.model == plain.model
    assert any("refined weights were dropped" in note for note in dropped.report.notes)


def test_calls_are_dropped_where_their_activations_would_fill_the_disk(monkeypatch):
    most = []
    monkeypatch.setattr(side_by_side, "MOST_HELD_BYTES", 500_000)
    monkeypatch.setattr(side_by_side, "_MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(np, "save", lambda path, values, save=np.save: (save(path, values), most.append(_held(path))))
    assert quantized(products(), rows(), "int4", close=None).report.trials[-1].label == REFINED
    assert 200_000 < max(most) < 300_000


def test_neither_the_cores_nor_the_place_of_the_activations_changes_a_byte(monkeypatch):
    def made_with(cores, room):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
        monkeypatch.setattr(side_by_side, "_MOST_BYTES_IN_MEMORY", room)
        outcome = quantized(products(), rows(), "int4", close=None)
        assert outcome.report.trials[-1].label == REFINED
        return outcome.model

    monkeypatch.setattr("quantkit.threads._LEAST_BYTES", 0)
    assert made_with(1, 0) == made_with(3, 200_000)


def _held(path):
    return sum(file.stat().st_size for file in path.parent.iterdir())


def test_the_graphs_of_a_folder_are_refined_together(tmp_path):
    source = tiny.save_translator(tmp_path / "float")
    before, after = quantkit.quantize(source, tiny.sentences(6), recipe="int4", progress=False).report.trials
    assert after.kept and after.distortion_db > before.distortion_db + 0.3


def test_a_large_model_gets_the_same_file_from_stages_and_shelves(tmp_path, monkeypatch, tune):
    tune(hessian_bytes_before_refining=0)
    source = tiny.save_causal(tmp_path / "float") / "model.onnx"

    def result():
        return quantkit.quantize(source, tiny.sentences(8, 256), length=256, recipe="int4", progress=False)

    small = result()
    for module in (memory, runner, evidence, comparison, session):
        monkeypatch.setattr(module, "LARGE_MODEL", 0)
    monkeypatch.setattr(memory, "_LEAST_BYTES", 1)
    monkeypatch.setattr(memory, "_SEGMENT_BYTES", 1 << 20)
    monkeypatch.setattr(runner, "_WEIGHTS_IN_A_STAGE", 1)
    monkeypatch.setattr(memory.gc, "collect", int)  # slow beside the other tests' objects
    large = result()
    assert is_refined(large.report)
    assert (large.model, large.report.figures) == (small.model, small.report.figures)


def test_scales_that_are_chosen_within_gptq_leave_less_error(tune):
    model = spell("(float[1,T,80] x) => (float[1,T,64] y) { y = MatMul(x, W) }", W=weight(80, 64))
    data = [{"x": normal(1, 256, 80, seed=seed) @ weight(80, 80)} for seed in range(8)]
    within = fidelity(quantized(model, data, "int4", close=None, refine=False), data)
    tune(block_gptq=False)
    assert within > fidelity(quantized(model, data, "int4", close=None, refine=False), data) + 0.3


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_shows_each_step_and_what_is_left(monkeypatch, progress):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    quantkit.quantize(products(), rows(4), recipe="int4", progress=progress)
    shown = terminal.getvalue()
    steps = "1 of 7: loading", "6 of 7: refining; then verifying", "7 of 7: verifying"
    assert all(step in shown for step in steps) if progress else not shown


def test_stages_give_what_the_whole_model_does():
    """A shape, a branch that reads from outside, and a tensor that skips a stage all cross the cuts."""
    text = """(float[N,8] x, bool flag) => (float[N,8] y) {
        size = Shape(x) a = MatMul(x, W) b = MatMul(a, W) flat = Flatten<axis=0>(b)
        c = If(flag) <then_branch = yes () => (float[N,8] p) { p = Add(a, x) },
                      else_branch = no () => (float[N,8] q) { q = Neg(a) }>
        d = Reshape(flat, size) y = Mul(c, d) }"""
    backend = open_backend(identify(spell(text, W=weight(8, 8))), TARGETS["onnxruntime"])
    calls = [sample(x=normal(count, 8), flag=np.array(count == 2)) for count in (2, 3)]
    wanted = [{"x"}, {"a"}, {"b", "a"}, {"y", "x"}]
    with backend.observe(set().union(*wanted), ()) as observe:
        whole = list(map(observe, calls))
    with closing(Walk(backend.stages(wanted))) as walk:
        for number, names in enumerate(wanted):
            for expected, found in zip(whole, walk.through(number, calls, None), strict=True):
                for name in names:
                    np.testing.assert_allclose(found[name], expected[name], atol=1e-6)
        assert walk.bytes == 0


def test_a_graph_that_cannot_be_cut_is_refined_through_taps():
    model = products()
    model.graph.node.insert(0, onnx.helper.make_node("RandomUniformLike", ["x"], ["noise"], high=1e-6))
    model.graph.node.insert(1, onnx.helper.make_node("Add", ["x", "noise"], ["noisy"]))
    model.graph.node[2].input[0] = "noisy"
    assert open_backend(identify(model), TARGETS["onnx"]).stages([{"y"}]) is None
    assert gain(model, rows(), "int4") > 1.5


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.integers(1, 9), st.sampled_from([0, 300]), st.booleans(), st.sampled_from([None, 1.0]))
def test_sums_in_parts_are_those_of_all_patches(groups, k, offset, centred, massive):
    patches, errors = normal(groups, 60, k) + offset, normal(groups, 60, 2, seed=1) + 1
    inputs, sums, weights = InputSums(patches[:, :20], massive), ErrorSums(groups, 2, k), []
    for part in np.split(np.arange(60), 3):
        added = inputs.add(patches[:, part])
        sums.add(errors[:, part], *added)
        weights += list(added[0])
    rows = patches - (np.average(patches.astype(float), 1, weights)[:, None] if centred else 0.0)
    hessian, cross = (np.einsum("gni,n,gnk->gik", left, weights, rows) for left in (rows, errors))
    np.testing.assert_allclose(inputs.hessian(centred=centred), hessian, rtol=1e-4, atol=1e-2)
    np.testing.assert_allclose(inputs.cross(sums, centred=centred), cross, rtol=1e-4, atol=1e-2)
