"""The verdict on real files: what it says, and that the default never fails it."""

import json
from importlib.metadata import version

import numpy as np
import pytest

import quantkit
from quantkit.errors import ModelError, RecipeError
from tests.onnx.outcome import decibels, quantized, rule, session, weight
from tests.onnx.spelled import normal, spell

SPREAD = np.array([5e4, 12, 0.5, 0.01] * 8, np.float32)  # of a table's raw columns


def answers(model, x):
    return session(model).run(None, {"x": x})[0]


def classifier(tail="logits = MatMul(r, V)", output="float[N,10] logits"):
    return spell(
        f"(float[N,32] x) => ({output}) {{ h = MatMul(x, W) r = Relu(h) {tail} }}",
        W=weight(32, 64),
        V=8 * weight(64, 10),
    )


def detector(factor=1.0):
    """Four rows of pixels above eight of scores, in one output."""
    text = """(float[1,3,16,16] x) => (float[1,12,256] y) {
        a = Conv(x, W) f = Relu(a) b = Conv(f, B) c = Conv(f, C, low) s = Sigmoid(c)
        boxes = Mul(b, stride) scores = Mul(s, factor) all = Concat<axis=1>(boxes, scores) y = Reshape(all, flat) }"""
    weights = {"W": weight(32, 3, 1, 1), "B": weight(4, 32, 1, 1), "C": 4 * weight(8, 32, 1, 1)}
    return spell(text, **weights, low=[-8.0] * 8, stride=300.0, factor=factor, flat=[1, 12, 256])


def sines(width):
    """No rounding of the first layer survives the sine behind it."""
    text = "(float[N,32] x) => (float[N,8] y) { [first] a = MatMul(x, W) s = Sin(a) [last] y = MatMul(s, V) }"
    return spell(text.replace("8] y", f"{width}] y"), W=40 * normal(32, 64), V=weight(64, width))


def test_the_agreement_is_that_of_the_saved_file(tmp_path):
    model, fresh = classifier(), normal(300, 32, seed=1)
    labels = answers(model, fresh).argmax(1)
    labels[:30] = (labels[:30] + 1) % 10
    result = quantkit.quantize(model, normal(64, 32), eval_data=(fresh, labels), recipe="minmax")
    report, got = result.report, answers(result.model, fresh).argmax(1)
    assert (report.task, report.samples_judged, report.holds) == ("classification", 300, True)
    assert [figure.value for figure in report.figures[:3]] == [report.agreement, 0.9, np.mean(got == labels)]
    assert report.agreement == np.mean(got == answers(model, fresh).argmax(1)) < 1
    assert str(report).startswith("On 300 samples (the evaluation data), the result has the same top class as float")
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["version"], saved["recipe"]["ranges"], saved["quantkit_version"]) == (
        2,
        "minmax",
        version("quantkit"),
    )
    assert saved["model_hash"] != quantkit.quantize(sines(8), recipe="dynamic").report.model_hash != ""


@pytest.mark.parametrize(("count", "judged"), [(31, 31), (40, 10), (100, 25), (128, 25), (500, 100)])
def test_enough_samples_are_kept_out_to_tell(count, judged):
    report = quantkit.quantize(classifier(), normal(count, 32), recipe="minmax").report
    assert report.samples_judged == judged
    assert ("too few to keep any out" in report.verdict) == (count < 32)


def test_ids_are_judged_as_classes_and_cost_no_float():
    model = classifier("z = MatMul(r, V) y = ArgMax<axis=1, keepdims=0>(z)", "int64[N] y")
    outcome = quantized(model, list(normal(200, 1, 32)), close=None)
    assert (outcome.report.task, outcome.float_products) == ("classification", 0)


@pytest.mark.parametrize("task", [None, "other"])
def test_pixels_hide_no_scores(task):
    report = quantkit.compare(detector(), detector(0.0), list(normal(8, 1, 3, 16, 16)), task=task)
    assert report.task == (task or "detection")
    assert report.sqnr_db < 1 and report.verdict.startswith("The result fails")


def test_a_detectors_ranges_clip_no_object():
    data = list(normal(30, 1, 3, 16, 16))
    data[0][..., 0, 0] *= 6
    model = detector()
    wanted, got = (answers(each, 1.1 * data[0])[0, 4:] for each in (model, quantkit.quantize(model, data).model))
    boxes = [answers(each, 1.1 * data[0])[0, :4, 0] for each in (model, quantkit.quantize(model, data).model)]
    assert decibels(wanted, got) > 17 and decibels(*boxes) > 25


def test_weights_stay_float_where_the_floor_needs_it():
    model, fresh = sines(64), normal(100, 32, seed=1)
    outcome = quantized(model, list(normal(64, 1, 32)), close=None)
    assert outcome.modes["first"] == "float" != outcome.modes["last"]
    assert "integer weights" in outcome.units["first"].reason
    assert outcome.report.holds and decibels(answers(model, fresh), answers(outcome.model, fresh)) > 25


def test_nothing_worth_having_is_an_error():
    with pytest.raises(ModelError, match="nearly all of its weights in float"):
        quantkit.quantize(sines(1), normal(64, 32))


@pytest.mark.parametrize("recipe", ["minmax", quantkit.Recipe(rules=[rule("first", mode="static")])])
def test_a_recipe_that_forbids_sparing_gets_its_file_and_the_truth(recipe):
    report = quantkit.quantize(sines(64), normal(64, 32), recipe=recipe).report
    assert report.holds is False and str(report).startswith("The result fails")


