"""A decoder whose attention is written out ends with three operators a layer for it, and answers as its source does."""

from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantkit
from quantkit.backends.onnx.lower.attention import Form, lower_attention
from quantkit.backends.onnx.lower.opset import Origin, lower_opset
from quantkit.backends.onnx.prepare.passes import prepare
from quantkit.backends.onnx.runtimes.artifact import OnnxArtifact
from tests.onnx.decoders import PLACES, WIDTH, call, decoder
from tests.onnx.spelled import counts, load, normal, operators, prepared, run

KINDS = {
    "grouped": {},
    "one key head": {"key_heads": 1, "angles": "counted"},
    "partly turned": {"key_heads": 4, "turned": 4, "angles": "looked up", "mask": "lowest"},
    "biased by head": {"key_heads": 4, "turned": 0, "mask": "by head"},
    "grouped and biased": {"mask": "by head"},
}
CALLS = (call(2, 3, 0, pads=(1, 0)), call(2, 2, 3, pads=(0, 1)))


def opened(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@cache
def fused(kind):
    return prepare(load(decoder(**KINDS[kind])).model, contrib_ops=True)


@cache
def sessions(kind):
    """The source, and then each form of the result."""
    source = decoder(**KINDS[kind])
    protos = [source]
    for form in Form:
        model = lower_attention(fused(kind), form)
        lower_opset(model, Origin.of(load(source).model, fused(kind)), contrib_ops=True)
        assert "If" not in operators(model)
        protos.append(OnnxArtifact(model).native())
        onnx.checker.check_model(protos[-1])
    return list(map(opened, protos))


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_keeps_no_small_operators(kind):
    found = operators(fused(kind))
    rotations = ["RotaryEmbedding"] * 2 if KINDS[kind].get("turned", WIDTH) else []
    assert found[found.index("Attention") + 3 :] == [
        *("LayerNormalization", "MatMul", "MatMul", "MatMul"),
        *rotations,
        *("Attention", "MatMul", "Add"),
    ]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(0, 6)),
    pads=st.tuples(st.integers(0, 4), st.integers(0, 2)),
    first_position=st.sampled_from([0, 7, PLACES - 12]),
    seed=st.integers(0, 99),
)
def test_each_form_answers_as_the_source_does(kind, sizes, pads, first_position, seed):
    key_heads = KINDS[kind].get("key_heads", 2)
    feeds = call(*sizes, key_heads=key_heads, pads=pads, first_position=first_position, seed=seed)
    expected, *others = (session.run(None, feeds) for session in sessions(kind))
    for answers in others:
        for actual, wanted in zip(answers, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-4, strict=True)


def test_a_deep_decoder_is_fused_to_its_last_layer():
    found = counts(prepare(load(decoder(depth=26)).model, contrib_ops=True))
    assert (found["Attention"], found["Softmax"], found["Where"]) == (26, 0, 1)


@pytest.mark.parametrize(("change", "copies"), [(0, 1), (1e-3, 2)])
def test_an_output_layer_with_the_values_of_a_table_is_stored_once(change, copies):
    table = normal(2000, 32)
    head = table.T.copy()
    head[-1, -1] += change
    edit = (
        "x2 = Add(x1, o1)",
        "e = Gather(table, positions) h = Add(o1, e) y = MatMul(h, head) x2 = Slice(y, zero, channels, last)",
    )
    result = prepared(decoder(edit=edit, table=table, head=head, channels=[32]), *CALLS, contrib_ops=True)
    assert [value.const_value.size for value in result.graph.initializers.values()].count(table.size) == copies


def test_one_row_of_positions_serves_a_batch():
    feeds = call(3, 2, 4)
    prepared(decoder(), feeds | {"positions": feeds["positions"][:1]}, contrib_ops=True)


@pytest.mark.parametrize("sizes", [(0, 2, 0), (1, 0, 2)])
def test_an_empty_call_never_reaches_the_kernel_that_would_crash(sizes):
    source, _, with_the_kernel, _ = sessions("biased by head")
    for session in (source, with_the_kernel):
        with pytest.raises(Exception, match="cannot be reshaped"):
            session.run(None, call(*sizes, key_heads=4))


def test_a_source_that_takes_empty_calls_keeps_its_guards():
    source = decoder(by_head=[0, 0, 4, WIDTH])
    result = prepared(source, *CALLS, contrib_ops=True)
    lowered = lower_attention(result, Form.STANDARD)
    assert counts(lowered)["If"] == 2 and "RotaryEmbedding" not in operators(lowered)
    assert run(OnnxArtifact(lowered).native(), call(1, 0, 2))[0].shape == run(source, call(1, 0, 2))[0].shape


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"angles": "looked up", "sines": normal(PLACES, WIDTH)}, id="a table with unlike halves"),
        pytest.param({"edit": ("both = Concat<axis=1>(half,", "m = Neg(half) both = Concat<axis=1>(m,")}, id="angles"),
        pytest.param({"gain": 1 + normal(WIDTH) / 4}, id="a gain for each channel"),
        pytest.param({"middle": [2]}, id="cut elsewhere"),
        pytest.param({"edit": ("Neg(", "Abs(")}, id="not negated"),
    ],
)
def test_what_only_looks_like_a_rotation_stays(options):
    assert "RotaryEmbedding" not in operators(prepared(decoder(**options), *CALLS, contrib_ops=True))


def test_a_cache_that_something_else_reads_stays_outside():
    edit = ("x2 = Add(x1, o1)", "sum = Add(x1, o1) peak = ReduceMax<keepdims=0>(k0_out) x2 = Add(sum, peak)")
    result = prepared(decoder(edit=edit), *CALLS, contrib_ops=True)
    assert [len(node.outputs) for node in result.graph if node.op_type == "Attention"] == [1, 3]


def test_caches_whose_lengths_have_other_names_may_differ():
    feeds = call(1, 1, 5)
    feeds |= {name: feeds[name][:, :, :2] for name in ("k1_in", "v1_in")}
    source = decoder()
    for port in (*source.graph.input[-2:], *source.graph.output[-2:]):
        port.type.tensor_type.shape.dim[2].dim_param += "_short"
    prepared(source, feeds, contrib_ops=True)


@pytest.mark.parametrize(
    ("options", "oldest", "kernels"),
    [
        ({}, "ONNX Runtime 1.24", {"Attention", "RotaryEmbedding"}),
        ({"runtime_version": "1.23"}, "ONNX Runtime 1.17", {"Softmax", "RotaryEmbedding"}),
        ({"target": "onnx"}, "ONNX Runtime 1.17", {"Softmax"}),
    ],
)
def test_a_result_has_the_kernels_of_its_runtime(options, oldest, kernels):
    source, data = decoder(), [call(2, 3, 2, pads=(1, 0), seed=seed) for seed in range(4)]
    result = quantkit.quantize(source, data, recipe="dynamic", progress=False, **options)
    assert {node.op_type for node in result.model.graph.node} & {"Attention", "RotaryEmbedding", "Softmax"} == kernels
    assert result.report.oldest_runtime == oldest
    for feeds in CALLS:
        np.testing.assert_allclose(run(result.model, feeds)[0], run(source, feeds)[0], atol=0.2)
