"""A tiny BERT, spelt as exporters spell it."""

import numpy as np

from tests.onnx.outcome import weight
from tests.onnx.spelled import normal, spell

WIDTH, WORDS = 32, 50
ENDS = {
    "first token": ("N,32", "first = Gather<axis=1>(h2, zero) y = MatMul(first, D)"),
    "masked mean": ("N,32", "u = Unsqueeze(m, two) kept = Mul(h2, u) y = ReduceSum<keepdims=0>(kept, one)"),
    "each token": ("N,T,32", "y = MatMul(h2, D)"),
    "plain mean": ("N,32", "y = ReduceSum<keepdims=0>(h2, one)"),
    "last token": ("N,32", "last = Gather<axis=1>(h2, minus) y = MatMul(last, D)"),
    "second token": ("N,32", "second = Gather<axis=1>(h2, unit) y = MatMul(second, D)"),
}
_LAYER = """
    [q{n}] q{n} = MatMul(h{p}, Q) [k{n}] k{n} = MatMul(h{p}, K) [v{n}] v{n} = MatMul(h{p}, V)
    qs{n} = Reshape(q{n}, heads) ks{n} = Reshape(k{n}, heads) vs{n} = Reshape(v{n}, heads)
    qh{n} = Transpose<perm=[0,2,1,3]>(qs{n}) kh{n} = Transpose<perm=[0,2,3,1]>(ks{n})
    vh{n} = Transpose<perm=[0,2,1,3]>(vs{n}) raw{n} = MatMul(qh{n}, kh{n}) scaled{n} = Mul(raw{n}, quarter)
    scores{n} = Add(scaled{n}, term) p{n} = Softmax(scores{n}) mixed{n} = MatMul(p{n}, vh{n})
    turned{n} = Transpose<perm=[0,2,1,3]>(mixed{n}) joined{n} = Reshape(turned{n}, whole)
    [o{n}] o{n} = MatMul(joined{n}, O) ob{n} = Add(o{n}, bias) s{n} = Add(ob{n}, h{p})
    a{n} = LayerNormalization(s{n}, gain, shift) [up{n}] up{n} = MatMul(a{n}, U) g{n} = Tanh(up{n})
    [down{n}] down{n} = MatMul(g{n}, W) db{n} = Add(down{n}, bias) r{n} = Add(db{n}, a{n})
    h{n} = LayerNormalization(r{n}, gain, shift)"""


def encoder(end="first token", *, sizes="N,T", bias=0.0, gain=None, shift=None):
    """Token 0 pads. A `bias` is added to all scores, so that the mask does more than pad."""
    shape, ending = ENDS[end]
    shape = shape.replace("N", sizes.split(",")[0]).replace("T", sizes.split(",")[1])
    layers, constants = "", {}
    for number in (1, 2):
        layers += _LAYER.format(n=number, p=number - 1)
        for seed, name in enumerate("QKVOUW"):
            layers = layers.replace(f", {name})", f", {name}{number})")
            constants[f"{name}{number}"] = weight(WIDTH, WIDTH, seed=10 * number + seed)
    text = f"""(int64[{sizes}] ids, int64[{sizes}] attention_mask) => (float[{shape}] y) {{
        m = Cast<to=1>(attention_mask) hidden = Sub(all, m) low = Mul(hidden, lowest) raised = Add(low, extra)
        term = Unsqueeze(raised, middle) e = Gather(E, ids) h0 = LayerNormalization(e, gain, shift)
        {layers} {ending} }}"""
    constants |= {"E": normal(WORDS, WIDTH), "D": weight(WIDTH, WIDTH), "bias": normal(WIDTH, seed=1) / 9}
    constants["gain"] = 1 + normal(WIDTH, seed=2) / 9 if gain is None else gain
    constants["shift"] = normal(WIDTH, seed=3) / 9 if shift is None else shift
    numbers = {"all": 1.0, "lowest": -1e9, "extra": bias, "quarter": 0.25, "zero": 0, "unit": 1, "minus": -1}
    axes = {"heads": [0, 0, 2, 16], "whole": [0, 0, WIDTH], "middle": [1, 2], "one": [1], "two": [2]}
    return spell(text, **constants, **numbers, **axes)


def batch(mask, seed=0):
    mask = np.array(mask, np.int64)
    return {"ids": np.random.default_rng(seed).integers(1, WORDS, mask.shape) * mask, "attention_mask": mask}


def sentences(count=8):
    return [batch(np.arange(6) < np.array([[6], [2 + seed % 4]]), seed) for seed in range(count)]
