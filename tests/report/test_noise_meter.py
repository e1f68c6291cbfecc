import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from quantkit.model.fidelity import MAX_DB, NoiseMeter


def sqnr(expected, actual):
    meter = NoiseMeter()
    meter.add({"y": np.asarray(expected)}, {"y": np.asarray(actual)})
    return meter.worst()


def test_an_error_of_a_tenth_is_20_db():
    assert sqnr([1.0, -1.0], [1.1, -1.1]) == pytest.approx(20)


def test_a_shift_of_a_whole_row_is_no_error():
    assert sqnr([[1.0, 3.0], [0.0, 4.0]], [[6.0, 8.0], [-1.0, 3.0]]) == MAX_DB


@pytest.mark.parametrize("shape", [(), (1,), (3, 1), (2, 4)])
def test_scalars_and_constant_rows_keep_their_mean(shape):
    assert sqnr(np.full(shape, 3.0), np.full(shape, 3.3)) == pytest.approx(20)


def test_powers_add_up_over_samples_and_the_worst_output_counts():
    meter = NoiseMeter()
    meter.add({"a": np.array(3.0), "b": np.array(1.0)}, {"a": np.array(3.0), "b": np.array(1.01)})
    meter.add({"a": np.array(4.0)}, {"a": np.array(4.5)})
    assert meter.by_name() == pytest.approx({"a": 20, "b": 40})
    assert meter.worst() == pytest.approx(20)


def test_a_large_output_gives_the_plain_formula():
    random = np.random.default_rng(0)
    expected = random.normal(5, 1, (3, 70, 1000)).astype(np.float32)
    actual = expected + random.normal(0, 0.1, expected.shape).astype(np.float32)
    plain = 10 * math.log10(expected.var(-1).sum() / (expected - actual).var(-1).sum())
    assert sqnr(expected, actual) == pytest.approx(plain, abs=1e-3)


def test_unsigned_outputs_do_not_wrap():
    assert sqnr(np.array([0, 200], np.uint8), np.array([10, 190], np.uint8)) == pytest.approx(20)


def test_strings_and_booleans_count_their_mistakes():
    assert sqnr(np.array(["cat"] * 10, object), np.array(["cat"] * 9 + ["dog"], object)) == pytest.approx(10)
    assert sqnr(np.ones((10, 1), bool), np.arange(10)[:, None] > 0) == pytest.approx(10)


def test_lost_and_added_detections_are_noise():
    boxes = np.tile([1.0, -1.0], (11, 1))
    assert sqnr(boxes[:10], boxes[:9]) == pytest.approx(10)
    assert sqnr(boxes[:10], boxes) == pytest.approx(10)
    assert sqnr(boxes, boxes[:0]) == 0
    assert sqnr(boxes[:0], boxes) == -MAX_DB
    assert sqnr(boxes[:0], boxes[:0]) == MAX_DB


def test_a_missing_output_is_all_noise():
    meter = NoiseMeter()
    meter.add({"y": np.array([1.0, 2.0])}, {})
    assert meter.by_name() == {"y": 0}


def test_masked_logits_are_left_out_but_a_new_nan_ruins_its_row():
    assert sqnr([1.0, -1.0, -np.inf], [1.1, -1.1, -np.inf]) == pytest.approx(20)
    assert sqnr([1.0, -1.0, 0.0], [1.0, -1.0, np.nan]) == 0


any_array = arrays.arrays(
    st.sampled_from([np.float16, np.float32, np.float64, np.int64, np.uint8, np.bool_]),
    arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=300)
@given(any_array, any_array)
def test_any_two_arrays_give_a_finite_figure_and_stay_unchanged(expected, actual):
    before = expected.tobytes(), actual.tobytes()
    assert -MAX_DB <= sqnr(expected, actual) <= MAX_DB
    assert sqnr(expected, expected) == MAX_DB
    assert (expected.tobytes(), actual.tobytes()) == before
