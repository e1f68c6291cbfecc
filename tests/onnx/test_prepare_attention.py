"""The rewrites that make transformers quick keep their answers with padding, causal masks and caches."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.backends.onnx.prepare.attention_pattern import unfused_notes
from tests.onnx.outcome import quantized
from tests.onnx.spelled import counts, normal, operators, prepared, spell

LOWEST = float(np.finfo(np.float32).min)
CONSTANTS = {
    **{name: normal(8, 8, seed=seed) / 2 for seed, name in enumerate(["wq", "wk", "wv", "wo", "wf"])},
    "gain": normal(8),
    "heads": [0, 0, 2, 4],
    "merged": [0, 0, 8],
    "middle": [1, 2],
    "root": 0.7071068,
    "two": 2.0,
    "one": 1.0,
    "zero": 0.0,
    "lowest": LOWEST,
    "endless": -np.inf,
    "first": 0,
    "final": -1,
}
PORTS = "(float[B,T,8] x, int64[B,T] mask)"
PROJECTIONS = """
    q0 = MatMul(x, wq) q1 = Reshape(q0, heads) q = Transpose<perm=[0,2,1,3]>(q1)
    k0 = MatMul(x, wk) k1 = Reshape(k0, heads) k = Transpose<perm=[0,2,3,1]>(k1)
    v0 = MatMul(x, wv) v1 = Reshape(v0, heads) v = Transpose<perm=[0,2,1,3]>(v1)
    wide = Unsqueeze(mask, middle) real = Cast<to=9>(wide)
"""
OUTPUT = "c = MatMul(p, v) c1 = Transpose<perm=[0,2,1,3]>(c) c2 = Reshape(c1, merged) o = MatMul(c2, wo)"
SCORES = "s0 = MatMul(q, k) s = Div(s0, two)"
GUARDED = "p0 = Softmax(t) nan = IsNaN(p0) p = Where(nan, zero, p0)"
CAUSAL = """
    n = Shape<start=1>(mask) square = Concat<axis=0>(n, n) full = Expand(one, square) low = Trilu<upper=0>(full)
    past = Cast<to=9>(low) seen = And(past, real)
