"""Faults in float32 that are far smaller than the usual limits, and correct kernels with as much error."""

import numpy as np
import pytest

from optrace import check
from support import record
from verdict_support import seeded, torch


def sum_by_a_plain_loop(values):
    return torch.from_numpy(np.cumsum(values.numpy(), axis=-1)[..., -1:])


def rms_norm(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def test_a_wrong_eps_fails_though_it_changes_only_the_last_digits():
    case = record(rms_norm, 1.5 * seeded(32, 128))
    verdict = check(case, lambda x: rms_norm(x, eps=1e-5), ref=rms_norm)
    assert verdict.status == "fail"
    assert "times that of plain loops in float32" in verdict.reason


@pytest.mark.parametrize("length", [128, 4096, 32768])
def test_a_norm_may_sum_by_a_plain_loop(length):
    case = record(rms_norm, 1.5 * seeded(8, length) + 1)
    assert check(case, lambda x: x / (sum_by_a_plain_loop(x * x) / length + 1e-6).sqrt(), ref=rms_norm)


def test_a_norm_may_take_its_variance_in_one_pass():
    def layer_norm(x):
        return torch.nn.functional.layer_norm(x, x.shape[-1:])

    def in_one_pass(x):
        mean = sum_by_a_plain_loop(x) / 768
        variance = sum_by_a_plain_loop(x * x) / 768 - mean * mean
        return (x - mean) * (variance + 1e-5).rsqrt()

    assert check(record(layer_norm, seeded(32, 768) + 3), in_one_pass, ref=layer_norm)


def test_a_function_may_use_a_formula_that_cancels_near_zero():
    def tanh(x):
        return x.tanh()

    assert check(record(tanh, 0.02 * seeded(64, 64)), lambda x: 2 * (2 * x).sigmoid() - 1, ref=tanh)


def test_a_constant_with_too_few_digits_fails():
    def softmax(x):
        return x.softmax(-1)

    def by_powers_of_two(log2_of_e):
        def kernel(x):
            weights = ((x - x.amax(-1, keepdim=True)) * log2_of_e).exp2()
            return weights / weights.sum(-1, keepdim=True)

        return kernel

    case = record(softmax, 2 * seeded(64, 128))
    assert check(case, by_powers_of_two(1.4426950409), ref=softmax)
    assert not check(case, by_powers_of_two(1.4427), ref=softmax)


def test_a_numpy_reference_cannot_simulate_so_it_keeps_the_usual_limits():
    def numpy_norm(x, eps=1e-6):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)

    case = record(numpy_norm, 1.5 * seeded(32, 128).numpy())
    assert check(case, lambda x: numpy_norm(x, eps=1e-5), ref=numpy_norm)
