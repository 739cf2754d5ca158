"""Grids of tensors in one buffer."""

import numpy as np
import pytest

import optrace
from optrace import Descriptor, TensorSet, UsageError
from support import record


def members():
    return [Descriptor("float32", (2, 3)), Descriptor("int8", (3,)), Descriptor("float16", (4,)), Descriptor("int64")]


def test_a_tensor_set_packs_its_members_unpadded():
    tensors = TensorSet(members(), grid=(2, 2))
    assert [tensors.offset(i, j) for i in (0, 1) for j in (0, 1)] == [0, 24, 27, 35]
    assert tensors.nbytes == 43
    tensors[0, 1][:] = [1, 2, 3]
    assert tensors.buffer[24:27].tolist() == [1, 2, 3]
    with pytest.raises(IndexError):
        tensors.view(2, 0)
    with pytest.raises(UsageError, match="43 contiguous bytes"):
        TensorSet(members(), buffer=np.zeros(42, np.uint8))


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("mode", [1, 2])
def test_a_tensor_set_is_an_argument(framework, mode):
    module = pytest.importorskip(framework)

    def double(weights):
        weights[2][...] *= 2
        return weights[0] + 1

    tensors = TensorSet(members(), buffer=module.zeros(43, dtype=module.uint8))
    tensors[2][:] = 3
    case = record(double, tensors, mode=mode)
    assert optrace.check(case, double, ref=double)
    # A mode 1 case does not show whether the update is the op's job, or whether the reference used a workspace.
    assert optrace.check(case, lambda weights: weights[0] + 1, ref=double).status == ("fail" if mode == 2 else "ran")

    def spoils_a_member(weights):
        weights[1][...] = 9
        return double(weights)

    assert optrace.check(case, spoils_a_member, ref=double).status == "fail"
