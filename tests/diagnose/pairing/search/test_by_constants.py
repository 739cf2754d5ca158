"""Taps of masks and constants, which the search by values passes over."""

import ml_dtypes
import numpy as np
import pytest

import optrace
from pairing_support import RANDOM, diff, first_cause, record_taps, run_network, spoil, table, tap_as_original

CAUSAL = np.tri(6, dtype=bool)
ADDITIVE = np.where(CAUSAL, 0, -np.inf).astype(np.float32)
RESULT = RANDOM.standard_normal((6, 32), np.float32)

EQUAL = {
    "booleans": (CAUSAL, CAUSAL),
    "integers": (CAUSAL, CAUSAL.astype(np.int64)),
    "additive": (ADDITIVE, ADDITIVE),
    "other mask values": (ADDITIVE, np.where(CAUSAL, 0, -1e9).astype(ml_dtypes.bfloat16)),
    "true counts": (ADDITIVE, CAUSAL),
    "true is masked": (ADDITIVE, ~CAUSAL),
    "broadcast": (np.tile(ADDITIVE, (2, 4, 1, 1)), CAUSAL),
    "nothing masked": (np.zeros((1, 1, 6), np.float32), np.ones(6, bool)),
    "zeros": (np.zeros((6, 32)), np.zeros((6, 32), np.float32)),
    "rounded constant": (np.full(32, 0.1), np.full(32, 0.1, np.float32)),
    "one flag": (np.array(True), np.array(True)),
}
UNEQUAL = {
    "one more diagonal": (ADDITIVE, np.tri(6, k=1, dtype=bool)),
    "inverted": (CAUSAL, ~CAUSAL),
    "nothing masked": (ADDITIVE, np.zeros((6, 6), np.float32)),
    "other constant": (np.full(32, 0.125), np.full(32, 0.25)),
}


@pytest.mark.parametrize("name", ["mask", "other_name"])
@pytest.mark.parametrize("form", EQUAL)
def test_equal_constants_agree(form, name):
    record_taps("a", mask=EQUAL[form][0], result=RESULT)
    record_taps("b", output=RESULT, **{name: EQUAL[form][1]})
    assert [row["b"]["tensor"] for row in table(status=0)] == [name, "output"]


@pytest.mark.parametrize("name", ["mask", "other_name"])
@pytest.mark.parametrize("form", UNEQUAL)
def test_a_wrong_constant_is_the_cause(form, name):
    record_taps("a", mask=UNEQUAL[form][0], result=RESULT)
    record_taps("b", **{name: UNEQUAL[form][1]}, output=RESULT)
    assert first_cause() == "mask"


def test_a_mask_of_the_same_name_must_not_be_transposed():
    record_taps("a", mask=CAUSAL, result=RESULT)
    record_taps("b", mask=CAUSAL.T, result=RESULT)
    diff(status=1)


def test_a_tap_pairs_with_an_argument_of_the_original_and_its_padding_is_extra():
    with optrace.capture(2, dir="a"):
        optrace.op("attend")(lambda mask: RESULT)(ADDITIVE[None, None])
    record_taps("b", visible=CAUSAL, output=RESULT)
    diff(status=0)
    record_taps("padded", visible=np.pad(CAUSAL, (0, 2)), output=RESULT)
    diff(status=2, folders=["a", "padded"])
    diff("--ignore-extra", "B", status=0, folders=["a", "padded"])
    record_taps("wrong", visible=np.tri(6, k=1, dtype=bool), output=RESULT)
    assert "Taps of B with no partner: visible" in diff(status=2, folders=["a", "wrong"])


def test_a_mask_in_every_layer_does_not_move_the_cause():
    def tap_with_mask(layer, name, value):
        optrace.tap(f"block{layer}_mask", ADDITIVE)
        optrace.tap(f"block{layer}_{name}", value)

    with optrace.capture(2, dir="a"):
        optrace.tap("mask", CAUSAL)
        run_network(tap_as_original)
    with optrace.capture(2, dir="b"):
        run_network(tap_with_mask, spoil(2, "k", lambda k: RANDOM.standard_normal(k.shape, np.float32)))
    assert first_cause() == "layers.2.k"


def test_equal_masks_at_the_end_do_not_stand_for_the_results():
    for folder, result in (("a", RESULT), ("b", RANDOM.standard_normal((5, 7)))):
        with optrace.capture(2, dir=folder):
            optrace.op(f"model_{folder}")(lambda result=result: result)()
            optrace.tap(f"mask_{folder}", CAUSAL)
    assert "The last result of B has no partner" in diff(status=2)


def test_fingerprints_of_masks_pair():
    for folder in "ab":
        with optrace.capture(1, dir=folder, stats=True):
            for name, value in (("flags", CAUSAL), ("bias", ADDITIVE), ("result", RESULT)):
                optrace.tap(f"{name}_{folder}", value)
    assert len(table(status=0)) == 3
