"""A rewrite that is wrong on a model is found and left out, and a sound one is never blamed."""

import numpy as np
import pytest

import quantkit
from quantkit.backends.onnx.prepare import passes
from quantkit.backends.onnx.prepare.editor import Rule
from tests.onnx.outcome import decibels
from tests.onnx.spelled import normal, run, spell

DATA = [{"x": normal(2, 16, seed=seed)} for seed in range(8)]


def network(tail="y = Abs(h)", result="float[N,16] y", **constants):
    text = f"(float[N,16] x) => ({result}) {{ a = MatMul(x, W) h = Mul(a, gain) {tail} }}"
    return spell(text, W=normal(16, 16), gain=normal(16), **constants)


def _drop_abs(editor, node):
    return editor.replace(node.outputs[0], node.inputs[0])


def _use_unknown_operator(editor, node):
    return editor.replace(node.outputs[0], editor.add("NoSuchOperator", node.inputs[0]))


def _slip(editor, node):
    return node.attributes["missing"]


def _fix_the_batch(editor, node):
    """Right on the samples alone."""
    same = editor.add("Reshape", node.inputs[0], editor.ints([2, -1]))
    return editor.replace(node.outputs[0], editor.add("Max", same, editor.add("Neg", same)))


@pytest.fixture
def with_rules(monkeypatch):
    def add(*functions):
        monkeypatch.setattr(passes, "_RULES", (*(Rule({"Abs"}, each) for each in functions), *passes._RULES))

    return add


def left_out(report):
    return [warning for warning in report.warnings if "rewrite" in warning or "Reading" in warning]


@pytest.mark.parametrize("data", [DATA, None])
@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        (_drop_abs, "changes the output 'y'"),
        (_use_unknown_operator, "does not run"),
        (_slip, "KeyError"),
        (_fix_the_batch, ""),
    ],
)
def test_a_faulty_rewrite_is_named_and_left_out_and_the_others_stay(with_rules, rule, fault, data):
    with_rules(rule)
    result = quantkit.quantize(network(), data, recipe="weight_only", progress=False)
    [warning] = left_out(result.report)
    assert f"test_self_check.{rule.__name__[1:]} was left out" in warning
    assert fault in warning
    feeds = {"x": normal(5, 16)}
    assert decibels(run(network(), feeds), run(result.model, feeds)) > 30
    assert not any("gain" in node.input for node in result.model.graph.node)


def test_each_of_several_faulty_rewrites_is_found(with_rules):
    with_rules(_slip, _drop_abs)
    report = quantkit.quantize(network(), DATA, progress=False).report
    assert len(left_out(report)) == 2
    assert report.sqnr_db > 30


def test_calibrate_and_inspect_do_without_it_too(with_rules):
    with_rules(_slip)
    assert quantkit.pipeline.inspect(network()).units
    with pytest.warns(UserWarning, match="slip was left out"):
        stats = quantkit.calibrate(network(), DATA, progress=False)
    assert quantkit.quantize(network(), stats=stats, eval_data=DATA, progress=False).report.sqnr_db > 30


@pytest.mark.parametrize(
    ("tail", "result"),
    [
        ("n = RandomNormalLike(h) y = Add(h, n)", "float[N,16] y"),
        # Folding the gain changes only the rounding, and these outputs show nothing else.
        ("b = MatMul(x, WG) d = Sub(h, b) y = Sign(d)", "float[N,16] y"),
        ("b = MatMul(x, WG) d = Sub(h, b) y = NonZero(d)", "int64[2,M] y"),
        ("b = MatMul(x, WG) y = Sub(h, b)", "float[N,16] y"),
    ],
)
def test_chance_and_rounding_are_no_rewrites_fault(tail, result):
    model = network(tail, result, WG=normal(16, 16) * normal(16))
    assert not left_out(quantkit.quantize(model, DATA, recipe="weight_only", progress=False).report)


def test_a_16_bit_source_differs_from_the_start_and_is_still_checked(with_rules):
    text = "(int64[N] ids) => (float16[N,16] y) { x = Gather(T, ids) h = MatMul(x, W) y = Abs(h) }"
    model = spell(text, T=np.float16(normal(32, 16)), W=np.float16(normal(16, 16)))
    data = [np.arange(start, start + 4) for start in range(8)]
    assert not left_out(quantkit.quantize(model, data, progress=False).report)
    with_rules(_drop_abs)
    [warning] = left_out(quantkit.quantize(model, data, progress=False).report)
    assert "drop_abs" in warning
