"""The family `sizes` finds faults at other sizes, and says at which."""

import numpy as np

import optrace
from stress_support import calls_made, normal, stress


def matmul(a, b):
    return a @ b


def row_sums(x):
    return x.sum(-1)


def test_a_dropped_tail_is_reduced_to_the_first_size_that_fails():
    def kernel(a, b):
        return a[:, :256] @ b[:256]

    verdict = stress(matmul, kernel, normal(8, 64), normal(64, 16), only="sizes", output="faults")
    assert verdict.status == "fail"
    assert "a.shape[1] = 257; 256 passes" in verdict.reason
    (case,) = optrace.load("faults")
    assert [tensor.shape for tensor in case.record.tensors.values()] == [(1, 257), (257, 1)]
    assert optrace.check(case, kernel).status == "fail"
    assert optrace.check(case, matmul)


def test_a_size_is_named_after_the_argument_that_repeats_it():
    def total(x, k):
        return x.sum()

    verdict = stress(total, lambda x, k: x[: min(k, 256)].sum(), normal(64), 64, only="sizes")
    assert "k = 257; 256 passes" in verdict.reason


def test_an_index_of_16_bits_is_found():
    def kernel(x):
        return x.ravel()[np.arange(x.size).astype(np.uint16)].reshape(x.shape).sum(-1)

    assert stress(row_sums, kernel, normal(8, 16), only="sizes").status == "fail"


def test_a_wrong_result_for_an_empty_input_is_found():
    def kernel(x):
        return x.sum(-1) if x.shape[1] else np.ones(len(x), x.dtype)

    assert "x.shape[1] = 0" in stress(row_sums, kernel, normal(8, 16), only="sizes").reason


def test_a_kernel_that_takes_only_multiples_is_tried_at_other_multiples():
    def kernel(x):
        assert x.shape[1] % 16 == 0
        return x[:, : x.shape[1] // 32 * 32].sum(-1)

    assert "x.shape[1] = 16" in stress(row_sums, kernel, normal(8, 64), only="sizes").reason


def test_a_batch_of_one_is_made_larger():
    def kernel(x):
        return np.repeat(x[:1].sum(-1), len(x))

    assert stress(row_sums, kernel, normal(1, 16), only="sizes").status == "fail"


def test_equal_lengths_move_apart_in_the_one_direction_that_the_reference_reads():
    def causal_sums(queries, keys):
        if len(queries) > len(keys):
            raise ValueError("each query needs a key")
        return queries * np.cumsum(keys)[len(keys) - len(queries) :]

    def kernel(queries, keys):
        return queries * np.cumsum(keys)[: len(queries)]

    assert stress(causal_sums, kernel, normal(16), normal(16, seed=1), only="sizes").status == "fail"


def test_a_tensor_that_the_reference_only_lets_be_too_long_is_not_made_so():
    def add(a, b):
        return a + b[: len(a)]

    assert stress(add, lambda a, b: np.resize(a, len(b)) + b, normal(16), normal(16, seed=1), only="sizes")


def test_sizes_that_are_equal_by_chance_move_apart_and_tied_ones_do_not():
    calls = calls_made(matmul, normal(16, 16), normal(16, 16, seed=1), only="sizes")
    assert all(a.shape[1] == b.shape[0] for a, b in calls)
    assert any(len({*a.shape, *b.shape}) == 3 for a, b in calls)
    assert {0, 1, 17, 255, 256, 257, 65537} <= {a.shape[0] for a, _ in calls}
