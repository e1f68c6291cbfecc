from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import quantkit

VERSION_1 = Path(__file__).parents[1] / "formats" / "stats-v1.stats"


def network(gain=1.0):
    """Its bytes must stay as they are: the stored statistics belong to them."""
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        net (float[1, 4, 5, 5] x) => (float[1, 6, 4] y) {
            [conv] c = Conv(x, w)
            r = Relu(c)
            [mix] m = Conv(r, v)
            t = Tanh(m)
            f = Reshape(t, shape)
            [dense] y = MatMul(f, u)
        }"""
    )
    for name, shape in {"w": (6, 4, 3, 3), "v": (6, 6, 1, 1), "u": (9, 4)}.items():
        values = (np.arange(np.prod(shape)) * 37 % 23 - 11).reshape(shape) / 64 * gain
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1, 6, 9]), "shape"))
    return model


def samples(count=24):
    return [
        ((np.arange(100) * (2 * i + 7) % 101 - 50) / 25).reshape(1, 4, 5, 5).astype(np.float32) for i in range(count)
    ]


def test_statistics_of_version_1_open_whole_and_serve_a_run():
    stats = quantkit.Stats.load(VERSION_1)
    assert (stats.samples, stats.tensors["x"].low, stats.tensors["x"].high) == (24, -2, 2)
    assert stats.tensors["r"].histogram.counts.sum() == 24 * 54
    assert stats.tensors["f"].reservoir.rows.shape == (24, 8, 9)
    assert sorted(moments.hessian[0].shape for moments in stats.moments.values()) == [(1, 6, 6), (1, 9, 9), (1, 36, 36)]
    report = quantkit.quantize(network(), stats=stats, eval_data=samples()).report
    assert report.sqnr_db > 30
    assert not [warning for warning in report.warnings if "covariances" in warning]


def test_saved_statistics_give_the_same_model_and_the_same_file_again(tmp_path):
    stats = quantkit.calibrate(network(), samples())
    stats.save(tmp_path / "a")
    quantkit.Stats.load(tmp_path / "a").save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert quantkit.quantize(network(), stats=stats).model == quantkit.quantize(network(), stats=tmp_path / "b").model


def test_the_order_of_the_samples_changes_no_byte():
    assert quantkit.quantize(network(), samples(40)).model == quantkit.quantize(network(), samples(40)[::-1]).model


def test_a_run_without_samples_names_what_it_skipped():
    report = quantkit.quantize(network(), stats=quantkit.calibrate(network(), samples(), recipe="minmax")).report
    assert report.sqnr_db is None
    assert any("skipped" in warning for warning in report.warnings)
    assert any("no covariances" in warning for warning in report.warnings)


def test_statistics_of_another_model_or_recipe_are_refused():
    stats = quantkit.calibrate(network(), samples())
    with pytest.raises(quantkit.QuantkitError, match="another model"):
        quantkit.quantize(network(gain=2), stats=stats)
    with pytest.raises(quantkit.QuantkitError, match="different models"):
        stats.merge(quantkit.calibrate(network(gain=2), samples()))
    with pytest.raises(quantkit.QuantkitError, match="different recipes"):
        stats.merge(quantkit.calibrate(network(), samples(), recipe="minmax"))


def rewritten(path, header=lambda text: text, arrays=lambda arrays: arrays):
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        ((key, text),) = file.metadata().items()
    safetensors.numpy.save_file(arrays(safetensors.numpy.load_file(VERSION_1)), path, {key: header(text)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: None, "Cannot read"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-100]), "damaged"),
        (lambda path: path.write_bytes((2**50).to_bytes(8, "little") + b"{}"), "damaged"),
        (lambda path: safetensors.numpy.save_file({"w": np.ones(3)}, path), "no quantkit statistics"),
        (lambda path: rewritten(path, header=lambda text: text.replace('"version":1', '"version":2')), "newer"),
        (lambda path: rewritten(path, arrays=lambda found: dict(list(found.items())[1:])), "damaged"),
        (lambda path: rewritten(path, arrays=lambda found: found | {"moments/0/0": np.ones((1, 2), "f")}), "damaged"),
        (lambda path: rewritten(path, arrays=lambda found: found | {"moments/0/0": -found["moments/0/0"]}), "damaged"),
    ],
)
def test_damaged_statistics_are_refused(tmp_path, damage, message):
    damage(tmp_path / "stats")
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.Stats.load(tmp_path / "stats")
