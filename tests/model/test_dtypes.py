"""Every dtype of ml_dtypes, and PyTorch's packed float, is captured and replays."""

import ml_dtypes
import numpy as np
import pytest

import optrace
from optrace.model.dtypes import DTYPES
from support import record

NAMES = [name for name in ml_dtypes.__all__ if name in np.sctypeDict]


@pytest.mark.parametrize("name", NAMES)
def test_a_dtype_of_ml_dtypes_replays(name):
    case = record(lambda x: x[::-1].copy(), np.array([0, 1, 1, 1]).astype(getattr(ml_dtypes, name)))
    assert optrace.check(case, lambda x: x[::-1].copy()).status == "pass"
    assert optrace.check(case, lambda x: x.copy()).status == "fail"


@pytest.mark.parametrize("name", [name for name in NAMES if "int" not in name])
def test_the_limits_of_a_float_are_those_of_ml_dtypes(name):
    limits = ml_dtypes.finfo(getattr(ml_dtypes, name))
    dtype = DTYPES[name]
    expected = [float(limit) for limit in (limits.eps, limits.smallest_normal, limits.max)]
    assert [dtype.eps, dtype.smallest_normal, dtype.max] == expected


def test_pytorchs_packed_float4_replays():
    torch = pytest.importorskip("torch")

    def reverse(x):
        return x.view(torch.uint8).flip(0).view(torch.float4_e2m1fn_x2)

    case = record(reverse, torch.arange(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    assert optrace.check(case, reverse).status == "pass"
    assert optrace.check(case, lambda x: x).status == "fail"
