"""Faults in how a result is stored, which move no element by much."""

import pytest

from optrace import check, compare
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
