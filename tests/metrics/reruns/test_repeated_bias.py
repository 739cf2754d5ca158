"""Scalar losses in 16 bits, whose one value cannot show whether its error is rounding or a fault."""

import pytest

from optrace import check
from support import record
from verdict_support import seeded, torch

SIXTEEN_BITS = [torch.float16, torch.bfloat16]


def cross_entropy(logits, labels):
    return torch.nn.functional.cross_entropy(logits.float(), labels).to(logits.dtype)


def confident_case(dtype, seed):
    """Return a case whose loss is far smaller than its logits, as a trained model's is."""
    logits, labels = 2 * seeded(8, 500, seed=seed) + 12, torch.arange(8)
    logits[labels, labels] = 19
    return record(cross_entropy, logits.to(dtype), labels)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
@pytest.mark.parametrize("seed", range(8))
def test_a_loss_may_be_a_difference_of_rounded_values(dtype, seed):
    def from_rounded_logsumexp(logits, labels):
        return (logits.logsumexp(-1) - logits[torch.arange(8), labels]).mean()

    assert check(confident_case(dtype, seed), from_rounded_logsumexp, ref=cross_entropy)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("error_in_eps", [-2.5, 2.5])
def test_a_loss_that_is_as_far_off_on_every_input_fails(dtype, seed, error_in_eps):
    def scaled(logits, labels):
        return (cross_entropy(logits.float(), labels) * (1 + error_in_eps * torch.finfo(dtype).eps)).to(dtype)

    verdict = check(confident_case(dtype, seed), scaled, ref=cross_entropy)
    assert verdict.status == "fail"
    assert f"too {'large' if error_in_eps > 0 else 'small'} on average" in verdict.reason


def test_a_kernel_within_one_step_runs_once():
    calls = []

    def one_step_larger(logits, labels):
        calls.append(logits)
        loss = cross_entropy(logits, labels)
        return torch.nextafter(loss, 2 * loss)

    assert check(confident_case(torch.bfloat16, 0), one_step_larger, ref=cross_entropy)
    assert len(calls) == 1
