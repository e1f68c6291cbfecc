"""Data and files that quantizers get wrong."""

import itertools
import shutil
import tempfile
import tracemalloc

import numpy as np
import onnx
import pytest

import quantkit
from tests.onnx.outcome import assert_close, quantized, recipe, samples, session, uniform, weight
from tests.onnx.spelled import spell

METHODS = ["mse", "minmax", "average", "percentile", "entropy"]


def dense(shape="N,8", width=8):
    return spell(f"(float[{shape}] x) => (float[{shape}] y) {{ [fc] y = MatMul(x, W) }}", W=weight(width, width))


def input_range(outcome):
    _, scale, zero_point, _ = outcome.dequantized("fc", 0)
    return -int(zero_point) * float(scale), (255 - int(zero_point)) * float(scale)


@pytest.mark.parametrize("method", ["percentile", "entropy"])
def test_the_order_of_batches_does_not_matter(method):
    batches = [np.linspace(0, top, 1000, dtype=np.float32).reshape(-1, 8) for top in (0, 1, 1000)]
    settings = {"ranges": method} | ({"percentile": 99.0} if method == "percentile" else {})
    shards = [quantkit.calibrate(dense(), [batch] * 16, recipe=recipe(**settings), progress=False) for batch in batches]
    highs = [
        input_range(quantized(dense(), stats=first.merge(second).merge(third), **settings))[1]
        for first, second, third in itertools.permutations(shards)
    ]
    highs.append(input_range(quantized(dense(), batches, close=None, **settings))[1])
    assert highs == pytest.approx([970 if method == "percentile" else highs[0]] * 7, rel=0.01)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_sample_that_is_not_finite_is_named(value):
    data = samples(5, x=(2, 8))
    data[3]["x"][1, 1] = value
    with pytest.raises(quantkit.QuantkitError, match=r"(?i)sample 3") as error:
        quantized(dense(), data)
    assert "x" in str(error.value)


@pytest.mark.parametrize("method", METHODS)
def test_inner_infinities_set_no_range(method):
    text = "(float[1,4,4,4] x) => (float[1,4,4,4] y) { logged = Log(x) [conv] y = Conv(logged, W) }"
    data = samples(low=0.1, x=(1, 4, 4, 4))
    data[2]["x"][0, 0, 0, 0] = 0
    outcome = quantized(spell(text, W=weight(4, 4, 1, 1)), data, close=None, ranges=method)
    outcome.assert_close(data[:2], 0.1)
    assert "'logged'" in outcome.warnings and outcome.scales().max() < 0.1
    assert outcome.kernels["QLinearConv"] == 1


@pytest.mark.parametrize("method", METHODS)
def test_every_method_sees_the_peak_of_a_short_sample(method):
    data = [{"x": uniform(1, length, 8) * peak} for length, peak in ((3, 10), (7, 1), (50, 1))]
    outcome = quantized(dense("1,T,8"), data, close=None, ranges=method, smooth=False, placement="table")
    assert input_range(outcome)[1] > (3.5 if method == "average" else 9)
    outcome.assert_close([{"x": uniform(1, 11, 8)}], 0.05)


@pytest.mark.parametrize("settings", [{}, {"ranges": "average"}, {"mode": "dynamic"}, {"mode": "weight_only"}], ids=str)
def test_empty_tensors(settings):
    text = """(float[1,P,8] past, float[1,2,8] x) => (float[1,?,4] y, float[1,P,4] z) {
        all = Concat<axis=1>(past, nothing, x) y = MatMul(all, W) z = MatMul(past, V) }"""
    model = spell(text, W=weight(8, 4), V=weight(8, 4, seed=1), nothing=np.zeros((1, 0, 8), np.float32))
    data = samples(past=(1, 0, 8), x=(1, 2, 8))
    outcome = quantized(model, data, close=0.1 if "ranges" in settings else 0.03, **settings)
    assert outcome.largest_float_constant <= 8
    if "ranges" not in settings:
        outcome.assert_close(samples(1, past=(1, 3, 8), x=(1, 2, 8)), 0.05)


