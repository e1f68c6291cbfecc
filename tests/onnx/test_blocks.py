"""Weights in blocks: their kernels, their bytes, and the smoothing and the rotation before them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantkit
from quantkit.errors import RecipeError
from quantkit.model.rotation import hadamard, rotated
from quantkit.pipeline.opened import Opened
from quantkit.quantizer.tuning import TUNING
from quantkit.quantizer.weights.hessian import rotated_hessians
from quantkit.quantizer.weights.qparams import in_half_precision
from quantkit.recipe.load import resolve_recipe
from tests.folders import tiny
from tests.onnx.outcome import Outcome, decibels, quantized, recipe, rule, samples, weight
from tests.onnx.spelled import normal, spell

WORDS, HIDDEN = 512, 256
IDS = [{"ids": np.random.default_rng(seed).integers(0, WORDS, (2, 48))} for seed in range(4)]
IN_BLOCKS = {"mode": "dynamic", "placement": "table", "block_size": 64}


def gated(width=128, outliers=1.0):
    """A tied table around a gated feed-forward layer. A few channels of each product's input are `outliers`."""
    loud, loud_inside = (np.where(np.arange(size) % 50 == 3, outliers, 1).astype("f") for size in (width, HIDDEN))
    text = f"""(int64[N,T] ids) => (float[N,T,{WORDS}] y) {{
        turned = Transpose(HEAD) [table] x = Gather(turned, ids) n = LayerNormalization(x, gain)
        [gate] g = MatMul(n, GATE) [up] u = MatMul(n, UP) s = Sigmoid(g) a = Mul(g, s) m = Mul(a, u)
        [down] d = MatMul(m, DOWN) b = Add(d, bias) h = Add(x, b) f = LayerNormalization(h, gain)
        [head] y = MatMul(f, HEAD) }}"""
    return spell(
        text,
        HEAD=weight(width, WORDS) / loud[:, None],
        gain=loud,
        bias=normal(width) / 10,
        GATE=weight(width, HIDDEN) / loud[:, None],
        UP=weight(width, HIDDEN, seed=1) / loud[:, None] * loud_inside,
        DOWN=weight(HIDDEN, width) / loud_inside[:, None],
    )


def db(outcome, feeds=IDS[0]):
    """The worse of the runs with and without optimizations."""
    return min(decibels(outcome.reference.run(None, feeds)[0], answer[0]) for answer in outcome.answers(feeds))


@pytest.mark.parametrize(
    ("width", "settings", "least_db"),
    [
        (128, IN_BLOCKS, 32),
        (72, {**IN_BLOCKS, "weights": "uint8", "symmetric_weights": False}, 32),
        (128, {"preset": "int4"}, 13),
        (120, {"preset": "int4", "symmetric_weights": False}, 14),
        (128, {"preset": "int4", "rules": [rule("head", weights="int8"), rule("up", weights="int8")]}, 17),
    ],
)
def test_any_mix_runs_on_integer_kernels(width, settings, least_db):
    model = gated(width)
    outcome = quantized(model, None, close=None, **settings)
    assert db(outcome) > least_db
    assert (outcome.kernels["MatMulNBits"], outcome.kernels["GatherBlockQuantized"]) == (4, 1)
    assert outcome.report.integer_share > 0.9
    assert outcome.report.oldest_runtime == "ONNX Runtime 1.23"


def test_smoothing_goes_into_the_gains_and_the_layer_before():
    smooth, plain = (
        quantized(gated(outliers=60), IDS, close=None, smooth=smooth, **IN_BLOCKS) for smooth in (True, False)
    )
    assert db(smooth) > max(db(plain) + 10, 30)
    assert smooth.kernels["Mul"] == plain.kernels["Mul"] + 1  # the lookup undoes what the head put on the table
    assert {smooth.modes[name] for name in ("gate", "up", "down", "head")} == {"dynamic"}


