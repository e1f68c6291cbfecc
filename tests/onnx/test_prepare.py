"""Each rewrite keeps the float function (`prepared` checks that), and fires only where it may."""

import numpy as np
import onnx
import pytest

from quantkit.backends.onnx.prepare.passes import prepare
from quantkit.backends.onnx.runtimes.artifact import OnnxArtifact
from tests.onnx.spelled import counts, load, normal, operators, prepared, sample, spell

IMAGE = "(float[N,4,6,6] x) => (float[?,?,?,?] y)"
ROWS = "(float[N,4] x) => (float[?,?] y)"
TOKENS = "(float[N,T,4] x) => (float[?,?,?] y)"
STATISTICS = {"g": normal(4, seed=1), "b": normal(4, seed=2), "m": normal(4, seed=3), "v": 1 + normal(4) ** 2}
CONSTANTS = {
    **STATISTICS,
    "k": normal(4, 4, 3, 3),
    "k2": normal(4, 2, 3, 3),
    "w": normal(4, 4),
    "c": normal(4, 1, 1),
    "wide": normal(1, 4),
    "half": 0.5,
    "zero": 0.0,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "eps": 1e-3,
    "root2": 1.4142135,
    "last": [-1],
}
ERF = "a = Div(x, root2) e = Erf(a) s = Add(e, one)"
CENTRE = "u = ReduceMean<axes=[-1]>(x) d = Sub(x, u)"
SPREAD = "p = Pow(d, two) q = ReduceMean<axes=[2]>(p) r = Add(q, eps) s = Sqrt(r)"