"""
FORMS = {
    "no mask": f"{SCORES} p = Softmax(s)",
    "added mask": f"{SCORES} f = Cast<to=1>(wide) g = Sub(one, f) m = Mul(g, lowest) t = Add(s, m) p = Softmax(t)",
    "filled": f"{SCORES} size = Shape(s) pad = Not(real) m = Expand(pad, size) t = Where(m, lowest, s) p = Softmax(t)",
    "scaled operands": f"qs = Mul(q, root) ks = Mul(k, root) s = MatMul(qs, ks) {CAUSAL} "
    f"m = Where(seen, zero, lowest) t = Add(s, m) {GUARDED}",
    "infinite mask": f"{SCORES} {CAUSAL} m = Where(seen, zero, endless) t = Add(m, s) {GUARDED}",
    "two masks": f"{SCORES} {CAUSAL} u = Where(past, s, lowest) m = Where(real, zero, lowest) t = Add(u, m) {GUARDED}",
}
# Padded on the right, on the left (so that a causal row sees nothing), and throughout.
BATCHES = [
    {"x": normal(4, 5, 8), "mask": np.array([[1] * 5, [1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0] * 5])},
    {"x": normal(1, 1, 8), "mask": np.array([[1]])},
]


def layer(form, tail="y = Identity(o)", result="float[?,?,?] y"):
    return spell(f"{PORTS} => ({result}) {{ {PROJECTIONS} {FORMS.get(form, form)} {OUTPUT} {tail} }}", **CONSTANTS)


@pytest.mark.parametrize("form", FORMS)
def test_attention_is_fused_without_transposes(form):
    found = counts(prepared(layer(form), *BATCHES, contrib_ops=True))
    assert (found["Attention"], found["MatMul"], found["Transpose"], found["Softmax"]) == (1, 4, 0, 0)


def test_other_runtimes_keep_the_plain_form():
    assert "Attention" not in operators(prepared(layer("added mask"), *BATCHES))


def test_an_operator_without_a_kernel_in_the_later_opset_keeps_the_plain_form():
    model = layer("added mask", "noise = RandomNormalLike<scale=1e-9>(o) y = Add(o, noise)")
    result = prepared(model, *BATCHES, contrib_ops=True)
    assert "Attention" not in operators(result)
    assert "does not run at the opset" in unfused_notes(result.clone())[0]


def test_attention_weights_that_are_an_output_stay():
    model = layer("added mask", result="float[?,?,?] y, float[?,?,?,?] p")
    assert "Attention" not in operators(prepared(model, *BATCHES, contrib_ops=True))


def test_a_mask_that_hides_nothing_is_dropped():
    form = f"{SCORES} size = Shape(s) yes = Constant<value=bool {{1}}>() all = Expand(yes, size) "
    result = prepared(
        layer(form + "m = Where(all, zero, lowest) t = Add(s, m) p = Softmax(t)"), *BATCHES, contrib_ops=True
    )
    assert operators(result) == ["MatMul"] * 3 + ["Attention", "MatMul"]


@pytest.mark.parametrize("cached", [0, 3])
def test_grouped_heads_with_a_cache(cached):
    def repeated(name):
        return f"""{name}c = Concat<axis=2>({name}p, {name}) {name}u = Unsqueeze({name}c, third)
            {name}e = Expand({name}u, twice) {name}r = Reshape({name}e, four)"""

    text = f"""(float[B,4,T,2] q, float[B,2,T,2] k, float[B,2,T,2] v, float[B,2,P,2] kp, float[B,2,P,2] vp,
        float[B,1,T,A] mask) => (float[?,?,?,?] y, float[?,?,?,?] kc, float[?,?,?,?] vc) {{
        {repeated("k")} {repeated("v")} kt = Transpose<perm=[0,1,3,2]>(kr)
        s = MatMul(q, kt) t = Add(s, mask) p = Softmax(t) y = MatMul(p, vr) }}"""
    feeds = {name: normal(2, 2, 2, 2, seed=seed) for seed, name in enumerate("kv")} | {"q": normal(2, 4, 2, 2)}
    feeds |= {"kp": normal(2, 2, cached, 2), "vp": -normal(2, 2, cached, 2), "mask": normal(2, 1, 2, cached + 2)}
    result = prepared(spell(text, third=[2], twice=[1, 1, 2, 1, 1], four=[0, 4, -1, 2]), feeds, contrib_ops=True)
    attention = next(node for node in result.graph if node.op_type == "Attention")
    assert [value.name for value in attention.inputs[:3]] == ["q", "kc", "vc"]
    assert not {"kr", "vr"} & {node.outputs[0].name for node in result.graph}


def test_heads_inside_the_batch():
    text = """(float[H,T,4] q, float[H,S,4] k, float[T,S] mask) => (float[?,?,?] y) {
        kt = Transpose<perm=[0,2,1]>(k) s = MatMul(q, kt) t = Add(s, mask) p = Softmax(t) y = MatMul(p, k) }"""
    feeds = {"q": normal(6, 3, 4), "k": normal(6, 5, 4), "mask": normal(3, 5)}
    assert "Attention" in operators(prepared(spell(text), feeds, contrib_ops=True))


def test_the_report_names_attention_that_stayed_unfused():
    capped = f"{SCORES} t = Tanh(s) [weigh] p = Softmax(t)"
    notes = " ".join(quantized(layer(capped), BATCHES, "weight_only", close=None).report.notes)
    assert "attention at 'weigh' stayed unfused: its scores are read elsewhere, or pass through more" in notes
    assert not unfused_notes(prepared(layer("no mask", "y = Softmax(o)"), *BATCHES, contrib_ops=True))


def test_a_row_that_is_filled_throughout_gets_equal_weights():
    for fill in (-1e4, -1e9, LOWEST):
        form = f"s = MatMul(q, k) big = Constant<value=float {{100}}>() b = Mul(s, big) {CAUSAL} "
        form += f"fill = Constant<value=float {{{fill}}}>() t = Where(seen, b, fill) p = Softmax(t)"
        assert "Attention" in operators(prepared(layer(form), *BATCHES, contrib_ops=True))


LEVELS = st.sampled_from([-1e4, -1e9, LOWEST])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["fill", "add", "bias"]), LEVELS), min_size=1, max_size=3))
def test_any_masks_in_any_order_keep_the_answer(steps):
    """Scores are multiples of 128, which outlast an addition of -1e9 exactly. Many rows are hidden throughout."""
    rng = np.random.default_rng(0)
    feeds = {name: rng.integers(-2, 3, (2, 8, 4)).astype(np.float32) for name in "qkv"}
    feeds["q"] *= 128
    feeds |= {f"keep{index}": rng.random((2, 8, 8)) < 0.3 * rng.integers(0, 3, (2, 8, 1)) for index in range(3)}
    body, constants = "", {"zero": 0.0, "bias": 128 * rng.integers(-3, 3, (8, 8)).astype(np.float32)}
    for index, (kind, level) in enumerate(steps):
        constants[f"level{index}"] = level
        term = f"m{index} = Where(keep{index}, zero, level{index})"
        masked = {
            "fill": f"Where(keep{index}, s{index}, level{index})",
            "add": f"Add(s{index}, m{index})",
            "bias": f"Add(s{index}, bias)",
        }
        body += f" {term} s{index + 1} = {masked[kind]}"
    ports = ", ".join(f"{'bool[2,8,8]' if 'keep' in name else 'float[2,8,4]'} {name}" for name in feeds)
    text = f"""({ports}) => (float[?,?,?] y) {{ kt = Transpose<perm=[0,2,1]>(k) s0 = MatMul(q, kt) {body}
        p0 = Softmax(s{len(steps)}) nan = IsNaN(p0) p = Where(nan, zero, p0) y = MatMul(p, v) }}"""
    result = prepared(spell(text, **constants), feeds, contrib_ops=True, tolerance=2e-3)
    assert ("Attention" in operators(result)) != bool(unfused_notes(result))


def test_weights_that_the_same_mask_clears_afterwards():
    form = f"{SCORES} pad = Not(real) t = Where(pad, lowest, s) p0 = Softmax(t) p = Where(CLEARED, zero, p0)"
    same, other = (layer(form.replace("CLEARED", name)) for name in ("pad", "real"))
    assert "Attention" in operators(prepared(same, *BATCHES, contrib_ops=True))
    assert "Attention" not in operators(prepared(other, *BATCHES, contrib_ops=True))


@pytest.mark.parametrize(("mask_sizes", "transposes"), [("B,T", 0), ("C,U", 4)])
def test_heads_that_are_cut_by_the_sizes_of_the_mask(mask_sizes, transposes):
    """PyTorch's default exporter reads a size from whichever input has it."""
    projections = PROJECTIONS.replace("heads", "cut")
    text = f"""(float[B,T,8] x, int64[{mask_sizes}] mask) => (float[?,?,?] y) {{
        both = Shape(mask) cut = Concat<axis=0>(both, rest) {projections} {FORMS["added mask"]}
        {OUTPUT} y = Neg(o) }}"""
    found = counts(prepared(spell(text, rest=[-1, 4], **CONSTANTS), *BATCHES, contrib_ops=True))
    assert (found["Attention"], found["Softmax"], found["Transpose"]) == (1, 0, transposes)


