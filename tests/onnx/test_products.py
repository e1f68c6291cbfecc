"""Matrix products, tables and recurrent layers, in every mode and form."""

import numpy as np
import pytest

from tests.onnx.outcome import decibels, quantized, rule, samples, uniform, weight
from tests.onnx.spelled import normal, spell

KERNELS = {
    "static": {"QGemm", "MatMulIntegerToFloat", "QLinearMatMul", "MatMulInteger"},
    "dynamic": {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"},
    "weight_only": {"MatMulNBits"},
}


def feed_forward(shape="N,T,32", sizes=(2, 3, 32)):
    text = f"""(float[{shape}] x) => (float[{shape}] y) {{
        [up] a = MatMul(x, U) b = Add(a, B) h = Relu(b) [down] c = MatMul(h, D) y = Add(C, c) }}"""
    return spell(text, U=weight(32, 47), B=normal(47) / 4, D=weight(47, 32), C=normal(32) / 4), samples(x=sizes)


def assert_runs_as(outcome, mode):
    weighted = [unit for unit in outcome.report.units if unit.weights]
    assert weighted and all(unit.mode == mode and unit.kernel in KERNELS[mode] for unit in weighted)
    assert not outcome.float_products and "saturate" not in outcome.warnings


@pytest.mark.parametrize(
    "settings",
    [{"mode": "static"}, {"mode": "static", "form": "operators"}, {"mode": "dynamic"}, {"mode": "weight_only"}],
    ids=str,
)
@pytest.mark.parametrize(
    ("shape", "sizes"), [("32", (32,)), ("N,32", (5, 32)), ("N,T,32", (2, 3, 32)), ("2,3,32", (2, 3, 32))]
)
def test_inputs_of_any_rank(shape, sizes, settings):
    assert_runs_as(quantized(*feed_forward(shape, sizes), **settings), settings["mode"])


@pytest.mark.parametrize("mode", KERNELS)
@pytest.mark.parametrize(
    "settings",
    [
        {"weights": "uint8", "symmetric_weights": False},
        {"weights": "int8_full"},
        {"symmetric_weights": False},
        {"per_channel": False},
        {"per_channel": False, "weights": "uint8"},
    ],
    ids=str,
)
def test_weight_types(settings, mode):
    assert_runs_as(quantized(*feed_forward(), mode=mode, **settings), mode)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("block_size", [16, 32, 128])
def test_four_bits(block_size, symmetric):
    outcome = quantized(*feed_forward(), "int4", close=0.15, block_size=block_size, symmetric_weights=symmetric)
    assert_runs_as(outcome, "weight_only")
    assert {each.name: each.i for each in outcome.node("up").attribute}["bits"] == 4


@pytest.mark.parametrize("preset", ["dynamic", "weight_only", "int4"])
def test_presets_that_need_no_data(preset):
    model, data = feed_forward()
    outcome = quantized(model, None, preset)
    outcome.assert_close(data, 0.15 if preset == "int4" else 0.03)
    assert outcome.report.sqnr_db is None and outcome.report.shrink > 2


def test_float_mode_changes_nothing():
    assert "No unit is quantized" in quantized(*feed_forward(), mode="float", close=1e-6).warnings


@pytest.mark.parametrize("settings", [{"target": "onnx"}, {"target": "onnx", "mode": "weight_only"}], ids=str)
def test_the_standard_target(settings):
    outcome = quantized(*feed_forward(), **settings)
    assert set(outcome.operators) <= {"QuantizeLinear", "DequantizeLinear", "MatMul", "Add", "Relu", "Mul"}
    assert outcome.largest_float_constant <= 47


# From x, [2,8,32], to y, with the shape of W.
PRODUCTS = {
    "y = MatMul(W, x)": (256, 8),
    "y = MatMul(x, W)": (2, 32, 32),
    "h = Tanh(x) y = MatMul(h, W)": (1, 32, 64),
    'y = Einsum<equation="btc,dc->btd">(x, W)': (64, 32),
    'y = Einsum<equation="btc,tcd->btd">(x, W)': (8, 32, 16),
    "f = Flatten<axis=2>(x) g = Gemm<transB=1>(W, f) y = Unsqueeze(g, first)": (64, 32),
}


@pytest.mark.parametrize("preset", ["default", "dynamic", "weight_only"])
@pytest.mark.parametrize("step", PRODUCTS)
def test_weights_in_other_places(step, preset):
    model = spell(f"(float[2,8,32] x) => (float[?,?,?] y) {{ {step} }}", W=normal(*PRODUCTS[step]), first=[0])
    outcome = quantized(model, samples(x=(2, 8, 32)), preset)
    assert outcome.largest_float_constant <= 256
    assert not outcome.kernels["DequantizeLinear"]


@pytest.mark.parametrize("mode", ["static", "weight_only"])
@pytest.mark.parametrize(
    "rest",
    ["s = Add(a, x) y = Erf(s)", "s = Add(a, x) y = LayerNormalization(s, B)", "s = Add(a, B) t = Tanh(s) y = Erf(t)"],
)
def test_float_neighbours_do_not_draw_a_product_off_its_kernel(rest, mode):
    model = spell(f"(float[N,32] x) => (float[N,32] y) {{ a = MatMul(x, W) {rest} }}", W=weight(32, 32), B=normal(32))
    assert_runs_as(quantized(model, samples(x=(4, 32)), "minmax", mode=mode), mode)


@pytest.mark.parametrize("preset", ["default", "dynamic", "weight_only"])
def test_a_layer_that_is_repeated_is_stored_once_and_decoded_in_no_call(preset):
    model = spell(
        "(float[N,32] x) => (float[N,32] y) { a = MatMul(x, W) h = Erf(a) y = MatMul(h, W) }", W=weight(32, 32)
    )
    outcome = quantized(model, samples(x=(4, 32)), preset)
    assert [values.dtype for values in outcome.constants.values() if values.size > 32] == [np.int8]
    assert not outcome.kernels["DequantizeLinear"]


def encoder():
    """One attention layer whose padding token has a huge embedding, as in trained models."""
    text = """(int64[N,T] ids, int64[N,T] attention_mask) => (float[N,T,32] y) {
        e = Gather(E, ids) n = LayerNormalization(e, gain, shift)
        [q] q = MatMul(n, Q) [k] k = MatMul(n, K) [v] v = MatMul(n, V)
        qs = Reshape(q, heads) ks = Reshape(k, heads) vs = Reshape(v, heads)
        qh = Transpose<perm=[0,2,1,3]>(qs) kh = Transpose<perm=[0,2,3,1]>(ks) vh = Transpose<perm=[0,2,1,3]>(vs)
        kept = Cast<to=1>(attention_mask) dropped = Sub(one, kept)
        flat = Mul(dropped, least) mask = Unsqueeze(flat, axes)
        raw = MatMul(qh, kh) scores = Mul(raw, quarter) masked = Add(scores, mask) p = Softmax(masked)
        mixed = MatMul(p, vh) turned = Transpose<perm=[0,2,1,3]>(mixed) joined = Reshape(turned, whole)
        [o] o = MatMul(joined, O) s = Add(o, n) m = LayerNormalization(s, gain, shift)
        [up] u = MatMul(m, U) g = Gelu(u) [down] d = MatMul(g, D) y = Add(d, s) }"""
    table = normal(64, 32)
    table[0] *= 30
    matrices = {name: weight(32, 32, seed=seed) for seed, name in enumerate("QKVOUD")}
    numbers = {"one": 1.0, "quarter": 0.25, "least": np.finfo(np.float32).min, "axes": [1, 2]}
    shapes = {"heads": [0, 0, 2, 16], "whole": [0, 0, 32]}
    norm = {"gain": np.geomspace(0.3, 2, 32, dtype="f"), "shift": normal(32) / 4}
    return spell(text, opset=20, ir_version=9, E=table, **matrices, **numbers, **shapes, **norm)


def sentences(*lengths, seed=0):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"ids": np.random.default_rng(seed).integers(1, 64, mask.shape) * mask, "attention_mask": mask}


