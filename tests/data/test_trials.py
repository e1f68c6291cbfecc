"""Readings that only the float model can settle."""

import numpy as np
import onnx
import pytest

import quantkit
from quantkit.backends.formats import identify, open_backend
from quantkit.calibration.padding import padding_marks, real_tokens
from quantkit.data.options import Described
from quantkit.data.spool import open_spool
from quantkit.errors import DataError
from quantkit.targets.catalog import TARGETS
from tests.data.spooling import write_tokenizer

X = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)
RUNNING_SUM = "axis = Constant <value_int = 0> () y = CumSum(x, axis)"
# Each sums the ids that its mask leaves.
KEEPS = {
    "one is real": ("kept = Mul(values, mask)", [1, 1, 1, 0, 0]),
    "one is padded": ("gone = Mul(values, mask) kept = Sub(values, gone)", [0, 0, 0, 1, 1]),
    "additive": ("share = Exp(mask) kept = Mul(values, share)", [0, 0, 0, -10000, -10000]),
}


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')


def backend_of(text):
    return open_backend(identify(parse(text)), TARGETS["onnxruntime"])


def samples(backend, dataset, **flags):
    with open_spool(Described(dataset, flags), backend.signatures, progress=False, model=backend.original) as spool:
        return list(spool)


def shapes(backend, dataset):
    return [sample.feeds["x"].shape for sample in samples(backend, dataset)]


def masked(body, name="mask"):
    return backend_of(
        f"(int64[1,5] ids, float[1,5] {name}) => (float[1,1] y) "
        f"{{ values = Cast <to = 1> (ids) {body.replace('mask', name)} y = ReduceSum(kept) }}"
    )


def test_a_stack_is_split_only_where_rows_do_not_act_on_each_other():
    assert shapes(backend_of("(float[N,4] x) => (float[N,4] y) { y = Relu(x) }"), X) == [(1, 4)] * 12
    in_time = backend_of(f"(float[N,4] x) => (float[N,4] y) {{ {RUNNING_SUM} }}")
    with pytest.raises(DataError, match="one sequence, as steps in time, or separate samples"):
        samples(in_time, X)
    assert shapes(in_time, X[None]) == [(12, 4)]


def test_a_loaders_sequences_stay_whole():
    class Loader(list):
        batch_sampler = object()

    in_time = backend_of(f"(float[N,4] x) => (float[N,4] y) {{ {RUNNING_SUM} }}")
    assert shapes(in_time, Loader([X[:3], X[3:8], X[8:]])) == [(3, 4), (5, 4), (4, 4)]


def test_rows_are_joined_only_along_a_batch_axis():
    assert shapes(backend_of("(float[6,4] x) => (float[6,4] y) { y = Relu(x) }"), X) == [(6, 4)] * 2
    in_time = backend_of(f"(float[6,4] x) => (float[6,4] y) {{ {RUNNING_SUM} }}")
    with pytest.raises(DataError, match="first axis of 6 is no batch"):
        samples(in_time, np.split(X, 3))
    assert shapes(in_time, X.reshape(2, 6, 4)) == [(6, 4)] * 2


@pytest.mark.parametrize(("axis", "shape"), [(0, (12, 1, 4)), (1, (1, 12, 4))])
def test_a_missing_batch_axis_goes_where_time_is_not(axis, shape):
    body = RUNNING_SUM.replace("0", str(axis))
    assert shapes(backend_of(f"(float[A,B,4] x) => (float[A,B,4] y) {{ {body} }}"), [X]) == [shape]


@pytest.mark.parametrize("kind", KEEPS)
@pytest.mark.parametrize("name", ["mask", "attention_mask"])
def test_a_mask_is_filled_as_the_model_reads_it(tmp_path, kind, name):
    body, expected = KEEPS[kind]
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json", ["good"])
    (sample,) = samples(masked(body, name), ["good"], tokenizer=tokenizer)
    assert sample.feeds[name].tolist() == [expected]


def test_a_mask_that_no_trial_explains_is_an_error(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json", ["good"])
    with pytest.raises(DataError, match=r"1 for a real position.*or for a padded one"):
        samples(masked("kept = Add(values, mask)"), ["good"], tokenizer=tokenizer)


@pytest.mark.parametrize("kind", ["one is real", "one is padded"])
def test_calibration_keeps_the_real_tokens(kind):
    body, mask = KEEPS[kind]
    backend = masked(body)
    given = samples(backend, [{"ids": [5, 6, 7, 3, 3], "mask": mask}])
    assert real_tokens(given[0], padding_marks(backend, given)).tolist() == [[True] * 3 + [False] * 2]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_spoils_the_output_names_its_input_and_sample(bad):
    data = X.copy()
    data[3, 1] = bad
    for dataset in (data, list(data)):
        with pytest.raises(DataError, match="'x' of sample 3"):
            samples(backend_of("(float[N,4] x) => (float[N,4] y) { y = Neg(x) }"), dataset)


def test_gaps_that_the_model_fills_are_good_data():
    import onnxruntime

    random = np.random.default_rng(0)
    model = parse("""(float[N,2] a, float[N,2] b) => (float[N,64] y) {
        x = Concat <axis = 1> (a, b) gap = IsNaN(x) mean = Constant <value_float = 0.5> ()
        filled = Where(gap, mean, x) y = MatMul(filled, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(size=(4, 64)).astype("f"), "w"))
    data = np.where(random.random((64, 4)) < 0.3, np.nan, random.random((64, 4))).astype("f")
    feeds = {"a": data[:, :2], "b": data[:, 2:]}
    result = quantkit.quantize(model, feeds, recipe="minmax", progress=False)
    sessions = (onnxruntime.InferenceSession(each.SerializeToString()) for each in (model, result.model))
    wanted, got = (session.run(None, feeds)[0] for session in sessions)
    np.testing.assert_allclose(got, wanted, atol=0.03 * np.ptp(wanted))
