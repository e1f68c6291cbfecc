import numpy as np
import pytest

from quantkit.backends.onnx.prepare.passes import prepare
from quantkit.backends.onnx.runtimes.aggregate import observe
from tests.onnx.spelled import load, normal, sample, spell


def observed(model, whole, extremes, **feeds):
    with observe(prepare(load(model).model, contrib_ops=False), whole, extremes) as observer:
        return observer(sample(**feeds))


def span(values):
    return [values.min(), values.max()]


NEGATION = spell("(float[N] x) => (float[N] y) { a = Neg(x) y = Tanh(a) }")


def test_tensors_come_whole_or_as_their_extremes():
    x = normal(100)
    arrays = observed(NEGATION, ["x", "a"], ["a", "y"], x=x)
    np.testing.assert_array_equal(arrays["x"], x)
    np.testing.assert_array_equal(arrays["a"], -x)
    np.testing.assert_allclose(arrays["y"], span(np.tanh(-x)), rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, np.inf, -2], [-1, 2, np.nan]),
        ([np.nan, *range(40)], [-39, 0, np.nan]),
        ([np.inf, -np.inf], [np.nan]),
        ([3e38, 3e38, 1], [-3e38, -1]),
        ([], []),
    ],
)
def test_extremes_are_finite_and_tell_of_what_is_not(values, expected):
    arrays = observed(NEGATION, [], ["a"], x=np.array(values, np.float32))
    np.testing.assert_array_equal(arrays["a"], np.array(expected, np.float32))


def test_nothing_to_observe():
    assert observed(NEGATION, [], [], x=normal(2)) == {}


@pytest.mark.parametrize("passes", [0, 1, 3])
def test_branches_inside_a_loop(passes):
    model = spell(
        """(float[2] x, int64 n) => (float[2] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[2] state) => (bool on, float[2] next) {
            on = Identity(go) late = Greater(i, nought)
            next = If(late) <then_branch = t () => (float[2] tripled) { tripled = Mul(state, three) },
                             else_branch = e () => (float[2] negated) { negated = Neg(state) }>
        }> }""",
        nought=0,
        three=3.0,
    )
    arrays = observed(model, [], ["state", "tripled", "negated"], x=np.float32([1, 2]), n=np.array(passes))
    assert {name: values.tolist() for name, values in arrays.items()} == {
        0: {"state": [], "tripled": [], "negated": []},
        1: {"state": [1, 2], "tripled": [], "negated": [-2, -1]},
        3: {"state": [-6, 2], "tripled": [-18, -3], "negated": [-2, -1]},
    }[passes]


def test_scan():
    model = spell(
        """(float[2] start, float[T,2] x) => (float[2] end, float[2,T] y) {
        end, y = Scan(start, x) <num_scan_inputs=1, scan_output_axes=[1], body = b (float[2] s, float[2] row)
            => (float[2] total, float[2] shown) { total = Add(s, row) shown = Tanh(total) }> }"""
    )
    x = normal(5, 2)
    arrays = observed(model, [], ["total", "row"], start=np.zeros(2, np.float32), x=x)
    np.testing.assert_allclose(arrays["total"], span(x.cumsum(0)), rtol=1e-6)
    np.testing.assert_array_equal(arrays["row"], span(x))
