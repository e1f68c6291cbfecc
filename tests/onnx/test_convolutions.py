"""Convolutions of every shape, in every mode and form, and the operators between them."""

import numpy as np
import pytest

import quantkit
from quantkit.quantizer import planner
from tests.onnx.outcome import quantized, rule, samples, weight
from tests.onnx.spelled import normal, spell

# The input's shape, the weights' shape and the attributes.
CONVOLUTIONS = {
    "1d": ((1, 4, 12), (8, 4, 3), "strides=[2], pads=[1,0]"),
    "2d": ((2, 8, 6, 6), (16, 8, 3, 3), "dilations=[2,1], pads=[2,1,2,1]"),
    "3d": ((1, 2, 4, 4, 4), (4, 2, 2, 3, 1), 'auto_pad="SAME_LOWER"'),
    "odd": ((1, 5, 7, 7), (7, 5, 3, 3), 'auto_pad="SAME_UPPER", strides=[2,2]'),
    "grouped": ((1, 6, 5, 5), (4, 3, 3, 3), "group=2"),
    "depthwise": ((1, 16, 5, 5), (16, 1, 3, 3), "group=16, pads=[1,1,1,1]"),
    "depthwise twice": ((1, 4, 5, 5), (8, 1, 3, 3), "group=4"),
    "one output": ((1, 4, 5, 5), (1, 4, 3, 3), 'auto_pad="VALID"'),
}
SETTINGS = [
    {"weights": "uint8"},
    {"weights": "uint8", "symmetric_weights": False},
    {"weights": "int8_full"},
    {"symmetric_weights": False},
    {"per_channel": False},
    {"per_channel": False, "symmetric_weights": False, "weights": "uint8"},
    {"symmetric_activations": True},
    {"activations": "int8"},
    {"activations": "int8", "symmetric_activations": True},
]


def open_shape(rank):
    return f"float[{','.join('?' * rank)}]"


def convolution(name):
    source, weights, attributes = CONVOLUTIONS[name]
    text = f"""(float{list(source)} x) => ({open_shape(len(source))} y) {{
        [conv] c = Conv<{attributes}>(x, W, B) y = Relu(c) }}"""
    return spell(text, W=weight(*weights), B=0.3 + normal(weights[0]) / 4), samples(x=source)


