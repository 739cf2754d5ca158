"""References whose plain run on float64 inputs is not the only right result."""

import math

import pytest

from optrace import check
from support import record
from verdict_support import matmul_with_rounded_sums, seeded, torch

BASE = 100_000.0
EXPONENTS = torch.arange(0, 64, 2) / 64


def rotated(x, angles):
    first, second = x.float().chunk(2, -1)
    cos, sin = angles.cos().float(), angles.sin().float()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def rope(x, positions):
    return rotated(x, positions[:, None] * (1 / BASE ** (torch.arange(0, 64, 2) / 64)))


ANGLES = {
    "in float64": (lambda positions: positions[:, None] / BASE ** EXPONENTS.double(), "pass"),
    "by a negative power": (lambda positions: positions[:, None] * BASE**-EXPONENTS, "pass"),
    "by exp": (lambda positions: positions[:, None] * (-math.log(BASE) * EXPONENTS).exp(), "pass"),
    "with frequencies in float16": (lambda positions: positions[:, None] * (BASE**-EXPONENTS).half().float(), "fail"),
    "one position late": (lambda positions: (positions[:, None] + 1) * BASE**-EXPONENTS, "fail"),
}


@pytest.mark.parametrize("angles", ANGLES)
@pytest.mark.parametrize("start", [4000, 120_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_float32_steps_of_a_reference_are_not_the_truth(angles, start, dtype):
    angles_at, status = ANGLES[angles]
    case = record(rope, seeded(8, 64, 64, dtype=dtype), start + torch.arange(64))
    assert check(case, lambda x, positions: rotated(x, angles_at(positions)), ref=rope).status == status


def test_a_noisy_table_excuses_no_skipped_column():
    def skips_last_column(x, positions):
        return torch.cat([rope(x, positions)[..., :-1], x[..., -1:]], -1)

    assert not check(record(rope, seeded(8, 64, 64), 4000 + torch.arange(64)), skips_last_column, ref=rope)


def test_a_reference_that_casts_to_float32_still_shows_its_cancellation():
    def centred(x):
        return x.float() - x.float().mean(-1, keepdim=True)

    case = record(centred, 3000 + seeded(16, 1024))
    assert check(case, lambda x: (x.double() - x.double().mean(-1, keepdim=True)).float(), ref=centred)
    assert not check(case, lambda x: centred(x) * 1.01, ref=centred)


def test_a_reference_that_reads_the_bits_of_a_float_keeps_its_truth():
    def cut_to_bfloat16(x):
        return (x.float().view(torch.int32) & -(2**16)).view(torch.float32)

    case = record(cut_to_bfloat16, seeded(16, 64))
    assert not check(case, lambda x: x.bfloat16().float(), ref=cut_to_bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_reference_with_weights_of_its_own_has_a_truth(dtype):
    weight = seeded(1024, 64, seed=1, dtype=dtype)

    def project(x):
        return x @ weight

    def with_16_bit_sums(x):
        return matmul_with_rounded_sums(x.bfloat16(), weight.bfloat16(), depth=32).to(dtype)

    case = record(project, seeded(32, 1024, dtype=dtype).requires_grad_())
    assert check(case, lambda x: (x.double() @ weight.double()).to(dtype), ref=project)
    verdict = check(case, with_16_bit_sums, ref=project)
    assert verdict.status == "fail"
    assert "gave no result for float64" not in verdict.reason


def second_moment(square, grad, beta):
    return beta * square + (1 - beta) * grad * grad


@pytest.mark.parametrize("beta", [0.999, 0.9999])
def test_a_kernel_may_compute_one_minus_beta_in_float32(beta):
    def in_float32(square, grad, beta):
        return second_moment(square, grad, torch.tensor(beta))

    case = record(second_moment, torch.zeros(64, 256), seeded(64, 256), beta)
    assert "1 - beta" in check(case, in_float32, ref=second_moment).notes[0]
    assert "rounding could explain this" in check(case, in_float32).reason
    assert not check(case, lambda *inputs: in_float32(*inputs) * (1 - 2e-5), ref=second_moment)


def test_a_tiny_power_of_two_is_no_difference_from_one():
    def normalised(x, eps=2**-26):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()

    assert not check(record(normalised, seeded(32, 256) / 2000), lambda x: normalised(x, 0), ref=normalised)


def test_noise_at_late_positions_excuses_no_error_at_the_first():
    def wrong_at_first_position(x, positions):
        return rope(x, positions) * torch.where(positions == 0, 1.01, 1)[:, None]

    assert not check(record(rope, seeded(8, 64, 64), 2000 * torch.arange(64)), wrong_at_first_position, ref=rope)