@pytest.mark.parametrize("settings", [IN_BLOCKS, {"preset": "int4"}])
def test_the_rotation_spreads_outliers_that_no_channel_owns(tune, settings):
    text = "(float[N,128] x) => (float[N,256] y) { n = LayerNormalization(x, gain) y = Gemm<transB=1>(n, W, B) }"
    model = spell(text, gain=np.ones(128, np.float32), W=normal(256, 128) ** 3 / 40, B=normal(256))
    data = [{"x": normal(64, 128, seed=seed) ** 3} for seed in range(5)]
    with_it = db(quantized(model, data[1:], close=None, **settings), data[0])
    tune(rotation=0)
    assert with_it > db(quantized(model, data[1:], close=None, **settings), data[0]) + 2


@pytest.mark.parametrize("step", ["Identity(x)", "Squeeze(x)"], ids=["known axes", "unknown axes"])
def test_a_rotated_product_takes_any_rows_or_none(step):
    text = f"(float[N,T,64] x) => (float[N,T,256] y) {{ h = {step} n = Tanh(h) y = MatMul(n, W) }}"
    outcome = quantized(spell(text, W=weight(64, 256)), None, close=None, **IN_BLOCKS)
    assert (outcome.operators["MatMul"], outcome.operators["Shape"]) == (1, "Squeeze" in step)
    assert db(outcome, {"x": normal(2, 3, 64)}) > 38
    assert outcome.answers({"x": normal(2, 0, 64)})[0][0].shape == (2, 0, 256)


def test_the_axes_are_known_behind_grouped_attention():
    text = """(float[1,5,64] x) => (float[1,5,256] y) { n = Tanh(x) packed = MatMul(n, QKV)
        a, k, v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(packed, "", "", "", "", last, all)
        y = MatMul(a, W) }"""
    model = spell(text, QKV=weight(64, 128), W=weight(64, 256), last=np.int32([4]), all=np.int32(5))
    outcome = quantized(model, None, close=None, **IN_BLOCKS)
    assert (outcome.operators["MatMul"], outcome.operators["Shape"]) == (1, 0)
    assert db(outcome, {"x": normal(1, 5, 64)}) > 33


@pytest.mark.true_default
def test_blocks_that_would_not_be_faster_are_decoded_as_the_model_loads(tune):
    tune(clear_speedup=100, clear_speedup_if_short=100)
    outcome = quantized(gated(96, outliers=20), IDS, close=None, block_size=64, task="other")
    assert not outcome.kernels["MatMulNBits"] and outcome.float_products == 5  # one turns the table's rows back
    assert {outcome.modes[name] for name in ("gate", "up", "down", "head")} == {"weight_only"}
    assert db(outcome) > 31


def test_an_older_runtime_gets_a_tied_table_in_the_standard_form():
    result = quantkit.quantize(gated(), recipe="int4", runtime_version="1.20", progress=False)
    assert db(Outcome(gated(), result)) > 13
    assert result.report.oldest_runtime == "ONNX Runtime 1.20"
    with pytest.raises(RecipeError, match=r"block_size with 8 bits needs ONNX Runtime 1\.23"):
        quantkit.quantize(gated(), recipe=recipe(**IN_BLOCKS), runtime_version="1.22", progress=False)


@pytest.mark.parametrize("target", ["onnx", "openvino", "onnxruntime-web"])
def test_a_target_without_the_kernel_says_so(target):
    with pytest.raises(RecipeError, match="Drop block_size"):
        Opened.of(gated(), recipe(**IN_BLOCKS), target, TUNING).job  # noqa: B018


@pytest.mark.parametrize(
    ("settings", "target", "version", "size"),
    [
        ({}, None, None, TUNING.int8_block),
        ({"block_size": 16}, None, None, 16),
        ({"int8_blocks": False}, None, None, None),
        ({"mode": "dynamic"}, None, None, None),
        ({}, None, "1.22", None),
        ({}, "onnxruntime-web", None, None),
    ],
)
def test_a_decoder_gets_blocks_where_its_runtime_has_the_kernel(tmp_path, settings, target, version, size):
    job = Opened.of(tiny.save_causal(tmp_path), recipe(**settings), target, TUNING, version).job
    assert {job.block_size(unit) for unit in job.graph.units if unit.weights} == {size}


