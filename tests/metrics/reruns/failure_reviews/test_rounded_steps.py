"""Float32 results of 16-bit inputs, such as the scales of a quantiser, in which a step may be rounded to 16 bits."""

import functools

import pytest

from optrace import check
from support import record
from verdict_support import seeded, torch

HALVES = [torch.float16, torch.bfloat16]


def gated_quantiser(rounded_to, change_scales=lambda scales: scales):
    def quantise(gate, x):
        values = (torch.nn.functional.silu(gate.float()).to(rounded_to) * x.float()).to(rounded_to).float()
        scales = values.abs().amax(-1, keepdim=True) / 448
        return (values / scales).to(torch.float8_e4m3fn), change_scales(scales)

    return quantise


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("rows", "has_reference"), [(1, True), (64, True), (64, False)])
def test_scales_may_come_from_values_that_were_rounded_to_the_inputs_dtype(dtype, rows, has_reference):
    eager, fused = gated_quantiser(dtype), gated_quantiser(torch.float32)
    for recorded, kernel in ((eager, fused), (fused, eager)):
        case = record(recorded, *seeded(2, rows, 512, dtype=dtype))
        assert check(case, kernel, ref=recorded if has_reference else None)


WRONG_SCALES = {
    "a common factor": lambda scales: scales * 1.002,
    "stored in 16 bits": lambda scales: scales.bfloat16().float(),
    "one row": lambda scales: torch.cat([scales[:-1], scales[-1:] * 1.005]),
    "noisy": lambda scales: scales * (1 + 0.02 * seeded(*scales.shape)),
}


@pytest.mark.parametrize("fault", WRONG_SCALES)
@pytest.mark.parametrize("has_reference", [True, False])
def test_wrong_scales_fail_beside_right_values(fault, has_reference):
    fused = gated_quantiser(torch.float32)
    case = record(fused, *seeded(2, 64, 512, dtype=torch.bfloat16))
    verdict = check(case, gated_quantiser(torch.float32, WRONG_SCALES[fault]), ref=fused if has_reference else None)
    assert verdict.reason.startswith("result[1]")
    assert not verdict


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("has_reference", [True, False])
def test_a_few_scales_may_have_no_common_factor_either(rows, has_reference):
    fused = gated_quantiser(torch.float32)
    case = record(fused, *seeded(2, rows, 512, dtype=torch.bfloat16))
    kernel = gated_quantiser(torch.bfloat16, lambda scales: scales * 127 / 128)
    assert not check(case, kernel, ref=fused if has_reference else None)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("has_reference", [True, False])
def test_the_gradient_of_a_weight_may_round_its_terms_but_not_its_sums(dtype, has_reference):
    def terms(gradient, x, inverse_deviation, rounded_to):
        return gradient.float() * (x.float() * inverse_deviation).to(rounded_to)

    def precise(*inputs):
        return terms(*inputs, torch.float32).mean(0)

    def with_rounded_sums(*inputs):
        return functools.reduce(lambda total, row: (total + row).to(dtype), terms(*inputs, dtype)).float() / 100

    case = record(precise, *seeded(2, 100, 1024, dtype=dtype), 1 + seeded(100, 1, seed=1).abs())
    reference = precise if has_reference else None
    assert check(case, lambda *inputs: terms(*inputs, dtype).mean(0), ref=reference)
    assert not check(case, with_rounded_sums, ref=reference)


@pytest.mark.parametrize("has_reference", [True, False])
def test_a_log_probability_near_zero_is_judged_at_its_own_size(has_reference):
    def log_softmax(logits, rounded_to=torch.float32):
        return logits.float() - logits.float().logsumexp(-1, keepdim=True).to(rounded_to)

    case = record(log_softmax, (4 * seeded(256, 4096)).bfloat16())
    reference = log_softmax if has_reference else None
    assert not check(case, lambda logits: log_softmax(logits, torch.bfloat16), ref=reference)
