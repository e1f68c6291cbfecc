"""Padded tokens are skipped wherever no output can tell."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import quantkit
from quantkit.quantizer.tuning import TUNING
from tests.onnx.encoders import batch, encoder, sentences
from tests.onnx.outcome import quantized, session

NOTE = "real tokens alone"


def skips(outcome):
    return any(NOTE in note for note in outcome.report.notes)


def rows_multiplied(outcome, unit, feeds):
    model = type(outcome.model)()
    model.CopyFrom(outcome.model)
    model.graph.output.add().name = outcome.node(unit).output[0]
    return int(np.prod(session(model).run(None, feeds)[-1].shape[:-1]))


@cache
def in_float(end, bias):
    """No activation is rounded without the runtime's fusions, so that any wrong row shows."""
    model = encoder(end, bias=bias)
    asked = True if end == "each token" else "auto"
    options = {"preset": "weight_only", "eval_data": sentences(2), "close": None}
    return quantized(model, skip_padding=asked, **options), quantized(model, skip_padding=False, **options)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from([("first token", 0.0), ("masked mean", 0.0), ("masked mean", 1.0), ("each token", 0.0)]),
    arrays(np.bool_, st.tuples(st.integers(1, 4), st.integers(1, 7))),
    st.booleans(),
)
@example(("first token", 0.0), np.array([[0, 0, 1], [0, 0, 0], [1, 1, 0]]), False)
@example(("masked mean", 0.0), np.array([[1, 0, 1, 0], [1, 1, 1, 1]]), False)
@example(("each token", 0.0), np.array([[1, 1, 0]]), False)
def test_any_mask_gives_the_answers_of_the_padded_layers(model, mask, on_the_right):
    packed, plain = in_float(*model)
    assert skips(packed) and not skips(plain) and not packed.warnings.count("rewrite")
    feeds = batch(np.sort(mask)[:, ::-1] if on_the_right else mask)
    read = feeds["attention_mask"] == 1 if model[0] == "each token" else ...
    expected = plain.answers(feeds)[1][0]
    (fused,), (actual,) = packed.answers(feeds)
    assert actual.shape == expected.shape and np.isfinite(actual).all()
    np.testing.assert_allclose(actual[read], expected[read], atol=1e-4)
    np.testing.assert_allclose(fused[read], expected[read], atol=0.03 * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize("sizes", ["N,T", "2,6"])
def test_the_integer_kernels_get_the_real_tokens_alone(sizes):
    data = sentences(2)
    outcome = quantized(encoder("masked mean", sizes=sizes), None, "dynamic", eval_data=data, close=0.05)
    assert skips(outcome) and outcome.float_products == 0
    assert rows_multiplied(outcome, "up2", data[0]) == data[0]["attention_mask"].sum() < data[0]["ids"].size
    errors = {name: unit.sqnr_db for name, unit in outcome.units.items() if unit.mode == "dynamic"}
    assert len(errors) == 12 and min(errors.values()) > 25


def test_padding_changes_no_bit_of_an_answer():
    outcome = quantized(encoder(), None, "dynamic", close=None)
    feeds = batch([[1, 1, 1, 1]])
    longer = {name: np.pad(values, ((0, 0), (0, 60))) for name, values in feeds.items()}
    np.testing.assert_allclose(outcome.answers(longer)[0][0], outcome.answers(feeds)[0][0], atol=1e-5)
    assert outcome.answers(batch(np.ones((0, 3))))[0][0].shape == (0, 32)


@pytest.mark.parametrize("end", ["each token", "plain mean", "last token", "second token"])
def test_padding_that_an_output_can_tell_is_computed(end):
    outcome = quantized(encoder(end), None, "dynamic", eval_data=sentences(2), close=0.08)
    assert not skips(outcome) and "rewrite" not in outcome.warnings
    outcome.assert_close([batch([[0, 0, 1, 1], [1, 0, 1, 0]])], 0.08)


def test_on_request_only_the_real_rows_are_judged():
    outcome = quantized(encoder("each token"), None, "dynamic", eval_data=sentences(2), skip_padding=True, close=None)
    assert skips(outcome) and outcome.report.sqnr_db > 25
    (rows,) = outcome.answers(batch([[1, 1, 0, 0]]))[0][0]
    np.testing.assert_array_equal(rows[2:], rows[[1, 1]])


def test_a_request_that_would_change_an_answer_is_told_and_not_met():
    outcome = quantized(encoder("plain mean"), None, "dynamic", eval_data=sentences(2), skip_padding=True, close=0.08)
    assert not skips(outcome) and "skip_padding has no effect" in outcome.warnings


def test_a_target_that_compiles_for_shapes_keeps_them():
    outcome = quantized(encoder(), None, "weight_only", target="onnx", close=None)
    assert "NonZero" not in outcome.operators and "Padded tokens are computed" in " ".join(outcome.report.notes)


def test_rows_with_scales_of_their_own_are_packed_too(monkeypatch):
    monkeypatch.setattr(
        "quantkit.pipeline.TUNING",
        replace(TUNING, gain_for_per_token=0.01, least_token_spread=0, db_per_doubled_time=0),
    )
    data = sentences()
    outcome = quantized(encoder("masked mean"), data, mode="dynamic", close=0.05)
    scaled = [name for name, unit in outcome.units.items() if "rows differ" in unit.reason]
    assert len(scaled) > 6 and outcome.float_products == 0
    assert rows_multiplied(outcome, scaled[-1], data[0]) == data[0]["attention_mask"].sum()


def test_padding_that_is_skipped_counts_in_no_statistics():
    def calls(data):
        stats = quantkit.calibrate(encoder(), data, recipe=quantkit.Recipe(mode="dynamic"), progress=False)
        return stats.tensors["h1"].calls.means

    short = batch([[1, 1, 1]])
    longer = {name: np.pad(values, ((0, 0), (0, 3))) for name, values in short.items()}
    np.testing.assert_allclose(calls([longer]), calls([short]), atol=1e-5)
