"""A seeded share of ONNX's own test cases. `benchmarks/onnx_cases.py` runs them all."""

import random

import pytest

from benchmarks.onnx_cases import NOT_RUN, RIGHT, VARIANTS, cases, outcome

SHARE = 25  # cases of each variant that the runtime runs
# Their answers jump when an input is rounded, or the runtime finds no finite answer to calibrate on.
UNSTEADY = ("round", "tree_ensemble", "edge_cases")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_share_of_the_cases_ends_right(variant):
    steady = [case for case in cases() if not any(word in case.name for word in UNSTEADY)]
    random.Random(0).shuffle(steady)
    ends = {}
    for case in filter(None, map(VARIANTS[variant], steady)):
        end = outcome(case)
        if end[0] != NOT_RUN:
            ends[case.name] = end
        if len(ends) == SHARE:
            break
    assert ends == dict.fromkeys(ends, (RIGHT, ""))
    assert len(ends) == SHARE


def test_attention_with_constant_values():
    [case] = [case for case in cases() if case.name == "test_attention_3d"]
    assert outcome(VARIANTS["between two layers"](case)) == (RIGHT, "")
