"""The family `repeat` finds what a kernel carries over from one call to the next."""

import itertools

import numpy as np
import pytest

from stress_support import normal, stress


def square(x):
    return x * x


def keyed_by_shape():
    results = {}
    return lambda x: results.setdefault(x.shape, x * x).copy()


def keyed_by_address():
    last = {}

    def kernel(x):
        if last.get("x") is not x:
            last.update(x=x, result=x * x)
        return last["result"].copy()

    return kernel


def with_one_output_buffer():
    buffers = {}
    return lambda x: np.multiply(x, x, out=buffers.setdefault(x.shape, np.empty(x.shape, x.dtype)))


def with_a_counter_of_8_bits():
    calls = itertools.count(1)
    return lambda x: x * x * np.float32(next(calls) % 256 > 0)


def with_the_first_width():
    first = {}
    return lambda x: x * x * (np.arange(x.shape[1]) < first.setdefault("width", x.shape[1]))


@pytest.mark.parametrize(
    ("make_kernel", "need"),
    [
        (keyed_by_shape, "other values"),
        (keyed_by_address, "in the same buffers"),
        (with_one_output_buffer, "a look at its result after a later call"),
        (with_a_counter_of_8_bits, "many repeated calls"),
        (with_the_first_width, "a larger size"),
    ],
)
def test_state_is_found(make_kernel, need):
    verdict = stress(square, make_kernel(), normal(6, 10), only="repeat")
    assert verdict.status == "fail"
    assert need in verdict.reason


@pytest.mark.parametrize("make_kernel", [keyed_by_address, with_one_output_buffer])
def test_stale_and_overwritten_results_need_no_reference(make_kernel):
    assert stress(square, make_kernel(), normal(6, 10), only="repeat", ref=None).status == "fail"


def test_an_honest_table_of_constants_passes():
    def add_positions(x):
        return x + np.arange(x.shape[1], dtype=x.dtype)

    tables = {}

    def kernel(x):
        return x + tables.setdefault(x.shape[1], np.arange(x.shape[1], dtype=x.dtype))

    assert stress(add_positions, kernel, normal(6, 10), only="repeat")


def test_an_op_that_replaces_a_tensor_in_its_argument_is_no_fault():
    def advance(state, x):
        state["total"] = state["total"] + x

    assert stress(advance, advance, {"total": normal(8, 4)}, normal(8, 4), only="repeat").passed