@pytest.mark.parametrize("form", ["qdq", "operators"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_static(name, form):
    outcome = quantized(*convolution(name), form=form)
    assert outcome.modes == {"conv": "static"} and not outcome.float_products
    assert (form == "qdq") == ("Conv" in outcome.operators)


@pytest.mark.parametrize("preset", ["weight_only", "dynamic", "int4"])
@pytest.mark.parametrize("name", ["1d", "grouped", "depthwise"])
def test_weights_alone_are_decoded_once(name, preset):
    model, data = convolution(name)
    outcome = quantized(model, None, preset, eval_data=data, symmetric_weights=name == "1d")
    assert outcome.modes == {"conv": "weight_only"} and outcome.largest_float_constant <= 16
    assert not {"DequantizeLinear", "Cast", "Mul"} & set(outcome.kernels)


def residual_block():
    text = """(float[N,8,H,W] x) => (float[N,4] y) {
        [a] a = Conv<pads=[1,1,1,1]>(x, A, B) r = Relu(a) [b] b = Conv<group=16, pads=[1,1,1,1]>(r, D)
        [c] c = Conv(b, C) [sum] s = Add(c, r) t = Relu(s) p = GlobalAveragePool(t) f = Flatten(p)
        [fc] y = Gemm(f, F, G) }"""
    constants = {"A": weight(16, 8, 3, 3), "D": weight(16, 1, 3, 3), "C": weight(16, 16, 1, 1), "F": weight(16, 4)}
    return spell(text, B=normal(16) / 4, G=normal(4) / 4, **constants), samples(x=(1, 8, 6, 6))


@pytest.mark.parametrize("form", ["qdq", "operators"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_number_types(settings, form):
    outcome = quantized(*residual_block(), form=form, close=0.04, **settings)
    fell_back = [unit.name for unit in outcome.report.units if unit.fell_back]
    assert not fell_back or (settings.get("activations") == "int8" and "falls back to float" in outcome.warnings)
    assert fell_back or set(outcome.modes.values()) == {"static"}
    assert "saturate" not in outcome.warnings


@pytest.mark.parametrize("form", ["qdq", "operators"])
def test_16_bit_activations_are_said_to_run_in_float(form):
    outcome = quantized(*residual_block(), activations="int16", form=form, close=0.01)
    assert outcome.dequantized("b", 0)[2].dtype == np.int16
    assert any("16-bit" in note for note in outcome.report.notes)


def test_16_bits_for_one_unit():
    outcome = quantized(*residual_block(), rules=[rule("b", activations="int16")])
    assert [outcome.dequantized(name, 0)[2].dtype for name in "abc"] == [np.uint8, np.int16, np.uint8]
    assert outcome.modes["a"] == outcome.modes["c"] == "static"


def test_batch_and_image_sizes_stay_open():
    quantized(*residual_block()).assert_close(samples(1, x=(3, 8, 9, 5)), 0.05)


@pytest.mark.parametrize("form", ["qdq", "operators"])
def test_integer_only_has_integers_from_port_to_port(form):
    outcome = quantized(*residual_block(), "integer_only", form=form, io="uint8", close=None)
    assert set(outcome.modes.values()) == {"static"} and outcome.report.sqnr_db > 30
    assert not {"QuantizeLinear", "DequantizeLinear", "Cast"} & set(outcome.kernels)


def test_integer_only_names_the_operator_that_has_no_kernel():
    model = spell("(float[1,4,4,4] x) => (float[1,4,4,4] y) { c = Conv(x, W) [odd] y = Erf(c) }", W=weight(4, 4, 1, 1))
    with pytest.raises(quantkit.QuantkitError, match="Erf 'odd'"):
        quantized(model, samples(x=(1, 4, 4, 4)), "integer_only")


def test_the_standard_target_writes_symmetric_int8_pairs_only():
    outcome = quantized(*residual_block(), target="onnx", close=0.04)
    assert {node.domain for node in outcome.model.graph.node} == {""}
    assert not any("QLinear" in name or "Integer" in name for name in outcome.operators)
    for node in outcome.model.graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            zero_point = outcome.constants[node.input[2]]
            assert zero_point.dtype == np.int8 and not zero_point.any()
    assert all(outcome.dequantized(name, 1)[0].dtype == np.int8 for name in ("a", "b", "c", "fc"))


# From c to m, both with four channels, and the kernel that runs it. None: it stays in float.
BETWEEN = {
    "m = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(c)": "MaxPool",
    "m = MaxPool<kernel_shape=[2,2], dilations=[2,2], pads=[1,1,1,1]>(c)": "MaxPool",
    "m, where = MaxPool<kernel_shape=[2,2]>(c)": None,
    "m = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(c)": "QLinearAveragePool",
    "m = AveragePool<kernel_shape=[3,3], pads=[1,0,0,1], count_include_pad=1>(c)": "QLinearAveragePool",
    'm = AveragePool<kernel_shape=[2,2], strides=[2,2], auto_pad="SAME_LOWER">(c)': "QLinearAveragePool",
    "m = GlobalAveragePool(c)": "QLinearGlobalAveragePool",
    "m = GlobalMaxPool(c)": None,
    'm = Pad<mode="reflect">(c, widths)': "Pad",
    'm = Pad<mode="wrap">(c, widths)': "Pad",
    "p = Pad(c, widths) m = MaxPool<kernel_shape=[2,2]>(p)": "Pad",
    "m = Pad(c, widths, half)": None,
    'm = Resize<mode="nearest">(c, "", twice)': "Concat",
    'm = Resize<mode="nearest">(c, "", "", sizes)': "Resize",
    'm = Resize<mode="linear">(c, "", twice)': "Resize",
    'm = Resize<mode="linear", coordinate_transformation_mode="align_corners">(c, "", "", sizes)': "Resize",
    'm = Resize<mode="cubic">(c, "", twice)': None,
    "m = Sigmoid(c)": "QLinearSigmoid",
    "m = LeakyRelu<alpha=0.2>(c)": "QLinearLeakyRelu",
    "m = Softmax<axis=1>(c)": "QLinearSoftmax",
    "m = Softmax(c)": "QLinearSoftmax",
    "g = Sigmoid(c) m = Mul(c, g)": "QLinearMul",
    "g = GlobalAveragePool(c) m = Mul(g, c)": "QLinearMul",
    "m = Add(plane, c)": "QLinearAdd",
    "m = Add(c, c)": "QLinearAdd",
    "m = Sub(plane, c)": None,
    "m = MatMul(c, c)": "QLinearMatMul",
    "m = Concat<axis=2>(c, x, block)": "Concat",
    "a, b = Split<axis=1, num_outputs=2>(c) m = Concat<axis=1>(b, a)": "Split",
    "d = DepthToSpace<blocksize=2>(c) g = Sigmoid(d) m = SpaceToDepth<blocksize=2>(g)": "Transpose",
    "m = Tile(c, repeats)": "Tile",
    "g = GlobalAveragePool(c) m = Expand(g, sizes)": "Expand",
    "m = Gather<axis=2>(c, picks)": "Gather",
    "t = Transpose<perm=[0,1,3,2]>(c) m = Clip(t, less, half)": "Clip",
    "t = Transpose<perm=[0,1,3,2]>(c) m = Clip(t, half)": "Clip",
    "m = HardSwish(c)": "QLinearMul",
    "m = PRelu(c, half)": None,
    "m = InstanceNormalization(c, gain, gain)": None,
}
OPERANDS = {
    "widths": [0, 0, 1, 2, 0, 0, 2, 1],
    "half": 0.5,
    "less": -0.2,
    "twice": [1.0, 1.0, 2.0, 2.0],
    "sizes": [1, 4, 7, 9],
    "plane": normal(5, 5) / 2,
    "block": normal(1, 4, 2, 5) / 2,
    "repeats": [1, 1, 2, 1],
    "picks": [3, -1, 0],
    "gain": [1.0, 2.0, 0.5, 1.0],
}


def around(step):
    text = f"(float[1,4,5,5] x) => (float[?,?,?,?] y) {{ c = Conv(x, V, B) {step} y = Conv(m, W) }}"
    used = {name: values for name, values in OPERANDS.items() if name in step}
    constants = {"V": weight(4, 4, 1, 1), "B": normal(4) / 2, "W": weight(4, 4, 1, 1, seed=1)}
    return spell(text, opset=19, ir_version=9, **constants, **used), samples(x=(1, 4, 5, 5))


@pytest.mark.parametrize("step", BETWEEN)
def test_an_operator_between_convolutions(step):
    outcome = quantized(*around(step))
    assert outcome.kernels["QLinearConv"] == 2 and "falls back" not in outcome.warnings
    if BETWEEN[step]:
        assert any(BETWEEN[step] in unit.kernel and unit.mode == "static" for unit in outcome.report.units)
        assert outcome.kernels["DequantizeLinear"] == 1


# The input's shape, and for each layer the weights' shape and the attributes.
REWRITTEN = {
    "folded stem": ((2, 3, 8, 8), [((16, 3, 3, 3), "strides=[2,2], pads=[1,1,1,1]")]),
    "folded wide stem": ((1, 3, 9, 16), [((16, 3, 7, 7), "strides=[2,2], pads=[3,3,3,3]")]),
    "folded uneven stem": ((1, 3, 8, 8), [((16, 3, 3, 3), "strides=[2,2], pads=[0,0,1,1]")]),
    "folded grey": ((1, 1, 5, 8), [((8, 1, 3, 3), "pads=[1,1,1,1]")]),
    "folded patches": ((1, 3, 8, 8), [((16, 3, 4, 4), "strides=[4,4]")]),
    "folded sound": ((1, 2, 24), [((16, 2, 5), "strides=[3], pads=[2,1]")]),
    "folded volume": ((1, 1, 3, 3, 4), [((4, 1, 2, 2, 3), "pads=[0,0,1,0,0,1]")]),
    "padded stem": ((1, 3, 7, 7), [((16, 3, 3, 3), 'strides=[2,2], auto_pad="SAME_UPPER"')]),
    "widened": ((1, 4, 5, 5), [((10, 4, 1, 1), ""), ((10, 1, 3, 3), "group=10"), ((4, 10, 1, 1), "")]),
    "folded and widened": ((1, 3, 6, 8), [((13, 3, 3, 3), "pads=[1,1,1,1]"), ((4, 13, 3, 3), "")]),
}


def layers(name):
    source, specs = REWRITTEN[name]
    lines, constants = [], {}
    for i, (shape, attributes) in enumerate(specs):
        lines.append(f"c{i} = Conv{attributes and f'<{attributes}>'}(t{i}, W{i}, B{i}) t{i + 1} = LeakyRelu(c{i})")
        constants |= {f"W{i}": weight(*shape), f"B{i}": normal(shape[0]) / 4}
    ports = f"(float[N,{str(list(source[1:]))[1:]} t0) => ({open_shape(len(source))} t{len(specs)})"
    return spell(f"{ports} {{ {' '.join(lines)} }}", **constants), samples(t0=source)


@pytest.mark.parametrize("name", REWRITTEN)
def test_rewrites_for_the_fast_kernels_change_no_output(name, monkeypatch, tune):
    tune(most_layout_growth=np.inf)
    model, data = layers(name)
    rewritten = quantized(model, data)
    monkeypatch.setattr(planner, "for_fast_kernels", lambda job, plan: plan)
    plain = quantized(model, data)
    shapes = [{values.shape for values in each.constants.values() if values.ndim > 2} for each in (rewritten, plain)]
    assert shapes[0] != shapes[1] and "saturate" not in rewritten.warnings
    assert rewritten.kernels["QLinearConv"] == plain.kernels["QLinearConv"] == len(REWRITTEN[name][1])
    assert rewritten.kernels["Transpose"] <= plain.kernels["Transpose"]
    for feeds in (*data, {"t0": data[0]["t0"].repeat(3, 0)}, {"t0": data[0]["t0"][:0]}):
        np.testing.assert_array_equal(rewritten.answers(feeds)[0][0], plain.answers(feeds)[0][0], strict=True)


@pytest.mark.parametrize(("width", "stem"), [(6, (64, 4, 3, 3)), (96, (256, 12, 3, 3))])
def test_a_stem_is_folded_only_where_its_bytes_do_not_show(width, stem):
    text = f"""(float[1,3,8,8] x) => (float[1,{width},2,2] y) {{
        a = Conv<pads=[1,1,1,1]>(x, V) r = Relu(a) y = Conv<strides=[4,4]>(r, W) }}"""
    outcome = quantized(spell(text, V=weight(64, 3, 3, 3), W=weight(width, 64, 4, 4)), samples(x=(1, 3, 8, 8)))
    assert stem in {values.shape for values in outcome.constants.values()}
    assert outcome.report.shrink > 2.8


def test_padded_channels_with_scales_of_their_own_are_diagnosed():
    sizes = np.geomspace(0.01, 1, 30, dtype=np.float32)[:, None, None]
    text = """(float[1,32,6,6] x) => (float[1,32,4,4] y) {
        [only] c = Conv(x, W) g = Sigmoid(c) s = Mul(c, g) y = Conv(s, V) }"""
    model = spell(text, W=weight(30, 32, 3, 3) * sizes[..., None], V=weight(32, 30, 1, 1) / sizes)
    in_float = [rule(kind=kind, mode="float") for kind in ("sigmoid", "mul")]
    outcome = quantized(model, samples(x=(1, 32, 6, 6)), placement="table", rules=in_float)
    assert (32, 32, 3, 3) in {values.shape for values in outcome.constants.values()}
    assert outcome.units["only"].noise_share > 0


def test_channels_are_not_padded_until_the_file_stops_shrinking():
    lines = " ".join(f"t{i + 1} = Conv<pads=[2,2,2,2]>(t{i}, W{i})" for i in range(6))
    filters = {f"W{i}": weight(8, 8, 5, 5, seed=i) for i in range(6)}
    model = spell(f"(float[1,8,6,6] t0) => (float[1,8,6,6] t6) {{ {lines} }}", **filters)
    outcome = quantized(model, samples(t0=(1, 8, 6, 6)), close=0.06)
    assert outcome.report.shrink > 2.2 and (16, 8, 5, 5) in {values.shape for values in outcome.constants.values()}
