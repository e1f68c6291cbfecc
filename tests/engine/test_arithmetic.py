import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.model.arithmetic import IntType, QParams, QuantizedWeights
from quantkit.model.pairs import PAIR_BOUND, Pairing
from quantkit.quantizer.weights.gptq import round_gptq
from quantkit.quantizer.weights.qparams import round_nearest, weight_qparams

seeded = settings(max_examples=60)
ends = st.floats(-1e6, 1e6, width=32)
activation_types = st.sampled_from([IntType.I8, IntType.I8_NARROW, IntType.U8, IntType.I16])


@st.composite
def weights(draw):
    shape = draw(st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(1, 150)))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    rows = 10.0 ** rng.uniform(-4, 2, (*shape[:2], 1))
    return ((rng.normal(size=shape) + draw(st.sampled_from([0, 3]))) * rows).astype(np.float32)


def restored(codes, qparams):
    fields = {"scale": qparams.scale, "zero_point": qparams.zero_point, "block_size": qparams.block_size}
    return QuantizedWeights(type=qparams.type, codes=codes, **fields).dequantize()


def correlated_inputs(groups, k, count=2000):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(groups, count, 4)) @ rng.normal(size=(groups, 4, k)) + 0.2 * rng.normal(
        size=(groups, count, k)
    )
    return x.astype(np.float32), (x.swapaxes(1, 2) @ x / count + 0.01 * np.eye(k)).astype(np.float32)


@seeded
@given(ends, ends, activation_types, st.booleans())
def test_qparams_hold_zero_exactly_and_their_range_within_half_a_step(a, b, type, symmetric):
    low, high = sorted((a, b))
    qparams = QParams.spanning(low, high, type, symmetric=symmetric)
    assert 0 < qparams.scale < np.inf
    assert qparams.dequantize(qparams.quantize(np.zeros(1))) == 0
    values = np.linspace(low, high, 101, dtype=np.float32)
    assert np.abs(qparams.dequantize(qparams.quantize(values)) - values).max() <= 0.51 * qparams.scale
    assert not symmetric or qparams.zero_point == type.middle


@seeded
@given(ends, ends)
def test_signed_and_unsigned_qparams_mean_the_same_numbers(a, b):
    signed = QParams.spanning(*sorted((a, b)), IntType.I8)
    unsigned, values = signed.as_type(IntType.U8), np.linspace(-2e6, 2e6, 999)
    assert np.array_equal(signed.quantize(values).astype(int) + 128, unsigned.quantize(values))


def test_ties_round_to_even_and_the_ends_saturate():
    qparams = QParams(type=IntType.U8, scale=1.0, zero_point=10)
    assert qparams.quantize(np.array([0.5, 1.5, 2.5, -np.inf, 1e38])).tolist() == [10, 12, 12, 0, 255]


@seeded
@given(weights(), st.sampled_from([IntType.I8, IntType.I8_NARROW, IntType.U8]), st.booleans(), st.booleans())
def test_nearest_rounding_errs_by_half_a_step_at_most(w, type, symmetric, per_channel):
    qparams = weight_qparams(w, type, symmetric=symmetric, per_channel=per_channel)
    assert (np.abs(restored(round_nearest(w, qparams), qparams) - w) <= 0.501 * qparams.scale).all()
    assert per_channel or np.ptp(qparams.scale) == 0


@seeded
@given(weights(), st.sampled_from([Pairing.EVEN, Pairing.ALL]), st.booleans(), st.booleans())
def test_no_rounding_breaks_the_bound_on_pairs(w, pairing, symmetric, uses_gptq):
    qparams = weight_qparams(w, IntType.I8_NARROW, symmetric=symmetric, pairing=pairing)
    covariance = correlated_inputs(len(w), w.shape[-1], 300)[1]
    codes = (round_gptq(w, qparams, [covariance]) if uses_gptq else round_nearest(w, qparams)).astype(int)
    sums = (codes[..., :-1] + codes[..., 1:])[..., :: 1 if pairing is Pairing.ALL else 2]
    assert np.abs(sums).max(initial=0) <= PAIR_BOUND
    assert np.abs(codes).max() <= 127


def test_bounded_pairs_keep_a_finer_step_than_a_halved_range():
    w = np.random.default_rng(0).normal(size=(1, 64, 576)).astype(np.float32)
    free, bounded = (weight_qparams(w, IntType.I8_NARROW, pairing=pairing) for pairing in (Pairing.NONE, Pairing.EVEN))
    assert 1.1 < (bounded.scale / free.scale).mean() < 1.5


@pytest.mark.parametrize(("type", "block_size"), [(IntType.I8_NARROW, None), (IntType.I4, 32)])
@pytest.mark.parametrize("blocks", [1, 2])
def test_gptq_beats_nearest_on_correlated_inputs(type, block_size, blocks):
    w = np.random.default_rng(0).normal(size=(2, 16, 200)).astype(np.float32)
    x, covariance = correlated_inputs(2, 200)
    qparams, width = weight_qparams(w, type, block_size=block_size), 200 // blocks
    diagonal = [covariance[:, at : at + width, at : at + width] for at in range(0, 200, width)]
    nearest, gptq = (
        np.square(x @ (restored(codes, qparams) - w).swapaxes(1, 2)).mean()
        for codes in (round_nearest(w, qparams), round_gptq(w, qparams, diagonal))
    )
    assert gptq < nearest / 10


@seeded
@given(weights())
def test_uncorrelated_inputs_leave_nothing_to_compensate(w):
    qparams = weight_qparams(w, IntType.I8_NARROW)
    identity = np.broadcast_to(np.eye(w.shape[-1], dtype=np.float32), (len(w), *w.shape[-1:] * 2))
    assert np.array_equal(round_gptq(w, qparams, [identity]), round_nearest(w, qparams))


@seeded
@given(weights(), st.sampled_from([16, 32]), st.booleans())
def test_four_bit_blocks_follow_the_weights(w, block_size, symmetric):
    qparams = weight_qparams(w, IntType.I4, symmetric=symmetric, block_size=block_size)
    codes = round_nearest(w, qparams)
    assert qparams.scale.shape[-1] == -(-w.shape[-1] // block_size)
    assert codes.min() >= -8 and codes.max() <= 7
    assert (np.square(restored(codes, qparams) - w).sum(-1) < 0.03 * np.square(w).sum(-1)).all()


def test_a_row_of_zeros_gets_a_usual_scale():
    w = np.array([[[0, 0], [0.5, -1]]], np.float32)
    assert weight_qparams(w, IntType.I8_NARROW).scale.ravel().tolist() == pytest.approx([1 / 127] * 2)
