"""Faults in a bfloat16 port that are smaller than its rounding."""

import math

import ml_dtypes
import numpy as np
import pytest

import optrace
from pairing_support import diff, first_cause, record_taps

RANDOM = np.random.default_rng(2)
HIDDEN = RANDOM.normal(-1.5, 1, (16, 1024)).astype(np.float32)
EMBEDDED = (RANDOM.standard_normal((64, 256)) * RANDOM.uniform(0.025, 0.06, (64, 1))).astype(np.float32)


def rounded(x):
    return np.asarray(x).astype(ml_dtypes.bfloat16).astype(np.float32)


def exact_gelu(x, round_each=np.asarray):
    return x * round_each(1 + round_each(np.vectorize(math.erf)(round_each(x / round_each(math.sqrt(2)))))) / 2


def tanh_gelu(x, round_each=np.asarray):
    inner = round_each(round_each(math.sqrt(2 / math.pi)) * round_each(x + round_each(0.044715 * x**3)))
    return x * round_each(1 + round_each(np.tanh(inner))) / 2


def normalise(x, eps, round_each=np.asarray):
    variance = round_each(np.square(x).sum(-1, keepdims=True) / x.shape[-1])
    return x * round_each(1 / round_each(np.sqrt(round_each(variance + eps))))


def record_gelus(original, ported):
    record_taps("a", activation=original.astype(np.float32))
    record_taps("b", hidden=ported.astype(ml_dtypes.bfloat16))


def record_norms(ported):
    with optrace.capture(2, dir="a"):
        optrace.op("rms_norm")(lambda x: normalise(x, 1e-6))(EMBEDDED)
    record_taps("b", unit=ported.T.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(("original", "ported"), [(exact_gelu, tanh_gelu), (tanh_gelu, exact_gelu)])
def test_the_other_form_of_gelu(original, ported):
    record_gelus(original(HIDDEN), ported(rounded(HIDDEN)))
    assert first_cause() == "activation"
    assert "Another form of an activation" in diff(status=1)


@pytest.mark.parametrize("round_each", [np.asarray, rounded], ids=["rounded once", "rounded at every step"])
@pytest.mark.parametrize("gelu", [exact_gelu, tanh_gelu])
def test_the_same_form_of_gelu(gelu, round_each):
    record_gelus(gelu(HIDDEN), gelu(rounded(HIDDEN), round_each))
    diff(status=0)
    diff(status=0, folders="ba")


def test_a_wrong_eps():
    record_norms(normalise(rounded(EMBEDDED), 1.1e-5))
    assert "An eps that is about 1e-05 larger in B" in diff(status=1)


@pytest.mark.parametrize("factor", [1, 0.997], ids=["alone", "with a rounded constant"])
def test_the_right_eps_and_what_rounding_can_hide(factor):
    record_norms(normalise(rounded(EMBEDDED), 1e-6, rounded) * factor)
    assert "bfloat16 can hide a fault that changes a tensor by less than 1.6%" in diff(status=0)


def test_float32_needs_no_advice():
    record_taps("a", activation=exact_gelu(HIDDEN))
    record_taps("b", hidden=exact_gelu(HIDDEN).astype(np.float32))
    assert "can hide" not in diff(status=0)