def test_a_generator_gives_the_same_bytes_as_a_list():
    data = samples(8, x=(2, 8))
    assert quantized(dense(), iter(data), close=None).model == quantized(dense(), data).model


@pytest.mark.parametrize("data", [[], iter(())], ids=["list", "spent"])
def test_no_samples(data):
    with pytest.raises(quantkit.QuantkitError, match="empty"):
        quantized(dense(), data)


def image_model():
    return spell("(float[1,3,8,8] x) => (float[1,4,8,8] y) { y = Conv(x, W) }", W=weight(4, 3, 1, 1))


def test_other_number_types_are_cast():
    data = samples(low=0, high=255, x=(1, 3, 8, 8))
    doubles, pixels = ([feeds["x"].astype(dtype) for feeds in data] for dtype in (np.float64, np.uint8))
    assert quantized(image_model(), doubles, close=None).model == quantized(image_model(), data).model
    with pytest.raises(quantkit.QuantkitError, match=r"uint8.*`normalize=`"):
        quantized(image_model(), pixels, close=None)


def test_a_wrong_layout_or_key_is_named():
    with pytest.raises(quantkit.QuantkitError, match=r"x.*(1, 8, 8, 3.*1, 3, 8, 8|1, 3, 8, 8.*1, 8, 8, 3)"):
        quantized(image_model(), samples(x=(1, 8, 8, 3)))
    pair = spell("(float[2,8] left, float[2,8] right) => (float[2,8] y) { y = Add(left, right) }")
    with pytest.raises(quantkit.QuantkitError, match=r"rihgt.*right|right.*rihgt"):
        quantized(pair, samples(left=(2, 8), rihgt=(2, 8)))


def test_evaluation_data_on_another_scale_is_noticed():
    data, evaluation = (samples(low=0, high=high, x=(1, 3, 8, 8)) for high in (1, 255))
    assert "The input x clips" in quantized(image_model(), data, eval_data=evaluation).warnings


@pytest.mark.parametrize("method", METHODS)
def test_memory_does_not_grow_with_the_samples(method):
    def peak(count):
        stream = (uniform(256, 64, seed=seed) for seed in range(count))
        tracemalloc.start()
        try:
            quantkit.calibrate(dense("N,64", 64), stream, recipe=recipe(ranges=method), progress=False)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(140) - peak(40) < 20 * uniform(256, 64).nbytes


def test_external_weights_from_another_directory(tmp_path, monkeypatch):
    for name in ("source", "out", "elsewhere"):
        (tmp_path / name).mkdir()
    onnx.save(dense("N,64", 64), tmp_path / "source/m.onnx", save_as_external_data=True, location="m.data")
    monkeypatch.chdir(tmp_path / "elsewhere")
    data, contents = samples(x=(2, 64)), []
    for _ in range(2):
        quantkit.quantize("../source/m.onnx", data, progress=False).save("../out/q.onnx")
        contents.append({path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()})
    assert contents[0] == contents[1] and not list((tmp_path / "elsewhere").iterdir())
    shutil.rmtree(tmp_path / "source")
    moved = (tmp_path / "out").rename(tmp_path / "moved") / "q.onnx"
    assert_close(data[0]["x"] @ weight(64, 64), session(moved).run(None, data[0])[0])


def test_the_callers_model_and_folders_stay_as_they_were(tmp_path, monkeypatch):
    def failing():
        yield from samples(x=(2, 64))
        raise KeyError("the reader broke")

    model, scratch, folder = dense("N,64", 64), tmp_path / "scratch", tmp_path / "models"
    before = model.SerializeToString()
    scratch.mkdir(), folder.mkdir()
    (folder / "m.onnx").write_bytes(before)
    folder.chmod(0o555)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    for source in (model, folder / "m.onnx"):
        quantkit.quantize(source, samples(x=(2, 64)), progress=False)
        with pytest.raises((KeyError, quantkit.QuantkitError), match="the reader broke"):
            quantkit.quantize(source, failing(), progress=False)
    assert model.SerializeToString() == before
    assert [path.read_bytes() for path in folder.iterdir()] == [before]
    assert not list(scratch.iterdir())
