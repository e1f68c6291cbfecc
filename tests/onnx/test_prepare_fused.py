"""A model that ONNX Runtime's optimizer saved is read as the standard operators that it was made of."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.onnx.outcome import quantized, samples, weight
from tests.onnx.spelled import counts, normal, operators, prepared, spell

LEVELS = onnxruntime.GraphOptimizationLevel


def standard(model, *feeds, **options):
    result = prepared(model, *feeds, **options)
    assert not [node.op_type for node in result.graph.all_nodes() if node.domain]
    assert list(result.opset_imports) == [""]
    return result


def optimized(model, folder, level=LEVELS.ORT_ENABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level, options.optimized_model_filepath = level, str(folder / "optimized.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


IMAGE = "(float[N,4,5,5] x) => (float[?,?,?,?] y)"
ROWS = "(float[N,4] x) => (float[?,?] y)"
TOKENS = "(float[N,T,4] x) => (float[?,?,?] y)"
CONSTANTS = {"K": weight(4, 4, 3, 3), "W": weight(4, 4), "B": normal(4), "G": normal(4, seed=1)}
PADS = "pads=[1,1,1,1]"
FORMS = [
    (IMAGE, f'FusedConv<activation="Relu", {PADS}>(x, K, B, x)', ["Conv", "Add", "Relu"]),
    (IMAGE, 'FusedConv<activation="Clip", activation_params=[-0.5, 0.5]>(x, K)', ["Conv", "Clip"]),
    (IMAGE, 'FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, K, B)', ["Conv", "HardSigmoid"]),
    (IMAGE, 'FusedConv<activation="LeakyRelu", activation_params=[0.3], strides=[2,2]>(x, K)', ["Conv", "LeakyRelu"]),
    (ROWS, 'FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(x, W, B)', ["Gemm", "LeakyRelu"]),
    (ROWS, 'FusedGemm<activation="Tanh", alpha=2.0, beta=0.5>(x, W, B)', ["Gemm", "Tanh"]),
    (TOKENS, "FusedMatMul<alpha=0.5, transB=1>(x, W)", ["MatMul"]),
    (TOKENS, "FusedMatMul<transA=1>(x, x)", ["Transpose", "MatMul"]),
    (TOKENS, "FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, x)", ["Transpose", "Transpose", "MatMul"]),
    (TOKENS, "BiasGelu(x, B)", ["Add", "Gelu"]),
    (TOKENS, "FastGelu(x, B)", ["Add", "Gelu"]),
    (TOKENS, "Gelu(x)", ["Gelu"]),
    (TOKENS, "QuickGelu(x)", ["Mul", "Sigmoid", "Mul"]),
    (TOKENS, "QuickGelu<alpha=1.0>(x)", ["Sigmoid", "Mul"]),
    (TOKENS, "SkipLayerNormalization<epsilon=0.1>(x, x, G, B, B)", ["Add", "Add", "LayerNormalization"]),
    (TOKENS, "SkipSimplifiedLayerNormalization<epsilon=0.1>(x, x, G, B)", ["Add", "Add", "RMSNormalization"]),
]


@pytest.mark.parametrize(("ports", "call", "expected"), FORMS, ids=[form[1] for form in FORMS])
def test_a_fused_operator_becomes_its_parts(ports, call, expected):
    model = spell(f"{ports} {{ y = com.microsoft.{call} }}", **CONSTANTS)
    assert operators(standard(model, tolerance=2e-5)) == expected


def test_the_runtimes_rms_norm_becomes_the_standard_one():
    model = spell(f"{TOKENS} {{ y = SimplifiedLayerNormalization<epsilon=0.1, axis=-1>(x, G) }}", **CONSTANTS)
    assert operators(standard(model)) == ["RMSNormalization"]


def test_sizes_are_followed_through_a_split_shape():
    text = f"""{TOKENS} {{ shape = Shape(x) n, t, c = Split(shape) same = Concat<axis=0>(n, t, c)
        r = Reshape(x, same) y = Relu(r) }}"""
    assert operators(standard(spell(text))) == ["Relu"]


@pytest.mark.parametrize("inputs", ["ids, kinds, E, P, S, G, B, mask", 'ids, "", E, P, "", G, B, "", kinds'])
def test_embeddings_with_their_norm(inputs):
    text = f"""(int32[N,T] ids, int32[N,T] kinds, int32[N,T] mask) => (float[?,?,?] y, int32[?] n, float[?,?,?] s) {{
        y, n, s = com.microsoft.EmbedLayerNormalization<epsilon=0.1>({inputs}) }}"""
    mask = np.array([[1, 1, 0], [0, 1, 0]], np.int32)
    feeds = {"ids": np.array([[4, 0, 2], [1, 1, 3]], np.int32), "kinds": 1 - mask, "mask": mask}
    standard(spell(text, E=normal(5, 4), P=normal(6, 4), S=normal(2, 4), **CONSTANTS), feeds)


def padding(form, rows, columns):
    """Two rows of a batch, of which the second is masked throughout. Masks of one axis are ends, and then starts."""
    kept = np.array([np.arange(columns) != 1, np.zeros(columns)])
    shapes = {
        "ends": np.array([columns - 1, 0]),
        "ends and starts": np.array([columns, 0, 1, 0]),
        "keys": kept,
        "scores": np.stack([np.roll(kept, row, 1) for row in range(rows)], 1),
    }
    return shapes[form].astype(np.int32)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    packed=st.booleans(),
    form=st.sampled_from([None, "ends", "ends and starts", "keys", "scores"]),
    causal=st.booleans(),
    biased=st.booleans(),
    cached=st.sampled_from([None, 0, 2]),
    rows=st.sampled_from([1, 3]),
    scale=st.sampled_from([0.0, 0.3]),
)
def test_attention_of_the_runtime(packed, form, causal, biased, cached, rows, scale):
    biased = biased and not (packed and cached is not None)  # the kernel refuses the two together
    form = "ends" if form == "ends and starts" and not packed else form
    columns = rows + (cached or 0)
    feeds = {"x": normal(2, rows, 8)}
    ports = ["float[N,T,8] x"]
    if form:
        feeds["mask"] = padding(form, rows, columns)
        ports.append(f"int32[{','.join('?' * feeds['mask'].ndim)}] mask")
    if biased:
        feeds["term"] = normal(1, 2, rows, columns)
        ports.append("float[1,2,T,?] term")
    if cached is not None:
        feeds["past"] = normal(2, 2, 2, cached, 4)
        ports.append("float[2,N,2,P,4] past")
    mask, term, past = (name if name in feeds else '""' for name in ("mask", "term", "past"))
    options = f"<num_heads=2, unidirectional={int(causal)}, scale={scale}, mask_filter_value=-100.0>"
    results, outputs = "y", "float[?,?,?] y"
    if packed:
        if cached is not None:
            results, outputs = "y, present", f"{outputs}, float[?,?,?,?,?] present"
        body = f"{results} = com.microsoft.Attention{options}(x, W, B, {mask}, {past}, {term})"
    else:
        body, cache = "k = Neg(x) v = Abs(x)", ""
        if cached is not None:
            results, outputs, cache = "y, nk, nv", f"{outputs}, float[?,?,?,?] nk, float[?,?,?,?] nv", ", pk, pv"
            body += " pk = Gather(past, zero) pv = Gather(past, one)"
        body += f" {results} = com.microsoft.MultiHeadAttention{options}(x, k, v, B, {mask}, {term}{cache})"
    model = spell(f"({', '.join(ports)}) => ({outputs}) {{ {body} }}", W=weight(8, 24), B=normal(24), zero=0, one=1)
    found = counts(standard(model, feeds, contrib_ops=True))
    assert (found["Attention"], found["Softmax"]) == (1, 0)


def test_attention_with_narrower_values_and_shared_weights():
    call = "com.microsoft.Attention<num_heads=2, qkv_hidden_sizes=[8,8,4]>"
    model = spell(f"{TOKENS} {{ a = {call}(x, W, B) y = {call}(a, W, B) }}", W=weight(4, 20), B=normal(20))
    result = standard(model, contrib_ops=True)
    assert sum(value.const_value.size for value in result.graph.initializers.values() if len(value.shape) == 2) == 80


def test_an_optimized_encoder_is_quantized():
    text = """(int32[N,T] ids, int32[N,T] mask) => (float[N,T,32] y) {
        [embed] e, n = com.microsoft.EmbedLayerNormalization<epsilon=0.001>(ids, "", E, P, "", G, B, mask)
        [attend] a = com.microsoft.Attention<num_heads=2>(e, QKV, C, n) o = MatMul(a, W)
        h = com.microsoft.SkipLayerNormalization<epsilon=0.001>(o, e, G, B, B)
        f = MatMul(h, V) y = com.microsoft.BiasGelu(f, B) }"""
    matrices = {"E": normal(64, 32), "P": normal(40, 32), "QKV": weight(32, 96), "W": weight(32, 32)}
    model = spell(text, **matrices, V=weight(32, 32, seed=1), G=1 + normal(32) / 8, B=normal(32) / 8, C=normal(96) / 8)
    ids = np.random.default_rng(0).integers(0, 64, (8, 1, 6), np.int32)
    outcome = quantized(model, [{"ids": row, "mask": np.array([[1] * 4 + [0] * 2], np.int32)} for row in ids])
    assert outcome.largest_float_constant <= 64 and not outcome.float_products
    assert (outcome.modes["attend/query"], outcome.modes["embed/words"]) == ("dynamic", "weight_only")


NETWORK = """(float[N,3,8,8] x) => (float[N,6,?,?] y) {
    [stem] a = Conv<pads=[1,1,1,1]>(x, A, bias) b = Relu(a)
    [depthwise] c = Conv<pads=[1,1,1,1], group=20>(b, D) d = Clip(c, zero, six)
    [mix] e = Conv(d, M) f = Add(e, b) g = Relu(f) BETWEEN [head] y = Conv(z, H) }"""
BETWEEN = {
    "pools": "h = MaxPool<kernel_shape=[2,2]>(g) z = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(h)",
    "silu": "h = Conv(g, S) i = Sigmoid(h) z = Mul(h, i)",
    "gate": "h = GlobalAveragePool(g) i = Conv(h, S) j = Sigmoid(i) z = Mul(g, j)",
    "context": "h = GlobalAveragePool(g) i = Conv(h, S) z = Add(g, i)",
    "nearest": 'z = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
    '(g, "", twice)',
    "linear": 'z = Resize<mode="linear">(g, "", twice)',
    "groups": "h = Conv(g, U) i = Conv<group=2>(h, G) j = Concat<axis=1>(h, i) z = Conv(j, J)",
    "plain between": "h = Softmax<axis=1>(g) z = Conv(h, S)",
    "channels last": "h = Transpose<perm=[0,2,3,1]>(g) i = Softmax(h) z = Transpose<perm=[0,3,1,2]>(i)",
}


def network(between):
    shapes = {"A": (20, 3, 3, 3), "D": (20, 1, 3, 3), "M": (20, 20, 1, 1), "S": (20, 20, 1, 1), "H": (6, 20, 1, 1)}
    shapes |= {"U": (32, 20, 1, 1), "G": (32, 16, 1, 1), "J": (20, 64, 1, 1)}
    weights = {name: weight(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    text = NETWORK.replace("BETWEEN", BETWEEN[between])
    return spell(text, **weights, bias=normal(20), zero=0.0, six=6.0, twice=[1.0, 1.0, 2.0, 2.0])


def kernel_shapes(model):
    return sorted(tuple(node.inputs[1].shape) for node in model.graph if node.op_type == "Conv")


@pytest.mark.parametrize("between", BETWEEN)
def test_channels_in_blocks_become_plain_without_their_filling(between, tmp_path):
    result = standard(optimized(network(between), tmp_path))
    assert kernel_shapes(result) == kernel_shapes(prepared(network(between)))
    assert not {"Pad", "Slice", "Reshape"} & set(operators(result))


@pytest.mark.parametrize("level", [LEVELS.ORT_ENABLE_EXTENDED, LEVELS.ORT_ENABLE_ALL], ids=["extended", "all"])
def test_an_optimized_network_gets_the_kernels_of_its_plain_form(level, tmp_path):
    data = samples(8, x=(1, 3, 8, 8))
    plain = quantized(network("silu"), data, close=0.05)
    saved = quantized(optimized(network("silu"), tmp_path, level), data, close=0.05)
    del plain.kernels["Reshape"]  # of the narrow head's steps: only the saved model states that its image is small
    assert saved.kernels == plain.kernels and not saved.float_products
