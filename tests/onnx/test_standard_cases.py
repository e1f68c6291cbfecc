"""A seeded share of ONNX's own test cases. `benchmarks/onnx_cases.py` runs them all."""

import random

import pytest

from benchmarks.onnx_cases import NOT_RUN, RIGHT, VARIANTS, cases, outcome

SHARE = 20  # cases of each variant that the runtime runs
# Their answers jump when an input is rounded.
UNSTEADY = ("round", "tree_ensemble")
# Refusals that are meant, or documented limits: no finite answer to calibrate on, no float weights, ragged sequences.
REFUSALS = ("holds NaN", "already quantized", "not an array of one shape")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_share_of_the_cases_ends_right(variant):
    steady = [case for case in cases() if not any(word in case.name for word in UNSTEADY)]
    random.Random(0).shuffle(steady)
    ends = {}
    for case in filter(None, map(VARIANTS[variant], steady)):
        end = outcome(case)
        if end[0] != NOT_RUN and not any(reason in end[1] for reason in REFUSALS):
            ends[case.name] = end
        if len(ends) == SHARE:
            break
    assert ends == dict.fromkeys(ends, (RIGHT, ""))
    assert len(ends) == SHARE


@pytest.mark.parametrize("name", ["test_attention_3d", "test_loop16_seq_none", "test_scan_sum"])
def test_cases_with_unusual_constants(name):
    [case] = [case for case in cases() if case.name == name]
    assert outcome(VARIANTS["operands as weights"](case)) == (RIGHT, "")


def test_signed_shifts():
    shifts = [case for case in cases() if case.name.startswith("test_bitshift_") and "_int" in case.name]
    assert {outcome(case) for case in shifts} == {(RIGHT, "")}