@pytest.mark.parametrize(
    "settings", [{}, {"mode": "static"}, {"mode": "weight_only"}, {"target": "onnx"}, {"activations": "int16"}], ids=str
)
@pytest.mark.parametrize("calibrated_with_padding", [False, True])
def test_padded_tokens_do_not_spoil_the_real_ones(calibrated_with_padding, settings):
    data = [sentences(12, 5 if calibrated_with_padding else 12, seed=seed) for seed in range(8)]
    outcome = quantized(encoder(), data, close=None, **settings)
    assert all(unit.mode != "float" or unit.fell_back for unit in outcome.report.units if unit.weights)
    feeds = sentences(20, 3, 9, seed=99)
    real = feeds["attention_mask"] == 1
    (expected,) = outcome.reference.run(None, feeds)
    for (y,) in outcome.answers(feeds):
        assert decibels(expected[real], y[real]) > 26


def test_integer_only_computes_attention_in_integers():
    text = """(float[1,8,32] x) => (float[1,8,32] y) {
        q = MatMul(x, Q) k = MatMul(x, K) v = MatMul(x, V) qs = Reshape(q, heads) ks = Reshape(k, heads)
        vs = Reshape(v, heads) qh = Transpose<perm=[0,2,1,3]>(qs) kh = Transpose<perm=[0,2,3,1]>(ks)
        vh = Transpose<perm=[0,2,1,3]>(vs) scores = MatMul(qh, kh) p = Softmax(scores) mixed = MatMul(p, vh)
        turned = Transpose<perm=[0,2,1,3]>(mixed) y = Reshape(turned, whole) }"""
    matrices = {name: weight(32, 32, seed=seed) for seed, name in enumerate("QKV")}
    model = spell(text, heads=[0, 0, 2, 16], whole=[0, 0, 32], **matrices)
    outcome = quantized(model, samples(x=(1, 8, 32)), "integer_only", close=None)
    assert outcome.kernels["QLinearMatMul"] == 5 and outcome.kernels["QLinearSoftmax"] == 1
    assert outcome.report.sqnr_db > 25


