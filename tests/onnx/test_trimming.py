"""Dead channels and unread pixels go, and nothing that an output can feel."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantkit
from quantkit.backends.onnx.backend import open_model
from quantkit.backends.trimming import channels
from quantkit.model.backend import ModelSource
from quantkit.model.target import ModelFormat
from quantkit.targets.onnx import ONNXRUNTIME
from tests.onnx.outcome import Outcome, decibels, quantized, rule, samples, weight
from tests.onnx.spelled import normal, run, sample, spell

DEAD = np.arange(32) % 2 == 1
LIVE = np.flatnonzero(~DEAD).tolist()


def faded(weights, dead=DEAD, by=1e-20):
    return (weights * np.where(dead, by, 1).reshape(-1, *[1] * (weights.ndim - 1))).astype(np.float32)


def trimmed(model, *inputs):
    """The record, after a check that the prepared model answers as its source does, at the sizes that it declares."""
    backend = open_model(ModelSource(model=model, format=ModelFormat.ONNX), ONNXRUNTIME)
    with backend.prepared.open(threads=1) as runner, backend.observe(backend.graph.producers, ()) as observe:
        for x in inputs or [normal(1, 4, 7, 6)]:
            for expected, actual in zip(run(model, {"x": x}), runner.run(sample(x=x)).values(), strict=True):
                assert actual.shape == expected.shape and decibels(expected, actual) > 100
            for name, values in observe(sample(x=x)).items():
                declared = backend.graph.tensors[name].shape
                assert all(size in (None, own) for size, own in zip(declared, values.shape, strict=True))
    return backend.rewrites.trimming


def kept(record, tensor="a"):
    return record.channels[tensor].tolist() if record and tensor in record.channels else None


def two_layers(between="b = Relu(a)", reader="y = Conv(b, w2)", **constants):
    usual = {"w1": faded(weight(32, 4, 1, 1)), "b1": normal(32), "w2": weight(16, 32, 1, 1)}
    text = f"(float[1, 4, H, W] x) => (float[1, 16, P, Q] y) {{ [first] a = Conv(x, w1, b1) \n {between} \n {reader} }}"
    return spell(text, opset=20, **usual | constants)


@pytest.mark.parametrize(
    "between",
    [
        "b = Relu(a)",
        "b = HardSwish(a)",
        "b = Gelu(a)",
        'b = Gelu<approximate = "tanh">(a)',
        "b = Elu<alpha = 0.5>(a)",
        "b = LeakyRelu<alpha = 0.3>(a)",
        "b = PRelu(a, each)",
        "s = Sigmoid(a) b = Mul(a, s)",
        "t = Tanh(a) u = Sub(each, t) b = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(u)",
        "t = Tanh(a) b = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(t)",
        't = Tanh(a) b = Resize<mode = "linear">(t, , twice)',
        "t = Tanh(a) b = Conv<group = 32>(t, depthwise, b1)",
        "t = Tanh(a) c = Conv(x, w1b) b = Add(t, c)",
    ],
)
def test_a_constant_channel_is_folded_into_the_next_bias(between):
    model = two_layers(
        between,
        each=normal(32, 1, 1),
        twice=[1.0, 1.0, 2.0, 2.0],
        depthwise=weight(32, 1, 3, 3),
        w1b=faded(weight(32, 4, 1, 1, seed=1)),
    )
    assert kept(trimmed(model), "b") == LIVE


@pytest.mark.parametrize(
    ("between", "reader"),
    [
        ("b = Relu(a)", "y = Conv<pads = [1, 1, 1, 1]>(b, wide)"),
        ("b = Relu(a)", 'y = Conv<auto_pad = "SAME_UPPER">(b, wide)'),
        ("r = Relu(a) b = Conv<group = 32, pads = [1, 1, 1, 1]>(r, depthwise)", "y = Conv(b, w2)"),
        ("r = Relu(a) p = Pad(r, pads) b = MaxPool<kernel_shape = [1, 2]>(p)", "y = Conv(b, w2)"),
        (
            "r = Relu(a) b = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(r)",
            "y = Conv(b, w2)",
        ),
    ],
)
def test_before_padding_only_a_constant_zero_goes(between, reader):
    bias = np.where(np.arange(32) < 16, 1, -1).astype(np.float32)
    constants = {"wide": weight(16, 32, 3, 3), "depthwise": weight(32, 1, 3, 3), "pads": [0, 0, 1, 1] * 2}
    dead = np.arange(32) >= 8
    model = two_layers(between, reader, w1=faded(weight(32, 4, 1, 1), dead), b1=bias, **constants)
    assert kept(trimmed(model), "b") == list(range(16))


def test_channels_that_no_weight_reads_go():
    unread = faded(weight(32, 16, 1, 1), by=0).swapaxes(0, 1).copy()
    assert kept(trimmed(two_layers(w1=weight(32, 4, 1, 1), w2=unread)), "b") == LIVE


def test_tiny_filters_stay_where_their_readers_are_huge():
    huge = faded(weight(32, 16, 1, 1), by=1e20).swapaxes(0, 1).copy()
    assert trimmed(two_layers(w2=huge, b1=np.zeros(32, np.float32))) is None


@pytest.mark.parametrize("tiny", ["w1", "w2"])
def test_tiny_weights_stay_where_they_alone_carry_an_input(tiny):
    """That input may be huge."""
    first = weight(32, 4, 1, 1) * (DEAD[:, None] == (np.arange(4) == 0))[..., None, None]
    second = weight(32, 16, 1, 1)
    first, second = (faded(first), second) if tiny == "w1" else (first, faded(second))
    x = normal(1, 4, 7, 6) * np.float32([1e20, 1, 1, 1]).reshape(4, 1, 1)
    assert trimmed(two_layers(w1=first, w2=second.swapaxes(0, 1).copy()), x) is None


def test_a_channel_that_no_sample_fires_stays():
    bias = np.where(DEAD, -50, 0).astype(np.float32)
    model = two_layers(w1=faded(weight(32, 4, 1, 1), np.arange(32) == 0), b1=bias)
    assert trimmed(model, 1000 * normal(1, 4, 7, 6)) is None


def test_a_channel_goes_whose_bounded_inputs_cannot_lift_it_above_zero():
    model = spell(
        """(float[1, 4, 7, 6] x) => (float[1, 16, 7, 6] y) {
            c = Conv(x, w0)  d = Clip(c, zero, six)  a = Conv(d, w1, b1)  b = Relu(a)  y = Conv(b, w2)
        }""",
        w0=weight(4, 4, 1, 1),
        w1=faded(weight(32, 4, 1, 1), by=1e-6),
        b1=np.where(DEAD, -0.01, 1).astype(np.float32),
        w2=weight(16, 32, 1, 1),
        zero=0.0,
        six=6.0,
    )
    assert kept(trimmed(model), "b") == LIVE


@pytest.mark.parametrize("between", ["b = Softmax<axis = 1>(a)", "t = Conv(x, live) r = Relu(a) b = Add(r, t)"])
def test_channels_stay_that_are_mixed_with_live_ones(between):
    assert trimmed(two_layers(between, live=weight(32, 4, 1, 1, seed=2))) is None


def test_an_output_keeps_its_channels():
    model = two_layers()
    model.graph.output.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [1, 32, "H", "W"]))
    assert trimmed(model) is None


def test_the_ports_stay_as_they_were_declared():
    source = two_layers().graph
    result = quantized(two_layers(), preset="weight_only").model.graph
    assert (result.input, result.output) == (source.input, source.output)


def test_a_model_with_trained_quantizers_stays_whole():
    rounded = "c = Conv(b, w2)  q = QuantizeLinear(c, scale)  y = DequantizeLinear(q, scale)"
    assert trimmed(two_layers(reader=rounded, scale=0.05)) is None


def test_squeeze_and_excite_concatenation_and_dense_layers():
    model = spell(
        """(float[N, 4, 7, 6] x) => (float[N, 5] y) {
            c = Conv(x, w1, b1)  a = Relu(c)
            p = GlobalAveragePool(a)  s = Conv(p, squeeze)  r = Relu(s)  e = Conv(r, excite)  g = HardSigmoid(e)
            m = Mul(a, g)
            f = Conv(m, w2, b1)  j = Concat<axis = 1>(x, f)  k = Conv(j, w3, b1)  t = Tanh(k)
            flat = Reshape(t, rows)  d = Gemm<transB = 1>(flat, w4, b1)  h = Relu(d)  y = MatMul(h, w5)
        }""",
        w1=faded(weight(32, 4, 1, 1)),
        b1=normal(32),
        squeeze=weight(8, 32, 1, 1),
        excite=faded(weight(32, 8, 1, 1)),
        w2=faded(weight(32, 32, 1, 1)),
        w3=faded(weight(32, 36, 1, 1)),
        rows=[-1, 32 * 42],
        w4=faded(weight(32, 32 * 42, fan_in=1000)),
        w5=weight(32, 5),
    )
    record = trimmed(model, normal(2, 4, 7, 6))
    assert [kept(record, name) for name in "agfth"] == [LIVE] * 5
    assert kept(record, "j") == [0, 1, 2, 3, *(4 + channel for channel in LIVE)]
    assert len(kept(record, "flat")) == 16 * 42


def test_the_channels_that_remain_fill_the_fast_kernels():
    dead = np.arange(32) >= 17
    assert len(kept(trimmed(two_layers(w1=faded(weight(32, 4, 1, 1), dead))), "b")) == 24


def test_shared_weights_lose_only_what_all_their_layers_can_spare():
    second = faded(weight(32, 16, 1, 1), np.arange(32) >= 8, by=0).swapaxes(0, 1).copy()
    third = faded(weight(32, 16, 1, 1), np.arange(32) < 24, by=0).swapaxes(0, 1).copy()
    between = "b = Relu(a)  n = Neg(x)  c = Conv(n, w1)  d = Relu(c)  e = Conv(b, w2)  f = Conv(d, w3)"
    model = two_layers(between, "y = Add(e, f)", w1=weight(32, 4, 1, 1), w2=second, w3=third)
    record = trimmed(model)
    assert kept(record, "b") == kept(record, "d") == [*range(8), *range(24, 32)]
    stored = quantized(model, preset="weight_only").constants.values()
    assert sum(values.shape == (16, 4, 1, 1) for values in stored) == 1


def test_a_branch_loses_its_dead_channels():
    branch = "() => (float[1, 16, 7, 6] {0}3) {{ {0}1 = Conv(x, {1}, b1) {0}2 = Relu({0}1) {0}3 = Conv({0}2, {2}) }}"
    model = spell(
        f"""(float[1, 4, 7, 6] x) => (float[1, 16, 7, 6] y) {{
            s = ReduceSum<keepdims = 0>(x)  flag = Greater(s, zero)
            y = If(flag) <then_branch = one {branch.format("t", "w1", "w2")},
                          else_branch = other {branch.format("e", "w3", "w4")}>
        }}""",
        w1=faded(weight(32, 4, 1, 1)),
        w2=weight(16, 32, 1, 1),
        w3=weight(32, 4, 1, 1, seed=1),
        w4=weight(16, 32, 1, 1, seed=1),
        b1=normal(32),
        zero=0.0,
    )
    backend = open_model(ModelSource(model=model, format=ModelFormat.ONNX), ONNXRUNTIME)
    with backend.prepared.open() as runner:
        for x in (normal(1, 4, 7, 6), -normal(1, 4, 7, 6)):
            assert decibels(run(model, {"x": x})[0], runner.run(sample(x=x))["y"]) > 100
    assert {name: each.tolist() for name, each in backend.rewrites.trimming.channels.items()} == {"t2": LIVE}


@settings(max_examples=12)
@given(st.data())
def test_scaling_channels_by_any_factor_changes_neither_the_answers_nor_what_goes(data):
    """Each layer's factors are undone by the next layer's weights."""
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    spread = data.draw(st.sampled_from([4, 12]))
    plain, scaled, lines, factors = {}, {}, [], np.ones(4)
    for layer in range(4):
        size, is_last = data.draw(st.sampled_from([1, 3])), layer == 3
        dead = rng.random(48) < (0 if is_last else data.draw(st.sampled_from([0, 0.5, 0.8])))
        weights, bias = faded(weight(48, len(factors), size, size, seed=layer), dead, by=0), normal(48, seed=layer)
        own = np.ones(48) if is_last else 10 ** rng.uniform(-spread, spread, 48)
        plain |= {f"w{layer}": weights, f"b{layer}": bias}
        scaled[f"w{layer}"] = (weights * (own[:, None] / factors)[..., None, None]).astype(np.float32)
        scaled[f"b{layer}"], factors = (bias * own).astype(np.float32), own
        source, result = f"r{layer - 1}" if layer else "x", "y" if is_last else f"r{layer}"
        lines.append(
            f"c{layer} = Conv<pads = {[size // 2] * 4}>({source}, w{layer}, b{layer}) {result} = Relu(c{layer})"
        )
    text = f"(float[1, 4, 7, 6] x) => (float[1, 48, 7, 6] y) {{ {' '.join(lines)} }}"
    records = [trimmed(spell(text, **constants)) for constants in (plain, scaled)]
    counts = [{name: len(each) for name, each in record.channels.items()} if record else {} for record in records]
    assert counts[0] == counts[1]


def residual_block(window="pads = [1, 1, 1, 1]", size=3, stride=2, sizes="H, W", more="", dead=False):
    """As in the first ResNets: the stride lies on the 1x1 convolutions of the next block."""
    fade = faded if dead else np.asarray
    return spell(
        f"""(float[1, 4, {sizes}] x) => (float[1, 16, P, Q] y) {{
            [stem] c0 = Conv(x, w0)  short = Relu(c0)
            [wide] c1 = Conv<{window}>(short, w1, b1)  r1 = Relu(c1)
            [narrow] c2 = Conv(r1, w2)
            [sum] s = Add(c2, short)  out = Relu(s)
            [left] l = Conv<strides = [{stride}, {stride}]>(out, w3)
            {more or f"[right] r = Conv<strides = [{stride}, {stride}]>(out, w4)"}
            y = Add(l, r)
        }}""",
        w0=weight(16, 4, 1, 1),
        w1=fade(weight(32, 16, size, size)),
        b1=normal(32) / 4,
        w2=weight(16, 32, 1, 1),
        w3=weight(16, 16, 1, 1, seed=1),
        w4=weight(16, 16, 1, 1, seed=2),
        w5=weight(16, 16, 3, 3),
    )


@pytest.mark.parametrize("stride", [2, 3])
@pytest.mark.parametrize(
    ("window", "size"),
    [
        ("pads = [1, 1, 1, 1]", 3),
        ("pads = [0, 3, 3, 0]", 4),
        ("pads = [2, 2, 2, 2], dilations = [2, 2]", 3),
        ('auto_pad = "SAME_UPPER"', 2),
    ],
)
def test_the_stride_moves_to_the_first_wide_convolution(window, size, stride):
    record = trimmed(residual_block(window, size, stride), *(normal(1, 4, n, n + 3) for n in (1, 5, 6, 7)))
    assert record.strides == dict.fromkeys(("r1", "c2", "out"), (stride, stride))
    assert list(record.subsampled.values()) == ["short"]


def test_pixels_stay_that_one_reader_needs():
    assert trimmed(residual_block(more="r = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(out, w5)")) is None


def test_same_padding_with_a_stride_takes_another_only_at_a_known_size():
    def model(sizes):
        return spell(
            f"""(float[1, 4, {sizes}] x) => (float[1, 8, P, Q] y) {{
                a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w1)  b = Relu(a)
                y = Conv<strides = [2, 2]>(b, w2)
            }}""",
            w1=weight(8, 4, 3, 3),
            w2=weight(8, 8, 1, 1),
        )

    assert trimmed(model("7, 6")).strides == {"b": (2, 2)}
    assert trimmed(model("H, W")) is None


@pytest.fixture(scope="module")
def both():
    return residual_block(sizes="9, 8", dead=True), samples(24, x=(1, 4, 9, 8))


def test_the_result_stays_integer_and_the_report_tells(both):
    outcome = quantized(*both, placement="table", rules=[rule("stem", ranges="minmax")])
    assert outcome.float_products == 0 and outcome.kernels["NhwcMaxPool"] == outcome.kernels["QLinearAdd"] == 1
    assert outcome.units["wide"].weights == 16 * 16 * 9
    assert all(unit.sqnr_db > 25 for unit in outcome.report.units)
    notes = " ".join(outcome.report.notes)
    assert "'wide' lost the most, 16 of 32" in notes and "in 2 of the layers before them" in notes


def test_stored_statistics_hold_all_channels_and_pixels(both):
    model, data = both
    stats = quantkit.calibrate(model, data, progress=False)
    assert len(stats.tensors["r1"].histogram.low) == 32 and stats.tensors["r1"].values == 24 * 32 * 9 * 8
    outcome = quantized(model, stats=stats, eval_data=data)
    assert outcome.float_products == 0 and "covariances" not in outcome.warnings
    assert outcome.report.sqnr_db > quantized(model, data, eval_data=data).report.sqnr_db - 1


def test_compare_measures_each_unit_of_a_file_whether_it_is_trimmed_or_not(both, monkeypatch):
    model, data = both
    ours = quantized(model, data, "minmax").model
    with monkeypatch.context() as earlier:
        earlier.setattr("quantkit.backends.onnx.prepare.passes.trim", lambda *_: None)
        whole = quantized(model, data, "minmax").model
    for file, filters in ((ours, 16), (whole, 32)):
        report = quantkit.compare(model, file, data[:4], progress=False)
        assert all(unit.sqnr_db > 25 for unit in report.units)
        assert next(unit.weights for unit in report.units if unit.name == "wide") == filters * 16 * 9
        assert "other weights" not in " ".join(report.warnings)


def test_compare_takes_no_other_choice_of_channels_for_its_own(both, monkeypatch):
    model, data = both
    with monkeypatch.context() as other:
        other.setattr(channels._Channels, "kept", lambda self, kept=channels._Channels.kept: shifted(kept(self)))
        other.setattr("quantkit.pipeline.opened.without_faulty_rewrites", lambda backend, *_: (backend, []))
        file = quantkit.quantize(model, recipe="weight_only", progress=False).model
    with pytest.warns(UserWarning, match="far from float|only 4 samples"):
        report = quantkit.compare(model, file, data[:4], progress=False)
    assert next(unit.sqnr_db for unit in report.units if unit.name == "wide") is None


def shifted(kept):
    return {name: marks if marks.all() else np.arange(len(marks)) < marks.sum() for name, marks in kept.items()}


def test_a_wrong_removal_is_caught_without_data(both, monkeypatch):
    monkeypatch.setattr(channels, "folded_bias", lambda unit, *_: np.ones(unit.output_channels))
    with pytest.warns(UserWarning, match="channels.remove_dead_channels was left out"):
        outcome = Outcome(both[0], quantkit.quantize(both[0], recipe="weight_only", progress=False))
    outcome.assert_close(both[1][:2])
    assert outcome.units["wide"].weights == 32 * 16 * 9 and "Pixels" in " ".join(outcome.report.notes)
