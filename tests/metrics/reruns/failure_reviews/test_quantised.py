"""Results that were rounded from floats to 8 bits or fewer."""

import pytest

from optrace import check, compare
from support import record
from verdict_support import seeded, torch

BFLOAT16 = torch.bfloat16
DTYPES = [torch.float32, torch.float16, BFLOAT16]


def row_scales(x):
    return x.float().abs().amax(-1, keepdim=True) / 127


def quantise(x):
    return (x.float() / row_scales(x)).round().to(torch.int8)


def activations(dtype):
    return seeded(512, 512, dtype=BFLOAT16).to(dtype)  # With so few digits, some values lie on a boundary.


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reference", [quantise, None])
def test_a_value_on_a_boundary_may_go_either_way(dtype, reference):
    def by_reciprocal(x):
        return (x.float() * (1 / row_scales(x))).round().to(torch.int8)

    x = activations(dtype)
    assert not torch.equal(by_reciprocal(x), quantise(x))
    assert check(record(quantise, x), by_reciprocal, ref=reference)


def with_wrong_last_row(x):
    scales = row_scales(x)
    scales[-1] *= 1.03
    return (x.float() / scales).round()


WRONG_CODES = {
    "truncated": lambda x: (x.float() / row_scales(x)).trunc(),
    "rounded down": lambda x: (x.float() / row_scales(x)).floor(),
    "scaled to 128": lambda x: (x.float() / row_scales(x) * 128 / 127).round().clamp(max=127),
    "small codes flushed": lambda x: quantise(x) * (quantise(x).abs() > 1),
    "clamped too early": lambda x: quantise(x).clamp(-125, 125),
    "last row scaled wrongly": with_wrong_last_row,
    "last column truncated": lambda x: torch.cat([quantise(x)[:, :-1], WRONG_CODES["truncated"](x)[:, -1:]], 1),
}


@pytest.mark.parametrize("fault", WRONG_CODES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reference", [quantise, None])
def test_wrong_codes_fail(fault, dtype, reference):
    case = record(quantise, activations(dtype))
    assert check(case, lambda x: WRONG_CODES[fault](x).to(torch.int8), ref=reference).status == "fail"


@pytest.mark.parametrize(
    ("dtype", "reference"), [(torch.float32, None), (torch.float32, quantise), (BFLOAT16, quantise)]
)
def test_one_code_that_is_far_from_a_boundary_must_be_right(dtype, reference):
    def with_one_wrong_code(x):
        codes = quantise(x)
        codes[0, x[0].abs().argmin()] += 1
        return codes

    assert check(record(quantise, activations(dtype)), with_one_wrong_code, ref=reference).status == "fail"


def gated_and_quantised(rounded_to):
    return lambda gate, x: quantise((torch.nn.functional.silu(gate.float()).to(rounded_to) * x.float()).to(rounded_to))


@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16])
@pytest.mark.parametrize("has_reference", [True, False])
def test_the_floats_behind_the_codes_may_be_rounded_to_the_inputs_dtype(dtype, has_reference):
    inputs = seeded(2, 64, 512, dtype=dtype)
    eager, fused = gated_and_quantised(dtype), gated_and_quantised(torch.float32)
    for recorded, kernel in ((eager, fused), (fused, eager)):
        assert check(record(recorded, *inputs), kernel, ref=recorded if has_reference else None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_they_may_not_be_rounded_to_a_less_precise_dtype(dtype):
    fused = gated_and_quantised(torch.float32)
    assert not check(record(fused, *seeded(2, 64, 512, dtype=dtype)), gated_and_quantised(BFLOAT16), ref=fused)


def test_small_indices_are_not_codes():
    def best_expert(scores):
        return scores.argmax(-1).to(torch.uint8)

    def one_off_in_one_row(scores):
        return best_expert(scores) + (torch.arange(len(scores)) == 7)

    assert not check(record(best_expert, seeded(4096, 16, dtype=BFLOAT16)), one_off_in_one_row)


def test_either_code_in_a_byte_may_lie_on_a_boundary():
    def packed(round_values):
        def kernel(x):
            codes = (round_values(2 * x.float()).clamp(-8, 7) + 8).to(torch.uint8)
            return codes[:, ::2] + 16 * codes[:, 1::2]

        return kernel

    x = seeded(8, 128, dtype=BFLOAT16)
    x[:, 1] = 0.25
    to_even = packed(torch.round)
    assert check(record(to_even, x), packed(lambda values: (values + 0.5).floor()), ref=to_even)


def test_most_float8_values_must_be_the_nearest_ones():
    values = 20 * seeded(64, 256)
    expected = values.to(torch.float8_e4m3fn)
    assert compare(values.to(BFLOAT16).to(torch.float8_e4m3fn), expected)
    verdict = compare(values.to(torch.float8_e5m2).float().to(torch.float8_e4m3fn), expected)
    assert "more values are one step off than rounding can explain" in verdict.reason