@pytest.mark.parametrize(
    ("width", "block_size", "mode"), [(512, None, "weight_only"), (32, None, "static"), (32, 32, "weight_only")]
)
def test_a_patch_embedding_that_is_little_of_the_work_does_not_round(width, block_size, mode):
    text = f"""(float[1,1,8,8] x) => (float[1,16,{width}] y) {{ [patches] c = Conv<strides=[2,2]>(x, P)
        r = Reshape(c, flat) t = Transpose<perm=[0,2,1]>(r) n = LayerNormalization(t, gain) y = MatMul(n, W) }}"""
    constants = {"P": weight(32, 1, 2, 2), "flat": [1, 32, 16], "gain": np.ones(32, "f"), "W": weight(32, width)}
    outcome = quantized(spell(text, **constants), samples(x=(1, 1, 8, 8)), placement="table", block_size=block_size)
    unit = outcome.units["patches"]
    assert unit.mode == mode and "calibration" not in unit.reason


def after_float_work(shape="N,64"):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ h = Elu(x) [fc] p = MatMul(h, W) y = Add(p, B) }}"
    return spell(text, W=weight(64, 64), B=normal(64) / 100)


def test_tokens_of_very_different_sizes_get_a_scale_each():
    sizes = np.array([[300.0]] + [[1.0]] * 31, np.float32)
    data = [{"x": uniform(1, 32, 64, seed=seed) * sizes} for seed in range(8)]
    shared = quantized(after_float_work("1,T,64"), data, "dynamic")
    scaled = quantized(after_float_work("1,T,64"), data, min_sqnr=shared.report.sqnr_db + 3)
    assert scaled.modes["fc"] == "dynamic" and not scaled.float_products
    feeds = {"x": np.concatenate([data[0]["x"], np.zeros((1, 1, 64), np.float32)], 1)}
    (expected,) = scaled.reference.run(None, feeds)
    with_rows, without = (decibels(expected[0, 1:], each.answers(feeds)[0][0][0, 1:]) for each in (scaled, shared))
    assert with_rows > 35 and with_rows > without + 15