@pytest.mark.parametrize(
    ("settings", "version", "bits"),
    [
        ({}, None, 8),
        ({"rules": [rule(kind="matmul", weights="int4")]}, None, 4),
        ({"max_size": "1MB"}, None, 4),
        ({}, "1.22", 4),
    ],
)
def test_a_decoders_output_layer_keeps_8_bits_under_int4(tmp_path, settings, version, bits):
    job = Opened.of(tiny.save_causal(tmp_path), recipe("int4", **settings), None, TUNING, version).job
    *others, head = (job.stored_type(unit).bits for unit in job.graph.units if unit.weights)
    assert (set(others), head) == ({4}, bits)


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("version = 1\nblock_size = 32", {None}),
        ('version = 1\nbase = "int4"\nblock_size = 64\n[[rules]]\nname = "up"\nweights = "int8"', {None, 64}),
        ("version = 2\nblock_size = 32", {32}),
        ("version = 2", {None}),
    ],
)
def test_block_size_in_a_recipe_of_version_1_leaves_8_bits_alone(tmp_path, text, sizes):
    (tmp_path / "recipe.toml").write_text(text)
    job = Opened.of(gated(), resolve_recipe(tmp_path / "recipe.toml"), None, TUNING).job
    assert {job.block_size(unit) for unit in job.graph.units if unit.weights} == sizes


@pytest.mark.parametrize(("amplitude", "is_changed"), [(1.0, False), (1.19, False), (1.0, True)])
def test_rotary_tables_are_stored_as_their_formula_if_they_have_one(amplitude, is_changed):
    angles = np.arange(4096, dtype=np.float32)[:, None] * np.float32(1e5 ** -(np.arange(16) / 16))
    angles[2000:] *= 0.5 if is_changed else 1
    text = """(float[1,4,32] x) => (float[1,4,32] y) {
        h = MatMul(x, W) y = com.microsoft.RotaryEmbedding(h, at, cosines, sines) }"""
    tables = {"cosines": amplitude * np.cos(angles), "sines": amplitude * np.sin(angles)}
    model = spell(text, W=weight(32, 32), at=[[0, 1, 2500, 4095]], **tables)
    outcome = quantized(model, samples(x=(1, 4, 32)), "weight_only")
    assert (outcome.model.ByteSize() < 5000) != is_changed
    assert not outcome.kernels["Cos"]


@given(st.integers(-30, 30), st.integers(0, 40))
def test_scales_in_half_precision_stay_near(power, spread):
    scale = (normal(1, 8, 8) * 2.0**power * 2.0 ** -np.linspace(0, spread, 8)).astype(np.float32)
    np.testing.assert_allclose(in_half_precision(scale), scale, rtol=2**-10, atol=2.0 ** (power - 36))
    assert in_half_precision(scale).all()


@given(st.lists(st.integers(1, 70), min_size=1, max_size=4))
def test_hessians_are_rotated_whatever_their_blocks(widths):
    widths = [*widths, 32 - sum(widths) % 32]
    blocks = [np.diag(np.full(width, 2, np.float32))[None] for width in widths]
    turned = list(rotated_hessians(blocks, 32))
    assert sum(block.shape[-1] for block in turned) == sum(widths)
    for (block,) in turned:
        np.testing.assert_allclose(block, 2 * np.eye(len(block)), atol=1e-5)


def test_the_rotation_undoes_itself_and_spreads_a_constant():
    np.testing.assert_allclose(rotated(hadamard(32), 32), np.eye(32), atol=1e-6)
    assert np.abs(rotated(np.ones(32, np.float32), 32)).max() < 1.5
