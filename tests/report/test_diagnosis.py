"""Each diagnosis is put to the test: its recipe lines are pasted into a recipe, and must mend the result."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import quantkit
from quantkit.backends.formats import identify
from quantkit.backends.onnx.backend import open_model
from quantkit.judges.panel import Panel, Scorecard
from quantkit.model.graph import Graph, Kind, Mode, Tensor, Unit
from quantkit.model.signature import Sample
from quantkit.model.work import tensor_sizes
from quantkit.pipeline import advice
from quantkit.report.diagnose.diagnosis import Diagnosis, Suspect
from quantkit.report.diagnose.rules import as_toml
from quantkit.report.facts import Finding
from quantkit.report.measure import probes
from quantkit.report.measure.limits import limits_of
from quantkit.report.overview import unit_facts
from quantkit.targets.onnx import TARGETS
from tests.report.models import WIDTH, chain, chain_with_a_wide_channel, model_of, rotations, rows


@pytest.fixture
def follow_advice(tmp_path):
    """Gives the first finding and the dB that the printed recipe lines gain, which must be what the report promised."""

    def follow(model, samples, recipe, **given):
        path = tmp_path / "recipe.toml"
        path.write_text(recipe)
        given = {"recipe": path, "eval_data": rows(seed=2), **given}
        before = quantkit.quantize(model, samples, **given).report
        printed = str(before).split("Recipe lines that would change this\n")[1].split("\n\nNotes")[0]
        path.write_text(f"{recipe}\n{printed.split('Warnings')[0]}", encoding="utf-8")
        after = quantkit.quantize(model, samples, **given).report
        promises = [finding.measured for finding in before.diagnosis if finding.recipe]
        assert promises[0].startswith(f"With these lines: {before.sqnr_db:.1f} dB to")
        assert f" to {after.sqnr_db:.1f} dB" in promises[-1]
        assert promises[-1] in str(before)
        return before.diagnosis[0], after.sqnr_db - before.sqnr_db

    return follow


def detector_head():
    """Boxes and very negative class logits are joined, moved and parted again. The output joins pixels and scores."""
    random, node = np.random.default_rng(0), helper.make_node
    constants = {
        "wb": random.normal(size=(WIDTH, 4)).astype(np.float32),
        "wc": random.normal(size=(WIDTH, 8)).astype(np.float32),
        "bc": np.full(8, -14, np.float32),
        "sizes": np.array([4, 8]),
        "stride": np.float32(32),
    }
    nodes = [
        node("Gemm", ["x", "wb"], ["b"], "box"),
        node("Gemm", ["x", "wc", "bc"], ["c"], "class"),
        node("Concat", ["b", "c"], ["head"], "join", axis=1),
        node("Transpose", ["head"], ["turned"], "turn"),
        node("Split", ["turned", "sizes"], ["b2", "c2"], "part", axis=0),
        node("Mul", ["b2", "stride"], ["boxes"], "decode"),
        node("Sigmoid", ["c2"], ["scores"], "score"),
        node("Concat", ["boxes", "scores"], ["y"], "answer", axis=0),
    ]
    return model_of(nodes, {"x": [16, WIDTH]}, {"y": [12, 16]}, constants)


def test_uneven_channels(follow_advice):
    finding, gain = follow_advice(chain_with_a_wide_channel(), rows(), 'base = "minmax"')
    assert finding.unit == "fc2"  # the signal falls at fc3, which only brings the loss out
    assert "channels" in finding.cause
    assert "smooth = true" in finding.recipe  # whose statistics this recipe does not gather
    assert gain > 15


def test_stored_statistics_get_only_lines_that_they_can_serve(follow_advice):
    model = chain_with_a_wide_channel()
    stats = quantkit.calibrate(model, rows(), recipe="minmax")
    finding, gain = follow_advice(model, rows(), 'base = "minmax"', stats=stats)
    assert "smooth" not in finding.recipe
    assert gain > 15


def test_the_promise_holds_where_the_next_run_searches_anew(follow_advice):
    recipe = 'base = "default"\n[[rules]]\nname = "fc3"\nmode = "weight_only"\nweights = "int4"'
    finding, gain = follow_advice(chain(rotations(4)), rows(), recipe)
    assert finding.unit == "fc3"
    assert gain > 6


def test_lines_that_do_not_help_fall_to_float_or_are_dropped(monkeypatch):
    def diagnosis(*remedies):
        finding = Finding(unit="fc2", costs="fidelity", evidence="", cause="")
        monkeypatch.setattr(Diagnosis, "of_fidelity", lambda _: [Suspect(finding, remedies)])
        report = quantkit.quantize(chain_with_a_wide_channel(), rows(), recipe="minmax").report
        return [found.recipe for found in report.diagnosis if found.costs == "fidelity"]

    useless, in_float = {"fc1": {"bias_correction": True}}, {"fc2": {"mode": "float"}, "fc3": {"mode": "float"}}
    assert diagnosis(useless) == []
    assert diagnosis(useless, in_float) == [as_toml(in_float)]


def test_a_large_model_gets_trials_only_if_it_fails_and_they_never_change_the_file(monkeypatch):
    def result(model):
        return quantkit.quantize(model, rows(), recipe="int4" if model is holding else "minmax")

    holding, failing = chain(rotations(2)), chain_with_a_wide_channel()
    tried = result(holding)
    assert tried.report.diagnosis[0].recipe
    assert not any("min_sqnr" in note for note in tried.report.notes)
    monkeypatch.setattr(advice, "_WORK_OF_WEIGHT", 1e12)
    untried = result(holding)
    assert untried.model == tried.model
    assert untried.report.diagnosis[0].cause == tried.report.diagnosis[0].cause
    assert not any(finding.recipe or finding.measured for finding in untried.report.diagnosis)
    assert any("min_sqnr" in note for note in untried.report.notes)
    assert not result(failing).report.diagnosis[0].recipe  # one plan would take minutes
    monkeypatch.setattr(advice, "_HUGE_PLAN", float("inf"))
    assert result(failing).report.diagnosis[0].recipe


def test_compare_names_causes_and_offers_no_lines():
    model = chain_with_a_wide_channel()
    findings = quantkit.compare(model, quantkit.quantize(model, rows(), recipe="minmax").model, rows()).diagnosis
    assert findings[0].unit == "fc2"
    assert not any(finding.recipe for finding in findings)


def test_each_value_gets_the_limits_of_the_readers_that_it_reaches():
    backend = open_model(identify(detector_head()), TARGETS[0])
    graph = backend.graph
    with backend.observe(list(graph.producers), ()) as observe:
        tensors = observe(Sample(signature=backend.signatures[0].name, feeds={"x": rows()[0]}, seed=0))
    for name, reach in {"b": [np.inf] * 4, "c": [7] * 8, "head": [np.inf] * 4 + [7] * 8}.items():
        low, high = limits_of(graph, tensors, name, tensors[name][0])
        assert (-low).tolist() == high.tolist() == reach


@pytest.mark.parametrize(
    ("kind", "op", "inputs", "outputs", "limits"),
    [
        (Kind.MAX_POOL, "MaxPool", ("x",), ("y",), [-3, np.inf]),
        (Kind.MAXIMUM, "MAXIMUM", ("x", "bounds"), ("y",), [-2, np.inf]),
        (Kind.MAXIMUM, "Minimum", ("x", "bounds"), ("y",), [-np.inf, 1]),
        (Kind.MAXIMUM, "LESS", ("x", "bounds"), (), [-np.inf, np.inf]),
    ],
)
def test_what_a_reader_never_picks_may_clip(kind, op, inputs, outputs, limits):
    reader = Unit(name="reader", kind=kind, op=op, inputs=inputs, outputs=outputs)
    tensors = {"x": Tensor(), "y": Tensor(), "bounds": Tensor(constant=np.array([-2.0, 0, 1, 0]))}
    graph = Graph(units=(reader,), tensors=tensors, inputs=("x",), outputs=outputs)
    seen = {"x": np.array([-9.0, -3, 2, 5]), "y": np.array([-3.0, 5])}
    assert limits_of(graph, seen, "x", seen["x"])[:, 0].tolist() == limits


def test_the_tensors_that_tell_limits_are_probed_first(monkeypatch):
    graph = open_model(identify(detector_head()), TARGETS[0]).graph
    monkeypatch.setattr(probes, "_MOST_TAPPED", 16 * 12)
    assert set(probes._worth_tapping(graph, tensor_sizes(graph, None))) == {"b2", "c2"}


def test_clipping_that_no_reader_can_tell_is_no_noise():
    """The samples that are judged have logits far under the calibrated range, and every score stays near zero."""
    random, node = np.random.default_rng(0), helper.make_node
    weights = np.abs(random.normal(size=(WIDTH, 8))).astype(np.float32) / 2
    nodes = [
        node("MatMul", ["x", "w"], ["c"], "class"),
        node("Transpose", ["c"], ["t"]),
        node("Sigmoid", ["t"], ["s"]),
        node("MatMul", ["s", "mix"], ["y"]),
    ]
    model = model_of(nodes, {"x": [16, WIDTH]}, {"y": [8, 16]}, {"w": weights, "mix": rotations(1, 16)[0]})
    fresh = rows(seed=2)
    for sample in fresh:
        sample[0] = -3
    recipe = quantkit.Recipe(mode="static", ranges="minmax")
    report = quantkit.quantize(model, rows(), recipe=recipe, eval_data=fresh).report
    plot = next(plot for plot in report.distributions if plot.tensor == "c")
    assert plot.low < plot.kept[0] - 10
    assert report.units[0].sqnr_db > 30


def test_a_clipped_value_keeps_its_sign():
    model = chain([np.eye(WIDTH, dtype=np.float32)] * 2)
    quantized = quantkit.quantize(model, rows(), recipe="minmax").model
    fresh = rows(4)
    for sample in fresh:
        sample[:, 0] = -25.2
    assert "reaches -25.2," in quantkit.compare(model, quantized, fresh).diagnosis[0].cause


def test_a_large_part_of_an_output_does_not_hide_a_small_one():
    weights = {"wb": 100 * rotations(1)[0], "ws": rotations(2)[1]}
    nodes = [
        helper.make_node("MatMul", ["x", "wb"], ["b"], "large"),
        helper.make_node("MatMul", ["x", "ws"], ["s"], "small"),
        helper.make_node("Concat", ["b", "s"], ["y"], axis=1),
    ]
    model = model_of(nodes, {"x": [16, WIDTH]}, {"y": [16, 2 * WIDTH]}, weights)
    rule = quantkit.Rule(name="small", settings={"weights": "int4"})
    report = quantkit.quantize(model, rows(), recipe=quantkit.Recipe(mode="weight_only", rules=[rule])).report
    assert {unit.name: unit.noise_share for unit in report.units}["small"] > 0.9


def test_proven_and_high_figures_need_no_diagnosis():
    """Each row clearly belongs to one class, which 4 bits keep."""
    weights = rotations(2)
    model = chain(weights)
    clear = [(sample + 10 * np.eye(16, WIDTH, dtype=np.float32)) @ (weights[0] @ weights[1]).T for sample in rows(24)]
    report = quantkit.quantize(model, rows(), recipe="int4", eval_data=clear, task="classification").report
    assert report.agreement == 1
    assert report.sqnr_db < 35
    assert not report.diagnosis


def test_the_shares_follow_where_the_noise_is_made():
    even = quantkit.quantize(chain(rotations(4)), rows(), recipe="minmax", eval_data=rows()).report
    # All round their weights. The first also rounds the model's input, and the last leaves its output in float.
    first, second, third, fourth = (unit.noise_share for unit in even.units)
    assert second == pytest.approx(third, abs=0.1)
    assert first > second > 2 * fourth > 0.1
    uneven = quantkit.quantize(chain_with_a_wide_channel(), rows(), recipe="minmax").report
    first, second, third, fourth = (unit.noise_share for unit in uneven.units)
    assert second > third > first + fourth
    assert first + second + third + fourth == pytest.approx(1)


def test_a_range_that_clips(follow_advice):
    recipe = 'base = "minmax"\n[[rules]]\nname = "fc2"\nranges = "percentile"\npercentile = 80.0'
    finding, gain = follow_advice(chain(rotations(4)), rows(), recipe)
    assert (finding.unit, "cut off" in finding.cause) == ("fc2", True)
    assert gain > 10


def test_weights_in_too_few_bits(follow_advice):
    recipe = 'base = "weight_only"\n[[rules]]\nname = "fc3"\nweights = "int4"'
    finding, gain = follow_advice(chain(rotations(4)), rows(), recipe)
    assert (finding.unit, "4 bits" in finding.cause) == ("fc3", True)
    assert gain > 6


def test_weights_on_one_scale(follow_advice):
    weights = rotations(2)
    weights[0][:, 0] = 0  # so the second product meets its one large weight with zero
    weights[1][0, 0] = 10
    finding, gain = follow_advice(chain(weights), rows(), 'base = "minmax"\nper_channel = false')
    assert (finding.unit, "weights share one scale" in finding.cause) == ("fc2", True)
    assert gain > 5


def test_awkward_names_survive_the_paste(follow_advice):
    names = ["a", 'b"]\nmode = "x', "c\\*\x1b[2J\u00e9\U0001f600", "d"]
    _, gain = follow_advice(chain_with_a_wide_channel(names), rows(), 'base = "minmax"')
    assert gain > 15


def test_the_worst_tensor_is_plotted_with_its_range():
    samples = rows(2)
    model = chain_with_a_wide_channel()
    report = quantkit.quantize(model, iter(samples), recipe="minmax", eval_data=iter(samples)).report
    plot = report.distributions[0]
    wide = 300 * (np.concatenate(samples) @ rotations(2)[0] @ rotations(2)[1])[:, 0]
    assert plot.tensor == "fc2 out"
    assert plot.kept == pytest.approx((wide.min(), wide.max()), rel=0.02)
    assert sum(plot.counts) >= 2 * 16 * WIDTH


def test_integer_only_gets_no_advice_that_it_forbids():
    recipe = quantkit.Recipe(integer_only=True, equalize=False, smooth=False)
    findings = quantkit.quantize(chain_with_a_wide_channel(), rows(), recipe=recipe).report.diagnosis
    assert findings
    assert not any("mode" in finding.recipe for finding in findings)


@given(st.text())
def test_any_name_is_one_printable_toml_string(name):
    lines = as_toml({name: {"per_channel": True}})
    assert tomllib.loads(lines) == {"rules": [{"name": name, "per_channel": True}]}
    assert [line.isprintable() for line in lines.splitlines()] == [True] * 3


class TestTime:
    """The times are set here, since a test must not depend on the clock."""

    def findings(self, target=TARGETS[0], **second):
        graph = open_model(identify(chain(rotations(2))), target).graph
        quick = replace(unit_facts(graph.units[0], Mode.STATIC, ""), seconds=1e-3, float_seconds=3e-3)
        units = [quick, replace(quick, name="fc2", **second)]
        diagnosis = Diagnosis(graph, units, {}, None, quantkit.Recipe(), target, Scorecard(Panel(judges={}, others={})))
        return [(suspect.finding.unit, *map(as_toml, suspect.remedies)) for suspect in diagnosis.of_time()]

    def test_kernels_that_beat_float_are_not_named(self):
        assert self.findings(seconds=2e-3) == []

    @pytest.mark.parametrize("second", [{"seconds": 9e-3}, {"fell_back": True, "mode": Mode.FLOAT}])
    def test_a_slow_kernel_or_a_fall_back_should_be_float(self, second):
        assert self.findings(**second) == [("fc2", as_toml({"fc2": {"mode": "float"}}))]

    def test_a_heavy_float_unit_should_be_quantized(self):
        assert self.findings(mode=Mode.FLOAT, seconds=3e-3) == [("fc2", as_toml({"fc2": {"mode": "auto"}}))]

    def test_a_target_that_wants_integer_kernels_keeps_slow_ones(self):
        assert self.findings(target=replace(TARGETS[0], keeps_slow_kernels=True), seconds=9e-3) == []
