"""Each diagnosis is put to the test: its recipe lines are pasted into a recipe, and must mend the result."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantkit
from quantkit.backends.formats import identify
from quantkit.backends.onnx.backend import open_model
from quantkit.model.graph import Mode
from quantkit.report.diagnose.diagnosis import Diagnosis
from quantkit.report.diagnose.rules import as_toml
from quantkit.report.overview import unit_facts
from quantkit.targets.onnx import TARGETS
from tests.report.models import WIDTH, chain, chain_with_a_wide_channel, rotations, rows


@pytest.fixture
def follow_advice(tmp_path):
    """Gives the first finding and the dB that the printed recipe lines gain."""

    def follow(model, samples, recipe):
        path = tmp_path / "recipe.toml"
        path.write_text(recipe)
        before = quantkit.quantize(model, samples, recipe=path, eval_data=samples).report
        printed = str(before).split("Recipe lines that would change this\n")[1].split("\n\nNotes")[0]
        path.write_text(f"{recipe}\n{printed.split('Warnings')[0]}", encoding="utf-8")
        after = quantkit.quantize(model, samples, recipe=path, eval_data=samples).report
        return before.diagnosis[0], after.sqnr_db - before.sqnr_db

    return follow


def test_uneven_channels(follow_advice):
    finding, gain = follow_advice(chain_with_a_wide_channel(), rows(), 'base = "minmax"')
    assert finding.unit == "fc2"  # the signal falls at fc3, which only brings the loss out
    assert "channels" in finding.cause
    assert gain > 15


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
    assert gain > 8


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
        return [
            (found.unit, found.recipe)
            for found in Diagnosis(graph, units, {}, None, quantkit.Recipe(), target).of_time()
        ]

    def test_kernels_that_beat_float_are_not_named(self):
        assert self.findings(seconds=2e-3) == []

    @pytest.mark.parametrize("second", [{"seconds": 9e-3}, {"fell_back": True, "mode": Mode.FLOAT}])
    def test_a_slow_kernel_or_a_fall_back_should_be_float(self, second):
        assert self.findings(**second) == [("fc2", as_toml({"fc2": {"mode": "float"}}))]

    def test_a_heavy_float_unit_should_be_quantized(self):
        assert self.findings(mode=Mode.FLOAT, seconds=3e-3) == [("fc2", as_toml({"fc2": {"mode": "auto"}}))]

    def test_a_target_that_wants_integer_kernels_keeps_slow_ones(self):
        assert self.findings(target=replace(TARGETS[0], keeps_slow_kernels=True), seconds=9e-3) == []
