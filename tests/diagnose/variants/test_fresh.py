"""Fresh values differ from the real ones, and keep the properties on which an op may rely."""

import ml_dtypes
import numpy as np
import pytest

from optrace.diagnose.variants.fresh import FreshValues

NORMAL = np.random.default_rng(0).normal(size=(40, 40))


def draw(values, beside_floats=True, seed=1):
    inputs = {"x": values, "other": NORMAL} if beside_floats else {"x": values}
    drawn = FreshValues(inputs).draw("x", seed)
    assert (drawn.shape, drawn.dtype) == (values.shape, values.dtype)
    return drawn


@pytest.mark.parametrize("dtype", ["f8", "f4", ">f4", "f2", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_floats_keep_their_zeros_signs_and_equal_elements(dtype):
    real = np.tile(np.where(abs(NORMAL) < 0.5, 0, NORMAL), 2).astype(dtype)
    fresh = draw(real).astype(complex).real
    wide = real.astype(complex).real
    assert (np.sign(fresh) == np.sign(wide)).all() and (abs(fresh) <= abs(wide)).all()
    assert (fresh[:, :40] == fresh[:, 40:]).all()
    assert (fresh.argmax(axis=1) != wide.argmax(axis=1)).any()
    assert (draw(real) == draw(real)).all() and (draw(real) != draw(real, seed=2)).any()


def test_floats_of_one_sign_stay_in_their_range():
    real = 1 + abs(NORMAL)
    assert real.min() <= draw(real).min() and draw(real).max() < real.max()


def test_a_positive_definite_matrix_stays_so():
    real = NORMAL @ NORMAL.T
    assert np.linalg.eigvalsh(draw(real)).min() > 0 and (draw(real) != real).all()


def test_probabilities_still_sum_to_one():
    real = np.exp(NORMAL) / np.exp(NORMAL).sum(axis=1, keepdims=True)
    assert np.allclose(draw(real).sum(axis=1), 1) and (draw(real) != real).any()


def test_sorted_floats_stay_sorted():
    real = np.sort(NORMAL.ravel())
    assert (np.diff(draw(real)) > 0).all() and (draw(real) != real).all()


@pytest.mark.parametrize("beside_floats", [True, False])
@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_indices_stay_distinct_and_in_range(beside_floats, dtype):
    real = np.array([9, 3, -1, 100, 4, 50, 7, 21], dtype)
    fresh = draw(real, beside_floats)
    assert len(set(fresh)) == len(real) and (fresh != real).any()
    assert all(index == -1 or 3 <= index <= 100 for index in fresh)
    assert (set(fresh) == set(real)) == beside_floats


@pytest.mark.parametrize("beside_floats", [True, False])
def test_offsets_give_the_same_lengths_in_another_order(beside_floats):
    real = np.array([2, 2, 5, 6, 16, 20, 40], np.uint16)
    fresh = draw(real, beside_floats)
    assert (fresh[0], sorted(np.diff(fresh))) == (2, sorted(np.diff(real))) and (fresh != real).any()


@pytest.mark.parametrize(
    "mask", [NORMAL > 0, np.tri(40, dtype="f4"), np.tri(40, dtype="i4"), np.where(NORMAL > 0, 0, -np.inf)]
)
def test_a_mask_changes_only_if_no_float_does(mask):
    assert (draw(mask) == mask).all()
    alone = draw(mask, beside_floats=False)
    assert (np.sort(alone, axis=None) == np.sort(mask, axis=None)).all() and (alone != mask).any()


@pytest.mark.parametrize(
    "real", [np.zeros(9), np.ones((3, 3), "f2"), np.array(2.0), np.array(1.0), np.arange(99), np.ones(99, bool)]
)
def test_a_lone_input_changes_even_if_it_is_regular(real):
    assert (draw(real, beside_floats=False) != real).any()


def test_a_broadcast_input_takes_no_more_memory():
    assert draw(np.broadcast_to(NORMAL[0], (10**9, 40))).strides[0] == 0
