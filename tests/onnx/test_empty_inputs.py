"""A batch or a length of zero, as a detector's second stage meets, runs in the result where it runs in the source."""

import numpy as np
import pytest

from tests.onnx.outcome import quantized, weight
from tests.onnx.spelled import normal, spell

CONSTANTS = {
    "K": weight(16, 16, 3, 3),
    "STEM": weight(16, 3, 3, 3),
    "D": weight(16, 1, 3, 3),
    "W": weight(16, 16),
    "V": weight(16, 16, seed=1),
    "B": normal(16),
    "twice": [1.0, 1, 2, 2],
    "heads": [2, 8],
    "width": [16],
    "first": 0,
}
ATTENTION = """
    size = Shape<end=2>(x) split = Concat<axis=0>(size, heads) joined = Concat<axis=0>(size, width)
    a = MatMul(x, W) b = MatMul(x, V) c = Reshape<allowzero=1>(a, split) d = Reshape<allowzero=1>(b, split)
    q = Transpose<perm=[0,2,1,3]>(c) k = Transpose<perm=[0,2,3,1]>(d) v = Transpose<perm=[0,2,1,3]>(d)
    s = MatMul(q, k) p = Softmax(s) o = MatMul(p, v) t = Transpose<perm=[0,2,1,3]>(o)
    j = Reshape<allowzero=1>(t, joined) y = MatMul(j, W)"""
MAP, ROWS = ("N", 16, 8, 8), ("N", "T", 16)
NETWORKS = {
    "stem": (("N", 3, 8, 8), 4, "a = Conv<pads=[1,1,1,1]>(x, STEM) r = Relu(a) y = Conv(r, K)"),
    "classifier": (MAP, 2, "a = Conv(x, K) r = Relu(a) p = GlobalAveragePool(r) f = Flatten(p) y = Gemm(f, W, B)"),
    "mean": (MAP, 2, "a = Conv(x, K) p = ReduceMean<axes=[2,3], keepdims=0>(a) y = Gemm(p, W, B)"),
    "pools": (
        MAP,
        4,
        "a = Conv(x, K) m = MaxPool<kernel_shape=[2,2]>(a) p = AveragePool<kernel_shape=[2,2]>(m) y = Conv(p, K)",
    ),
    "block": (
        MAP,
        4,
        "a = Conv<group=16, pads=[1,1,1,1]>(x, D) s = Sigmoid(a) m = Mul(a, s) r = Add(m, x) y = Conv(r, K)",
    ),
    "pyramid": (MAP, 4, "a = Conv(x, K) u = Resize(a, , twice) c = Concat<axis=2>(u, u) y = Conv(c, K)"),
    "softmax": (MAP, 4, "a = Conv(x, K) s = Softmax<axis=1>(a) y = Conv(s, K)"),
    "dense": (ROWS, 3, "n = LayerNormalization(x, B) a = MatMul(n, W) b = Add(a, B) g = Erf(b) y = MatMul(g, V)"),
    "first token": (
        ROWS,
        2,
        "a = MatMul(x, W) n = LayerNormalization(a, B) b = MatMul(n, V) y = Gather<axis=1>(b, first)",
    ),
    "attention": (ROWS, 3, ATTENTION),
}


@pytest.mark.parametrize("settings", [{}, {"mode": "dynamic"}, {"mode": "weight_only"}], ids=str)
@pytest.mark.parametrize("name", NETWORKS)
def test_an_empty_input_gives_the_empty_answer(name, settings):
    declared, rank, text = NETWORKS[name]
    ports = f"(float[{','.join(map(str, declared))}] x) => (float[{','.join('?' * rank)}] y)"
    shape = [size if isinstance(size, int) else 3 for size in declared]
    data = [{"x": normal(*shape, seed=seed)} for seed in range(4)]
    outcome = quantized(spell(f"{ports} {{ {text} }}", **CONSTANTS), data, close=None, placement="table", **settings)
    has_length = declared == ROWS and name != "first token"
    for axis in (0, 1) if has_length else (0,):
        feeds = {"x": np.take(data[0]["x"], [], axis)}
        [expected] = outcome.reference.run(None, feeds)
        assert [answer.shape for [answer] in outcome.answers(feeds)] == [expected.shape] * 2
