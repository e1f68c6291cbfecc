"""Stored statistics outlast the names that the prepare step invents."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import quantkit
from quantkit.backends.onnx.prepare.editor import Names

FORMATS = Path(__file__).parents[1] / "formats"
STORED = [FORMATS / "stats-v1-attention.stats", FORMATS / "stats-v2-attention.stats"]


def encoder():
    """Its bytes must stay as they are: the stored statistics belong to them. Fusing attention invents a tensor."""
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 17]>
        net (float[1, 6, 8] x) => (float[1, 6, 8] y)
        <int64[4] heads = {1, 6, 2, 4}, int64[3] rows = {1, 6, 8}, float root = {2}> {
            [query] q = MatMul(x, wq)
            [key] k = MatMul(x, wk)
            [value] v = MatMul(x, wv)
            q2 = Reshape(q, heads)
            k2 = Reshape(k, heads)
            v2 = Reshape(v, heads)
            q3 = Transpose<perm = [0, 2, 1, 3]>(q2)
            k3 = Transpose<perm = [0, 2, 3, 1]>(k2)
            v3 = Transpose<perm = [0, 2, 1, 3]>(v2)
            [score] s = MatMul(q3, k3)
            d = Div(s, root)
            p = Softmax<axis = -1>(d)
            [mix] m = MatMul(p, v3)
            [back] t = Transpose<perm = [0, 2, 1, 3]>(m)
            [join] j = Reshape(t, rows)
            [out] y = MatMul(j, wo)
        }"""
    )
    for step, name in enumerate(("wq", "wk", "wv", "wo")):
        values = (np.arange(64) * (31 + 2 * step) % 23 - 11).reshape(8, 8) / 29
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    return model


def samples():
    return [((np.arange(48) * (2 * i + 7) % 101 - 50) / 25).reshape(1, 6, 8).astype(np.float32) for i in range(24)]


def stored_codes(stats, **options):
    result = quantkit.quantize(encoder(), stats=stats, **options)
    assert not [warning for warning in result.report.warnings if "covariances" in warning]
    arrays = map(onnx.numpy_helper.to_array, result.model.graph.initializer)
    return sorted(array.tobytes() for array in arrays if array.dtype.itemsize == 1 and array.size >= 64)


@pytest.fixture
def rename(monkeypatch):
    """Stands for a later release, whose rewrites number their tensors otherwise."""
    unused = Names.for_value
    return lambda: monkeypatch.setattr(Names, "for_value", lambda names, stem: unused(names, f"{stem}_new"))


@pytest.mark.parametrize("path", STORED)
def test_other_invented_names_give_the_same_weights(path, rename):
    before = stored_codes(path)
    assert before != stored_codes(path, recipe=quantkit.Recipe(rounding="nearest"))
    rename()
    assert quantkit.Stats.load(path).tensors.keys() - quantkit.calibrate(encoder(), samples()).tensors.keys()
    assert stored_codes(path) == before


@pytest.mark.parametrize("path", STORED)
def test_they_serve_a_graph_whose_attention_is_not_fused(path):
    own = quantkit.calibrate(encoder(), samples(), target="onnx", recipe="weight_only")
    assert "j" in own.tensors.keys() - quantkit.Stats.load(path).tensors.keys()
    options = {"target": "onnx", "recipe": "weight_only"}
    assert stored_codes(path, **options) == stored_codes(own, **options)


@pytest.mark.parametrize("path", STORED)
def test_shards_that_name_a_tensor_otherwise_both_count(path, rename):
    other = [3 * sample[..., ::-1] + 1 for sample in samples()]
    expected = stored_codes(quantkit.Stats.load(path).merge(quantkit.calibrate(encoder(), other)))
    rename()
    assert stored_codes(quantkit.Stats.load(path).merge(quantkit.calibrate(encoder(), other))) == expected
