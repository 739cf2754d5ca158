"""What a call does to its arguments is compared too."""

import numpy as np
import pytest

import optrace
from optrace import Arg, check
from replay_support import X, into
from support import record


def test_a_wrong_in_place_kernel_that_returns_none():
    def scale(x):
        x *= 2

    case = record(scale, X.copy())
    assert check(case, scale)
    assert check(case, lambda x: None).status == "fail"
    assert check(case, lambda x: x.__imul__(3) is None or None).status == "fail"


def test_an_accumulator_and_an_output_that_aliases_an_input():
    @optrace.op(args={"total": Arg(role="inout")})
    def accumulate(x, total):
        total += x

    assert check(record(accumulate, X, X.copy()), accumulate)
    x = X.copy()
    assert check(record(into, x, x), into)
    assert check(record(into, x[:4], x[2:6]), into)


@pytest.mark.parametrize("role", ["out", "inout"])
def test_an_input_that_lies_between_an_outputs_elements_is_still_checked(role):
    @optrace.op(args={"even": Arg(role=role)})
    def double(odd, even):
        even[...] = odd * 2

    def clobbers(odd, even):
        double(odd, even)
        odd[-1] = 99

    x = X.flatten()
    case = record(double, x[1::2], x[::2])
    assert check(case, double)
    assert check(case, clobbers).status == check(case, clobbers, ref=double).status == "fail"


def test_an_input_that_changes_when_it_should_not():
    def clobbers(x):
        result = x + 1
        x[0, 0] = 0
        return result

    assert "the input x changed" in check(record(lambda x: x + 1, X), clobbers).reason


class Cache:
    def __init__(self):
        self.keys = np.ones(2)

    def update(self, key, seen):
        self.keys = np.concatenate([self.keys, key])
        seen.append(key * 2)
        return key


def test_tensors_that_a_call_stores_in_its_arguments_are_compared():
    def forgets(self, key, seen):
        seen.append(key * 2)
        return key

    def stores_the_wrong_values(self, key, seen):
        Cache.update(self, key, seen)
        seen[-1] += 1
        return key

    case = record(Cache.update, Cache(), np.arange(3.0), [])
    for options in ({}, {"ref": Cache.update}):
        assert check(case, Cache.update, **options)
        assert "self.keys was not set" in check(case, forgets, **options).reason
        assert check(case, stores_the_wrong_values, **options).reason.startswith("seen[0]: 3 of 3")


@pytest.mark.parametrize("reference", [False, True])
def test_an_input_that_overlaps_scratch_is_checked_outside_the_overlap(reference):
    @optrace.op(args={"work": Arg(role="scratch")})
    def total(x, work):
        result = x.sum(keepdims=True)
        work[:] = 1
        return result

    def writing_at(position):
        def kernel(x, work):
            result = x.sum(keepdims=True)
            x[position] = 7
            return result

        return kernel

    memory = X.flatten()
    case = record(total, memory[:100], memory[90:120])
    options = {"ref": total} if reference else {}
    assert check(case, writing_at(95), **options)
    assert check(case, writing_at(5), **options).status == "fail"


def test_a_stored_tensor_of_a_narrower_dtype_fails():
    def narrows(self, key, seen):
        Cache.update(self, key, seen)
        self.keys = self.keys.astype(np.float16)
        return key

    for mode in (1, 2):
        case = record(Cache.update, Cache(), np.arange(3.0) / 7, [], mode=mode)
        assert "self.keys is float16" in check(case, narrows, ref=Cache.update).reason