def test_the_floor_holds_on_samples_that_the_search_did_not_take():
    """The search takes 64 of the 640, evenly spread. One that lies between them is far outside the calibrated range."""
    fresh = normal(640, 32, seed=1)
    fresh[5] *= 100
    result = quantkit.quantize(classifier(), normal(64, 32), eval_data=fresh, task="regression")
    assert result.report.holds and decibels(answers(classifier(), fresh), answers(result.model, fresh)) > 20


def test_raw_columns_are_evened_out_and_stay_integer():
    text = "(float[N,32] x) => (float[N,12] y) { a = Gemm(x, W, B) r = Relu(a) l = Gemm(r, V) y = Add(l, season) }"
    first = weight(32, 64)
    model = spell(text, W=first / SPREAD[:, None], B=-2 * first.sum(0), V=weight(64, 1), season=10 * normal(12))
    data, fresh = ((normal(rows, 32) + 2) * SPREAD for rows in (128, 200))
    outcome = quantized(model, data, eval_data=fresh, close=None)
    wanted, got = answers(model, fresh), answers(outcome.model, fresh)
    real = decibels(wanted - wanted.mean(0), got - wanted.mean(0))
    assert not outcome.float_products and real > 20
    assert outcome.report.sqnr_db == pytest.approx(real, abs=0.1)


def test_min_agreement_is_a_budget():
    model, fresh = classifier(), normal(400, 32, seed=1)
    plain, held = (
        quantkit.quantize(model, normal(64, 32), eval_data=fresh, recipe=quantkit.Recipe(min_agreement=least))
        for least in (0.5, 0.995)
    )
    same = np.mean(answers(held.model, fresh).argmax(1) == answers(model, fresh).argmax(1))
    assert plain.report.agreement < 0.995 <= held.report.agreement == same
    with pytest.raises(RecipeError, match="min_agreement needs a task"):
        quantkit.quantize(model, fresh, recipe=quantkit.Recipe(min_agreement=0.9), task="other")


@pytest.mark.parametrize(
    ("options", "holds"),
    [({"metric": quantkit.Metric(lambda run: 1, 0.1)}, True), ({"recipe": quantkit.Recipe(min_sqnr=-20)}, False)],
)
def test_only_a_lower_bar_of_the_users_waives_the_floor(options, holds):
    assert quantkit.quantize(sines(64), normal(64, 32), **options).report.holds is holds


def test_a_metric_is_reported_by_quantize_and_by_compare():
    model, x = classifier(), normal(1, 32, seed=2)
    result = quantkit.quantize(model, normal(16, 32), metric=quantkit.Metric(lambda run: run(x)["logits"].max()))
    scores = result.report.metric
    assert (scores.of_float, scores.of_result) == pytest.approx(
        [answers(each, x).max() for each in (model, result.model)]
    )
    assert f"{scores.of_result:.6g}" in str(result.report)
    strict = quantkit.Metric(lambda run: -abs(run(x)["logits"].max() - scores.of_float), max_drop=1e-5)
    assert "the drop is over the 1e-05 allowed" in str(quantkit.compare(model, result.model, x, metric=strict))


@pytest.mark.true_default
def test_a_small_layer_that_makes_most_of_the_error_is_spared_for_next_to_no_time(tune):
    """Rare large values stretch the range of the head's output, and the sine behind it needs the small ones."""
    text = """(float[1,32,32,32] x) => (float[1,16,1,1] y) {
        [body] a = Conv<pads=[1,1,1,1]>(x, W) r = Relu(a) [more] b = Conv<pads=[1,1,1,1]>(r, V) t = Relu(b)
        p = MaxPool<kernel_shape=[32,32]>(t) [head] h = Conv(p, H, far) y = Sin(h) }"""
    weights = {"W": weight(64, 32, 3, 3), "V": weight(64, 64, 3, 3), "H": weight(16, 64, 1, 1)}
    model, data = (
        spell(text, **weights, far=np.linspace(-45, 45, 16, dtype=np.float32)),
        list(normal(40, 1, 32, 32, 32)),
    )
    spared = quantized(model, data, task="other", close=None)
    tune(modest_db=0)
    plain = quantized(model, data, task="other", close=None)
    assert (spared.modes["body"], spared.modes["more"]) == ("static", "static")
    assert plain.report.holds and spared.report.sqnr_db > plain.report.sqnr_db + 2


def test_the_first_layers_stay_float_where_that_takes_fewer_weights_than_the_noisiest(tune):
    """For its size `side` is the noisiest, yet float weights in `first` alone will do."""
    tune(scale_search_width=0)  # its short rows would gain by that, and no longer be the noisiest
    text = """(float[N,64] x, float[N,16] z) => (float[N,64] y) { [first] a = MatMul(x, A) s = Sin(a)
        [side] b = MatMul(z, B) t = Sin(b) u = Add(s, t) [last] y = MatMul(u, C) }"""
    model = spell(text, A=42 * weight(64, 64), B=33 * weight(16, 64), C=weight(64, 64, seed=1))
    data = [{"x": normal(1, 64, seed=seed), "z": normal(1, 16, seed=-seed % 999)} for seed in range(1, 65)]
    outcome = quantized(model, data, close=None, task="other")
    assert [outcome.modes[name] == "float" for name in ("first", "side", "last")] == [True, False, False]
    assert outcome.report.holds and "this early" in outcome.units["first"].reason