REWRITES = {
    "batch norm": (IMAGE, "a = Conv(x, k, b) y = BatchNormalization(a, g, b, m, v)", "Conv"),
    "batch norm, transposed groups": (
        IMAGE,
        "a = ConvTranspose<group=2>(x, k2) y = BatchNormalization(a, g, b, m, v)",
        "ConvTranspose",
    ),
    "batch norm, dense": (ROWS, "a = MatMul(x, w) y = BatchNormalization(a, g, b, m, v)", "MatMul Add"),
    "batch norm along another axis": (
        "(float[N,4,4] x) => (float[?,?,?] y)",
        "a = MatMul(x, w) y = BatchNormalization(a, g, b, m, v)",
        "MatMul BatchNormalization",
    ),
    "arithmetic": (IMAGE, "a = Conv(x, k) d = Mul(c, a) e = Sub(c, d) f = Div(e, c) y = Add(f, one)", "Conv"),
    "factor along the width": (IMAGE, "a = Conv(x, k) y = Mul(a, g)", "Conv Mul"),
    "constant over a layer": (IMAGE, "a = Conv(x, k) y = Div(c, a)", "Conv Div"),
    "layer with two readers": (IMAGE, "a = Conv(x, k) d = Mul(a, c) y = Add(d, a)", "Conv Mul Add"),
    "shared weights": (ROWS, "a = MatMul(x, w) d = Mul(a, g) e = Tanh(d) y = MatMul(e, w)", "MatMul Mul Tanh MatMul"),
    "input factor": (IMAGE, "a = Div(x, six) y = Conv<pads=[1,1,1,1]>(a, k, b)", "Conv"),
    "two biases": (TOKENS, "a = MatMul(x, w) d = Add(wide, a) e = Mul(d, g) y = Sub(e, b)", "MatMul Add"),
    "gemm factors": (ROWS, "y = Gemm<alpha=2.0, beta=0.5, transB=1>(x, w, wide)", "Gemm"),
    "gemm transA": ("(float[4,N] x) => (float[?,?] y)", "y = Gemm<transA=1>(x, w, one)", "Transpose Gemm"),
    "gemm with a computed C": (ROWS, "y = Gemm(x, w, x)", "Gemm Add"),
    "relu6": (ROWS, "a = Max(x, zero) y = Min(six, a)", "Clip"),
    "relu": (ROWS, "y = Max(zero, x)", "Relu"),
    "clamps that do not overlap": (ROWS, "a = Min(x, half) y = Max(a, one)", "Clip"),
    "gelu": (ROWS, f"{ERF} t = Mul(x, s) y = Mul(t, half)", "Gelu"),
    "gelu, halved first": (ROWS, f"{ERF} t = Mul(x, half) y = Mul(s, t)", "Gelu"),
    "not gelu": (ROWS, f"{ERF} t = Mul(x, s) y = Mul(t, six)", "Div Erf Add Mul Mul"),
    "tanh gelu": (
        ROWS,
        "c1 = Constant<value_float=0.044715>() c2 = Constant<value_float=0.7978846>() p = Pow(x, three) "
        "q = Mul(p, c1) r = Add(x, q) s = Mul(r, c2) t = Tanh(s) u = Add(t, one) h = Mul(x, half) y = Mul(h, u)",
        "Gelu",
    ),
    "hard swish": (ROWS, "a = HardSigmoid<alpha=0.1666667>(x) y = Mul(x, a)", "HardSwish"),
    "hard swish by relu6": (
        ROWS,
        "a = Add(x, three) d = Clip(a, zero, six) e = Mul(x, d) y = Div(e, six)",
        "HardSwish",
    ),
    "another hard sigmoid": (ROWS, "a = HardSigmoid(x) y = Mul(x, a)", "HardSigmoid Mul"),
    "layer norm": (TOKENS, f"{CENTRE} {SPREAD} n = Div(d, s) t = Mul(n, g) y = Add(t, b)", "LayerNormalization"),
    "layer norm of TensorFlow": (
        TOKENS,
        f"{CENTRE} {SPREAD} i = Reciprocal(s) f = Mul(i, g) t = Mul(x, f) o = Mul(u, f) h = Sub(b, o) y = Add(t, h)",
        "LayerNormalization",
    ),
    "rms norm": (TOKENS, f"d = Identity(x) {SPREAD} i = Div(one, s) n = Mul(d, i) y = Mul(g, n)", "RMSNormalization"),
    "identity and dropout": (ROWS, "a = Identity(x) d = Dropout(a) e = Tanh(d) y = Identity(e)", "Tanh"),
    "input as output": (ROWS, "a = Mul(x, one) y = Identity(a)", "Identity"),
    "casts that lose nothing": (ROWS, "a = Cast<to=11>(x) d = Cast<to=1>(a) y = Tanh(d)", "Tanh"),
    "casts that round": (ROWS, "a = Cast<to=6>(x) y = Cast<to=1>(a)", "Cast Cast"),
    "equal nodes": (ROWS, "a = Tanh(x) d = Tanh(x) y = Mul(a, d)", "Tanh Mul"),
    "zero pad": (
        IMAGE,
        "p = Constant<value_ints=[0,0,0,1,0,0,2,0]>() a = Pad(x, p) y = Conv<pads=[1,0,0,0], strides=[2,2]>(a, k)",
        "Conv",
    ),
    "pad with ones": (
        IMAGE,
        "p = Constant<value_ints=[0,0,1,1,0,0,1,1]>() a = Pad(x, p, one) y = Conv(a, k)",
        "Pad Conv",
    ),
    "global mean": ("(float[N,4,H,W] x) => (float[?,?] y)", "y = ReduceMean<axes=[3,-2], keepdims=0>(x)", None),
    "pool of the whole image": (IMAGE, "y = AveragePool<kernel_shape=[6,6]>(x)", "GlobalAveragePool"),
    "channels last": (
        "(float[N,6,6,4] x) => (float[?,?,?,?] y)",
        "a = Transpose<perm=[0,3,1,2]>(x) d = Conv(a, k) e = Transpose<perm=[0,2,3,1]>(d) f = Add(e, b) "
        "h = Sigmoid(f) i = Mul(f, h) j = Concat<axis=1>(i, h) p = Constant<value_ints=[0,1,0,0,0,0,2,0]>() "
        "l = Pad(j, p) n = Transpose<perm=[0,3,1,2]>(l) y = Conv(n, k2b)",
        "Transpose Conv Sigmoid Mul Concat Conv",
    ),
    "computed shape": (
        TOKENS,
        "s = Shape<end=2>(x) h = Constant<value_ints=[2,2]>() t = Concat<axis=0>(s, h) a = Reshape(x, t) "
        "p = Tanh(a) u = Shape(x) y = Reshape(p, u)",
        "Reshape Tanh Reshape",
    ),
    "gemm between reshapes": (
        TOKENS,
        "f = Constant<value_ints=[-1,4]>() a = Reshape(x, f) d = Gemm<transB=1>(a, w, b) "
        "s = Shape(x) y = Reshape(d, s)",
        "MatMul Add",
    ),
    "known branch": (
        ROWS,
        "s = Shape<start=1>(x) f = Constant<value_ints=[4]>() e = Equal(s, f) y = If(e) "
        "<then_branch = t () => (float[?,?] p) {p = Tanh(x)}, else_branch = u () => (float[?,?] q) {q = Abs(x)}>",
        "Tanh",
    ),
    "known choice": (ROWS, "no = Constant<value=bool {0}>() a = Tanh(x) y = Where(no, x, a)", "Tanh"),
    "large constant": (
        ROWS,
        "s = Constant<value_ints=[5000,1,4]>() f = Expand(g, s) a = Add(x, f) y = ReduceMax<axes=[0], keepdims=0>(a)",
        "Expand Add ReduceMax",
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_rewrite(name):
    ports, body, expected = REWRITES[name]
    result = prepared(spell(f"{ports} {{ {body} }}", **CONSTANTS, k2b=normal(2, 4, 3, 3)))
    assert operators(result) == (expected or "GlobalAveragePool Flatten").split()


@pytest.mark.parametrize(("shift", "expected"), [(-500.0, "Gemm"), (-2000.0, "Gemm Add")])
def test_a_mask_is_not_folded_into_a_bias(shift, expected):
    model = spell(f"{ROWS} {{ a = Gemm(x, w, b) y = Add(a, mask) }}", **CONSTANTS, mask=[0.0, 0.0, shift, shift])
    assert operators(prepared(model)) == expected.split()


@pytest.mark.parametrize(
    ("equation", "left", "right", "is_product"),
    [
        ("bij,jk->bik", (2, 3, 4), (4, 5), True),
        ("...j,kj", (2, 3, 4), (5, 4), False),
        ("...ij,kj->...ik", (2, 3, 4), (5, 4), True),
        ("bqhd,bkhd->bhqk", (2, 3, 4, 5), (2, 6, 4, 5), True),
        ("abc,cde->abde", (2, 3, 4), (4, 5, 6), True),
        ("abcd,cde->abe", (2, 3, 4, 5), (4, 5, 6), True),
        ("bchw,bkc->bkhw", (2, 3, 4, 5), (2, 6, 3), True),
        ("ij,ij->ij", (2, 3), (2, 3), False),
        ("ij,jk->k", (2, 3), (3, 4), False),
    ],
)
def test_einsum(equation, left, right, is_product):
    axes = ",".join("?" * np.einsum(equation, normal(*left), normal(*right)).ndim)
    ports = f"(float{list(left)} x, float{list(right)} z) => (float[{axes}] y)"
    text = f'{ports} {{ y = Einsum<equation="{equation}">(x, z) }}'
    found = counts(prepared(spell(text)))
    assert found["MatMul"] + found["Einsum"] == 1
    assert found["MatMul"] >= is_product


OLD_FORMS = [
    (7, "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)"),
    (9, 'y = Upsample<mode="linear">(x, up)'),
    (10, "y = Resize(x, up)"),
    (10, "y = Resize(x, down)"),
    (10, "y = Resize(x, mixed)"),
    (10, 'y = Resize<mode="linear">(x, down)'),
    (11, "y = Resize(x, nothing, up)"),
    (11, "y = Resize(x, nothing, nothing, size)"),
    (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, nothing, up)'),
    (9, "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)"),
    (8, "y = ImageScaler<scale=0.5, bias=[1.0,2.0,3.0,4.0]>(x)"),
    (8, "y = Affine<alpha=0.5, beta=2.0>(x)"),
    (8, "y = Crop<border=[1,2,0,1]>(x)"),
    (8, "y = Crop<border=[1,2,0,0], scale=[2,3]>(x)"),
    (9, "y, i = TopK<k=2>(x)"),
    (10, "y = Clip<min=-0.5>(x)"),
    (10, "y = Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(x)"),
    (10, "y, mask = Dropout<ratio=0.3>(x)"),
    (8, "y = BatchNormalization<spatial=1>(x, g, b, m, v)"),
    (7, "y = BatchNormalization<spatial=0>(x, each, each, each, each)"),
    (13, "y, mean, variance, saved_mean, saved_variance = BatchNormalization(x, g, b, m, v)"),
    (9, "y = ScaledTanh<alpha=1.5, beta=0.5>(x)"),
    (9, "y = ParametricSoftplus<alpha=1.5, beta=0.5>(x)"),
    (9, "y = Scale<scale=1.5>(x)"),
    (8, "y = MeanVarianceNormalization(x)"),
    (8, "y = MeanVarianceNormalization<across_channels=1, normalize_variance=0>(x)"),
    (11, "y = Softmax(x)"),
    (11, "y = LogSoftmax<axis=3>(x)"),
    (11, "a, y = Split<axis=1>(x)"),
    (11, "a, y = Split<axis=1, split=[1,3]>(x)"),
    (11, "a = Unsqueeze<axes=[1]>(x) d = ReduceSum<axes=[2]>(a) y = Squeeze<axes=[1]>(d)"),
    (17, "y = ReduceL2<axes=[1,2]>(x)"),
    (13, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, first)"),
    (16, 'y = GridSample<mode="bicubic">(x, grid)'),
    (19, "y = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(x)"),
]


@pytest.mark.parametrize(("opset", "body"), OLD_FORMS)
def test_old_operators_keep_their_meaning(opset, body):
    constants = {"up": [1, 1, 1.5, 2], "down": [1, 1, 0.7, 0.4], "mixed": [1, 1, 0.7, 1.5], "size": [2, 4, 9, 4]}
    constants |= {
        "nothing": np.zeros(0, np.float32),
        "boxes": [[0.5, 1, 4, 5]],
        "first": [0],
        "grid": normal(2, 2, 2, 2),
        "each": 1 + np.abs(normal(4, 6, 6)),
    }
    model = spell(f"(float[2,4,6,6] x) => (float[?,?,?,?] y) {{ {body} }}", opset, **STATISTICS, **constants)
    result = prepared(model)
    assert result.opset_imports[""] == 21
    assert all("dilations" not in node.attributes for node in result.graph)


def test_initializers_stop_being_inputs():
    model = spell("(float[1,4,6,6] x, float[4,4,3,3] k) => (float[?,?,?,?] y) {y = Conv(x, k)}", 8, 3, k=CONSTANTS["k"])
    assert [value.name for value in prepared(model).graph.inputs] == ["x"]


def test_a_folded_layer_keeps_its_name_and_takes_the_last_output_name():
    model = spell(
        f"{IMAGE} {{ [stem] a = Conv(x, k) [norm] n = BatchNormalization(a, g, b, m, v) y = Tanh(n) }}", **CONSTANTS
    )
    conv = prepared(model).graph[0]
    assert (conv.name, conv.outputs[0].name) == ("stem", "n")


def test_names_become_unique_over_all_scopes():
    branch = "() => (float[?,?] r) { [same] t = MatMul(x, w) [same] r = Tanh(t) }"
    body = f"y = If(pick) <then_branch=a {branch}, else_branch=b {branch}>"
    text = f"(float[N,4] x, bool pick) => (float[?,?] y) {{ {body} }}"
    result = prepare(load(spell(text, w=CONSTANTS["w"])).model, contrib_ops=False)
    nodes = list(result.graph.all_nodes())
    assert len({node.name for node in nodes} - {"", None}) == len({node.outputs[0].name for node in nodes}) == 5


def test_loop_bodies_are_rewritten_and_may_change_their_sizes():
    text = f"""{ROWS} {{
        y = Loop(count, "", x) <body = b (int64 i, bool go, float[1,4] s) => (bool on, float[?,4] t) {{
            on = Identity(go) a = MatMul(s, w) d = Mul(a, g) f = Shape(s) e = Reshape(d, f) t = Concat<axis=0>(s, e)
        }}> }}"""
    assert "Mul" not in operators(prepared(spell(text, count=2, **CONSTANTS)))


def test_local_functions_are_inlined():
    text = f"""{ROWS} {{ a = local.Layer(x, w) y = local.Layer(a, w) }}
        <domain: "local", opset_import: ["": 17]> Layer (i, k) => (o) {{ m = MatMul(i, k) o = Relu(m) }}"""
    result = prepared(spell(text, **CONSTANTS))
    assert operators(result) == ["MatMul", "Relu"] * 2
    assert not result.functions


def test_a_tied_table_is_stored_once():
    text = "(int64[N] x) => (float[?,?] y) { a = Gather(table, x) t = Transpose(table) y = MatMul(a, t) }"
    result = prepared(spell(text, table=normal(300, 8)))
    assert operators(result) == ["Gather", "Transpose", "MatMul"]


def test_weights_that_are_reordered_by_slices_are_folded():
    body = "a = Slice(w, start, middle) b = Slice(w, middle, end) c = Concat<axis=0>(b, a) y = MatMul(x, c)"
    model = spell(f"(float[N,64] x) => (float[?,?] y) {{ {body} }}", w=normal(64, 64), start=[0], middle=[32], end=[64])
    assert operators(prepared(model)) == ["MatMul"]


def test_long_chains_on_a_constant_neither_recurse_nor_grow():
    turns = " ".join(f"w{i + 1} = Transpose(w{i})" for i in range(400))
    model = spell(f"(float[N,64] x) => (float[?,?] y) {{ {turns} y = MatMul(x, w400) }}", w0=normal(64, 64))
    assert operators(prepared(model)) == ["MatMul"]
    doublings = " ".join(f"c{i + 1} = Concat<axis=0>(c{i}, c{i})" for i in range(40))
    model = spell(f"(float[1] x) => (float[?] y) {{ {doublings} y = Add(x, c40) }}", c0=[1.0])
    assert OnnxArtifact(prepare(load(model).model, contrib_ops=False)).size < 20_000


def test_quantized_constants_other_than_weights_are_not_folded():
    text = f"{ROWS} {{ q = QuantizeLinear(w, half, point) d = DequantizeLinear(q, half, point) y = MatMul(d, w) }}"
    result = prepared(spell(text, point=np.int8(0), **CONSTANTS))
    assert operators(result) == ["QuantizeLinear", "DequantizeLinear", "MatMul"]


def test_stale_inner_shapes_are_not_believed():
    model = spell(f"{ROWS} <float[1,4] a> {{ a = Tanh(x) s = Shape(a) y = ConstantOfShape(s) }}")
    result = prepare(load(model).model, contrib_ops=False)
    with OnnxArtifact(result).open() as runner:
        assert runner.run(sample(x=normal(5, 4)))["y"].shape == (5, 4)


def test_inputs_whose_sizes_share_a_name_may_differ():
    text = "(float[N] x, float[N] z) => (float[?] y) { s = Shape(z) y = Expand(x, s) }"
    prepared(spell(text), {"x": normal(1), "z": normal(5)})


def test_a_reshape_still_takes_an_empty_tensor():
    text = "(float[N,T,2] x) => (float[?,?] y) { s = Shape<end=1>(x) d = Shape<start=1, end=2>(x) e = Add(d, d) "
    text += "t = Concat<axis=0>(s, e) y = Reshape<allowzero=1>(x, t) }"
    prepared(spell(text), {"x": normal(0, 3, 2)}, {"x": normal(2, 3, 2)})


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_half_models_compute_in_float32_between_their_ports(kind):
    element = getattr(onnx.TensorProto, kind.upper())
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
    weights, x = normal(4, 4).astype(dtype), normal(2, 4).astype(dtype)
    body = f"a = MatMul(x, w) d = Cast<to=1>(a) e = Tanh(d) y = Cast<to={element}>(e)"
    text = f"({kind}[N,4] x) => ({kind}[N,4] y) {{ {body} }}"
    loaded = load(spell(text, w=weights))
    result = prepare(loaded.model, contrib_ops=False)
    assert operators(result) == ["Cast", "MatMul", "Tanh", "Cast"]
    assert [port.dtype for port in (*result.graph.inputs, *result.graph.outputs)] == [element] * 2
    for artifact in (loaded.original, OnnxArtifact(result)):
        with artifact.open() as runner:
            y = runner.run(sample(x=x))["y"].astype(float)
        np.testing.assert_allclose(y, np.tanh(x.astype(float) @ weights.astype(float)), atol=0.01)


def test_types_are_inferred_past_the_runtimes_own_operators():
    text = f"{TOKENS} {{ a = com.microsoft.FastGelu(x) d = com.microsoft.FusedMatMul(a, w) e = Tanh(d) y = Abs(e) }}"
    result = prepared(spell(text, **CONSTANTS))
    assert all(node.outputs[0].dtype == onnx.TensorProto.FLOAT for node in result.graph)
    assert result.graph[0].outputs[0].shape[-1] == 4


def test_the_source_is_left_alone_and_the_result_repeats():
    loaded = load(
        spell(f"{REWRITES['channels last'][0]} {{ {REWRITES['channels last'][1]} }}", **CONSTANTS, k2b=CONSTANTS["k"])
    )
    before = loaded.original.native()
    first, second = (OnnxArtifact(prepare(loaded.model, contrib_ops=True)).native() for _ in range(2))
    assert first == second
    assert loaded.original.native() == before
