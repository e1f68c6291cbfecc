import os
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.blas import add_cross, add_gram, factor_upper, solve_rows
from quantkit.calibration.moments import symmetric
from quantkit.threads import cores, for_each, in_background, in_order, lanes_for, limit_on_threads, sharing_cores

PATIENCE = 60  # seconds, which only a fault would wait for


def test_results_keep_their_order_when_a_later_item_ends_first():
    second_is_done = threading.Event()

    def work(item):
        if item == 0:
            assert second_is_done.wait(PATIENCE)
        second_is_done.set()
        return item * item

    assert list(in_order(work, range(7), 2)) == [item * item for item in range(7)]


@pytest.mark.parametrize("lanes", [1, 3])
def test_only_a_few_items_are_taken_ahead_and_closing_leaves_no_thread(lanes):
    items = iter(range(100))
    results = in_order(str, items, lanes)
    assert next(results) == "0"
    results.close()
    assert next(items) <= lanes + 1
    assert not [thread for thread in threading.enumerate() if thread.name == "quantkit"]


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_failure_reaches_the_caller_after_the_results_before_it(lanes):
    results = in_order(lambda item: 6 // (3 - item), range(9), lanes)
    assert [next(results) for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(results)
    with pytest.raises(IndexError):
        for_each([0, 1].__getitem__, range(9), lanes)


def test_an_interrupt_waits_for_the_work_that_is_under_way():
    ended = []

    def work(item):
        time.sleep(0.05)  # so that the caller is waiting by now
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        ended.append(item)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(in_order(work, [0], 2))
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert ended == [0]


@pytest.mark.parametrize("count", [0, 1, 50])
def test_each_item_is_worked_on_once(count):
    done = []
    for_each(done.append, range(count), 3)
    assert sorted(done) == list(range(count))


def test_lanes_follow_the_allowed_cores_and_the_memory(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert [lanes_for(size) for size in (1e3, 1e7, 1.5e8, 1e9)] == [1, 4, 2, 1]
    assert limit_on_threads() is None
    with sharing_cores(4):
        assert (cores(), limit_on_threads(), lanes_for(1e7)) == (2, 2, 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    assert (limit_on_threads(), lanes_for(1e7)) == (1, 1)


@pytest.mark.parametrize("lanes", [1, 2])
def test_work_in_the_background_runs_in_order_and_its_failure_is_raised(lanes):
    done = []
    with pytest.raises(IndexError), in_background(lanes) as start:
        for item in range(20):
            start(partial(done.append, item))
        start([].pop)
    assert done == list(range(20))


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(0, 40), st.sampled_from([1, 9, 33, 150]), st.sampled_from([2, 40]))
def test_sums_of_products_agree_with_numpy(seed, count, width, height):
    rng = np.random.default_rng(seed)
    rows, errors = (rng.normal(size=(2, size, count)).astype(np.float32).swapaxes(1, 2) for size in (width, height))
    gram, cross = np.ones((2, width, width), np.float32), np.ones((2, height, width), np.float32)
    add_gram(gram, rows)
    add_cross(cross, errors, rows)
    np.testing.assert_allclose(symmetric(np.tril(gram)), 1 + rows.swapaxes(1, 2) @ rows, atol=1e-4)
    np.testing.assert_allclose(cross, 1 + errors.swapaxes(1, 2) @ rows, atol=1e-4)


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 50))
def test_factors_and_solutions_agree_with_numpy_and_an_indefinite_matrix_is_told(seed, size):
    rng = np.random.default_rng(seed)
    root, rows = rng.normal(size=(size, size)), rng.normal(size=(3, size)).astype(np.float32)
    matrix = (root @ root.T + np.eye(size)).astype(np.float32)
    factor, solved = np.triu(matrix), rows.copy()
    assert factor_upper(factor) and solve_rows(matrix.copy(), solved)
    np.testing.assert_allclose(factor, np.linalg.cholesky(matrix).T, atol=1e-3)
    np.testing.assert_allclose(solved @ matrix, rows, atol=1e-3)
    assert not factor_upper(-matrix) and not solve_rows(-matrix, rows)
