"""Small values where the op gives exact zeros."""

import pytest

from optrace import check
from support import record
from verdict_support import gradients, seeded, torch

BFLOAT16 = torch.bfloat16
IS_HIDDEN = torch.ones(64, 64).triu(1)


def relu_backward(grad, x, slope=0.0):
    return grad * torch.where(x > 0, 1, slope).to(grad.dtype)


@pytest.mark.parametrize(("dtype", "slope"), [(BFLOAT16, 5e-3), (BFLOAT16, 1e-4), (torch.float16, 1e-3)])
def test_a_relu_may_not_leak(dtype, slope):
    case = record(relu_backward, *seeded(2, 64, 256, dtype=dtype))
    verdict = check(case, lambda grad, x: relu_backward(grad, x, slope), ref=relu_backward)
    assert verdict.status == "fail"
    assert "should be exactly zero" in verdict.reason


def causal_softmax(scores, mask=1e9):
    return (scores - mask * IS_HIDDEN).softmax(-1).to(scores.dtype)


@pytest.mark.parametrize(("mask", "status"), [(10, "fail"), (50, "pass")])
def test_a_mask_must_be_strong_enough_to_hide_its_scores(mask, status):
    case = record(causal_softmax, seeded(64, 64, dtype=BFLOAT16))
    assert check(case, lambda scores: causal_softmax(scores, mask), ref=causal_softmax).status == status


def test_rounding_noise_at_true_zeros_is_no_leak():
    def query_gradient(grad, *inputs):
        def attention(query, key, value):
            return (query @ key.mT / 8).masked_fill(IS_HIDDEN[:2, :2] > 0, -torch.inf).softmax(-1) @ value

        return gradients(attention, grad, *inputs)[0]

    def with_row_sums_from_the_output(grad, query, key, value):
        weights = (query @ key.mT / 8).masked_fill(IS_HIDDEN[:2, :2] > 0, -torch.inf).softmax(-1)
        row_sums = (grad.float() * (weights @ value).float()).sum(-1, keepdim=True)
        return (weights * (grad @ value.mT - row_sums)).to(grad.dtype) @ key / 8

    # The first of two queries sees one key, so half of the gradient is zero in theory.
    inputs = seeded(4, 32, 2, 64, dtype=BFLOAT16)
    assert with_row_sums_from_the_output(*inputs)[:, 0].any()
    verdict = check(record(query_gradient, *inputs), with_row_sums_from_the_output, ref=query_gradient)
    assert "exactly zero" not in verdict.reason


def test_a_zero_that_only_the_expected_result_has_is_no_true_zero():
    def gelu(x):
        return 0.5 * x * (1 + torch.erf(x / 2**0.5))

    x = 2 * seeded(64, 256, dtype=BFLOAT16)
    assert (gelu(x) == 0).float().mean() > 0.04
    assert check(record(gelu, x), lambda x: torch.nn.functional.gelu(x), ref=gelu)


def test_a_rounded_constant_that_does_not_quite_cancel_is_no_leak():
    def shifted_softplus(x):
        return torch.nn.functional.softplus(x) - torch.tensor(2.0, dtype=x.dtype).log()

    def with_exact_constant(x):
        return (torch.nn.functional.softplus(x).float() - torch.tensor(2.0).log()).to(x.dtype)

    x = seeded(64, 256, dtype=BFLOAT16)
    x[48:] = 0
    assert check(record(shifted_softplus, x), with_exact_constant, ref=shifted_softplus)


@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16])
def test_rounded_constants_may_fail_to_cancel_beyond_a_threshold(dtype):
    def hardswish(x):
        return torch.nn.functional.hardswish(x)

    def with_rounded_sixth(x):
        return (x * (x.float().clamp(-3, 3) * torch.tensor(1 / 6, dtype=dtype) + 0.5)).to(dtype)

    assert check(record(hardswish, 3 * seeded(64, 256, dtype=dtype)), with_rounded_sixth, ref=hardswish)