@pytest.mark.parametrize("batches", [(3, 3), (1, 3), (3, 1)])
def test_operands_whose_batches_may_differ_are_spread_over_one(batches):
    text = """(float[A,2,T,4] q, float[B,2,S,4] memory) => (float[?,?,?,?] y) {
        k = Neg(memory) v = Abs(memory) kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, kt) p = Softmax(s)
        y = MatMul(p, v) }"""
    feeds = {"q": normal(batches[0], 2, 3, 4), "memory": normal(batches[1], 2, 5, 4)}
    assert "Attention" in operators(prepared(spell(text), feeds, contrib_ops=True))


def test_heads_that_leave_the_batch_only_for_the_mask():
    """So BART, Whisper and CLIP were long written."""
    text = f"""{PORTS} => (float[?,?,?] y) {{ {PROJECTIONS}
        b = Shape<end=1>(x) n = Shape<start=1, end=2>(x) rows = Mul(b, pair)
        flat = Concat<axis=0>(rows, open, four) square = Concat<axis=0>(rows, n, n)
        apart = Concat<axis=0>(b, pair, n, n) back = Concat<axis=0>(b, pair, n, four)
        kh = Transpose<perm=[0,1,3,2]>(k) q3 = Reshape(q, flat) k3 = Reshape(kh, flat) v3 = Reshape(v, flat)
        kt = Transpose<perm=[0,2,1]>(k3) s = MatMul(q3, kt) s4 = Reshape(s, apart)
        m = Where(real, zero, lowest) t4 = Add(s4, m) t = Reshape(t4, square) p = Softmax(t)
        c3 = MatMul(p, v3) c = Reshape(c3, back) c1 = Transpose<perm=[0,2,1,3]>(c) y = Reshape(c1, merged) }}"""
    model = spell(text, pair=[2], four=[4], open=[-1], **CONSTANTS)
    found = counts(prepared(model, *BATCHES, contrib_ops=True))
    assert (found["Attention"], found["Softmax"], found["Transpose"]) == (1, 0, 0)


FEED_FORWARD = """a = Add(o, x) h = LayerNormalization(a, gain) f0 = MatMul(h, wf) f1 = Relu(f0) f2 = Add(f1, h)
    z = LayerNormalization(f2, gain)"""


@pytest.mark.parametrize("contrib_ops", [False, True])
@pytest.mark.parametrize("index", ["first", "final"])
def test_only_the_token_that_is_read_goes_through_the_last_layer(index, contrib_ops):
    model = layer("scaled operands", f"{FEED_FORWARD} y = Gather<axis=1>(z, {index})", "float[?,?] y")
    result = prepared(model, *BATCHES, contrib_ops=contrib_ops)
    weighted = [node for node in result.graph if node.op_type == "MatMul" and node.inputs[1].const_value is not None]
    single = {node.inputs[1].name for node in weighted if node.inputs[0].shape[1] == 1}
    assert single == ({"wq", "wo", "wf"} if contrib_ops else {"wo", "wf"})


def test_tokens_that_another_output_needs_are_all_computed():
    model = layer("added mask", f"{FEED_FORWARD} y = Gather<axis=1>(z, first)", "float[?,?] y, float[?,?,?] z")
    assert counts(prepared(model, *BATCHES, contrib_ops=True))["MatMul"] == 5


def test_the_runtimes_slow_skip_norm_is_split():
    text = """(float[B,T,8] x, float[B,T,8] skip) => (float[?,?,?] y, float[?,?,?] total) {
        y, "", "", total = com.microsoft.SkipLayerNormalization<epsilon=0.01>(x, skip, gain, gain, gain) }"""
    assert operators(prepared(spell(text, **CONSTANTS), contrib_ops=True)) == ["Add", "Sum", "LayerNormalization"]
