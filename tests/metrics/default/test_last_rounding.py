"""Faults in how a result is stored, which move no element by much."""

import pytest

from optrace import check, compare
from support import record
from verdict_support import record_aten, seeded, torch


def truncate(values, dtype):
    rounded = values.to(dtype)
    return torch.where(rounded.abs() > values.abs(), rounded.nextafter(torch.zeros((), dtype=dtype)), rounded)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_truncation_fails(dtype):
    values = seeded(64, 256)
    for expected in (values.to(dtype), values):
        assert "truncated" in compare(truncate(values, dtype), expected).reason
    assert compare(values.to(dtype), truncate(values, dtype))


@pytest.mark.parametrize("constant", [1.003, 1.0036, 1.011, 0.7978846, 0.10206])
def test_a_constant_that_was_rounded_down_is_no_truncation(constant):
    values = seeded(64, 256, dtype=torch.bfloat16)
    assert compare(values * torch.tensor([constant], dtype=torch.bfloat16), (values.float() * constant).bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(16, 4), (64, 256)])
def test_a_reference_shows_truncation_of_few_values_or_of_values_that_repeat(dtype, shape):
    def gelu(x):
        return torch.nn.functional.gelu(x)

    case = record(gelu, (seeded(*shape) + 1).to(dtype))
    assert "truncated" in check(case, lambda x: truncate(gelu(x.float()), dtype), ref=gelu).reason


def test_a_rounded_constant_on_few_values_is_never_taken_for_truncation():
    def scale(x, factor):
        return (x.double() * factor).to(x.dtype)

    for seed in range(40):
        factor = 1 + 2**-7 + 2**-8 * (0.5 + seed / 81)  # In bfloat16, each of these is rounded down to 1 + 2**-7.
        case = record(scale, seeded(48, seed=seed, dtype=torch.bfloat16), factor)
        assert check(case, lambda x, factor: x * torch.tensor([factor], dtype=x.dtype), ref=scale)


def test_whole_numbers_may_not_be_one_off():
    dividends = (60 + 10 * seeded(16, 32)).bfloat16()
    divisors = torch.full_like(dividends, 0.75)
    case = record_aten("aten.floor_divide", lambda: torch.floor_divide(dividends, divisors))
    assert check(case, lambda x, y: (x.double() // y.double()).bfloat16())
    one_off = torch.zeros_like(dividends).index_put((torch.tensor(3), torch.tensor(5)), torch.ones(()).bfloat16())
    assert check(case, lambda x, y: x // y + one_off).status == "fail"
    assert not compare(dividends.round() + one_off, dividends.round())


def test_values_too_large_to_have_a_fraction_may_be_one_step_off():
    expected = (200 + 10 * seeded(16, 32)).bfloat16()
    assert compare(expected + (seeded(16, 32, seed=1) > 1), expected)