def test_channels_far_from_zero_are_centred():
    data = [{"x": uniform(16, 64, seed=seed) + uniform(64, low=20, high=60)} for seed in range(8)]
    centred, plain = (
        quantized(after_float_work(), data),
        quantized(after_float_work(), data, smooth=False, placement="table"),
    )
    assert centred.modes["fc"] == "dynamic" and not centred.float_products
    assert centred.report.sqnr_db > plain.report.sqnr_db + 15


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"per_channel": False},
        {"weights": "uint8", "symmetric_weights": False},
        {"target": "openvino"},
        {"preset": "int4", "close": 0.1},
        {"preset": "int4", "close": 0.1, "symmetric_weights": False},
    ],
    ids=str,
)
@pytest.mark.parametrize(("width", "indices"), [(32, np.array([[0, -1], [5, 5]])), (45, np.array(7, np.int32))])
def test_a_table_is_decoded_after_the_lookup(width, indices, settings):
    shape = str(list(indices.shape)) if indices.ndim else ""
    model = spell(f"({indices.dtype}{shape} ids) => (float{[*indices.shape, width]} y) {{ y = Gather(E, ids) }}")
    model.graph.initializer.extend(spell("() => () {}", E=normal(50, width)).graph.initializer)
    outcome = quantized(model, [{"ids": indices}], **settings)
    assert set(outcome.modes.values()) == {"weight_only"}
    assert outcome.largest_float_constant <= 100 and not outcome.kernels["DequantizeLinear"]


def recurrent(op="LSTM", directions=1, attributes="", outputs="y, h", inputs=""):
    rows = 8 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    direction = "bidirectional" if directions == 2 else "forward"
    ports = "float[?,?,?,?] y" if outputs.startswith("y") else "float[?,?,?] h"
    text = f"""(float[T,2,13] x) => ({ports}) {{
        [cell] {outputs} = {op}<hidden_size=8, direction="{direction}" {attributes}>(x, W, R, B {inputs}) }}"""
    matrices = {"W": normal(directions, rows, 13) / 4, "R": normal(directions, rows, 8) / 4}
    state = {"lengths": np.array([5, 3], np.int32), "start": normal(directions, 2, 8) / 2} if inputs else {}
    return spell(text, B=normal(directions, 2 * rows) / 4, **matrices, **state), samples(x=(5, 2, 13))


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        ({}, {}),
        ({"directions": 2, "outputs": '"", h'}, {}),
        ({"attributes": ", clip=0.5", "inputs": ", lengths, start, start"}, {}),
        ({}, {"per_channel": False}),
        ({"directions": 2}, {"weights": "uint8"}),
    ],
    ids=str,
)
def test_an_lstm_runs_on_the_dynamic_kernel(layer, settings):
    outcome = quantized(*recurrent(**layer), rules=[rule("cell", mode="dynamic")], **settings)
    assert outcome.kernels["DynamicQuantizeLSTM"] == 1 and outcome.modes["cell"] == "dynamic"
    assert "saturate" not in outcome.warnings


@pytest.mark.parametrize(
    ("op", "settings"),
    [("GRU", {}), ("RNN", {}), ("LSTM", {"target": "onnx"}), ("LSTM", {"symmetric_weights": False})],
    ids=str,
)
def test_other_recurrent_layers_store_integer_weights(op, settings):
    outcome = quantized(*recurrent(op, directions=2), **settings)
    assert outcome.modes["cell"] == "weight_only" and outcome.largest_float_constant <= 128
    assert "planned as" not in outcome.units["cell"].reason


def test_modes_mix_by_rule():
    outcome = quantized(*feed_forward(), rules=[rule("up", mode="weight_only"), rule("down", mode="dynamic")])
    assert outcome.modes == {"up": "weight_only", "down": "dynamic"}
