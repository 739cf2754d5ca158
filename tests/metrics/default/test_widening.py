"""Rows and columns that are tiny because their terms cancelled."""

import pytest

from optrace import check, compare
from support import record
from verdict_support import gradients, in_dtype, seeded, torch, with_dead_channel


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x / 2**0.5))


def test_a_dead_channel_of_a_gelu_may_have_the_error_of_the_live_ones():
    x = with_dead_channel()
    expected = torch.nn.functional.gelu(x)
    assert compare(gelu(x), expected)
    assert compare(gelu(x.double()).float(), expected)
    assert compare(expected, gelu(x.double()))
    assert not compare(gelu(x).index_fill(1, torch.tensor(11), 1e-3), expected)


def causal_attention(query, key, value):
    is_hidden = torch.ones(24, 24).triu(1) > 0
    return (query @ key.mT / 8).masked_fill(is_hidden, -torch.inf).softmax(-1) @ value


def fused_backward(grad, *inputs):
    return gradients(lambda *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True), grad, *inputs)


@pytest.mark.parametrize("ref", [None, fused_backward])
def test_the_first_row_of_a_causal_query_gradient_is_only_noise(ref):
    case = record(fused_backward, *seeded(4, 1, 3, 24, 64))
    assert check(case, lambda *args: gradients(causal_attention, *args), ref=ref)
    assert not check(case, lambda grad, q, k, v: gradients(causal_attention, grad, 1.001 * q, k, v), ref=ref)


def matmul(left, right):
    return left @ right


def rms_norm(x, weight):
    return (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype) * weight


def with_tiny_last_column(values, factor):
    values[..., -1] *= factor
    return values


TINY_FACTORS = [(torch.bfloat16, 1e-2), (torch.bfloat16, 1e-4), (torch.float16, 1e-3), (torch.float32, 1e-5)]


@pytest.mark.parametrize("has_ref", [False, True])
@pytest.mark.parametrize(("dtype", "factor"), TINY_FACTORS)
@pytest.mark.parametrize(("op", "weight_shape"), [(matmul, (256, 128)), (rms_norm, (256,))])
def test_a_column_that_is_tiny_because_its_inputs_are_must_be_right(op, weight_shape, dtype, factor, has_ref):
    weight = with_tiny_last_column(1 + seeded(*weight_shape, seed=1) / 8, factor)
    case = record(op, seeded(64, 256, dtype=dtype), weight.to(dtype))
    ref = op if has_ref else None

    def with_rows_of_last_column_shifted(*args):
        result = op(*args)
        result[:, -1] = result[:, -1].roll(1)
        return result

    assert check(case, in_dtype(torch.float64, op), ref=ref)
    assert not check(case, with_rows_of_last_column_shifted, ref=ref)
    assert not check(case, lambda *args: with_tiny_last_column(op(*args), 0), ref=ref)
    if dtype != torch.float32:  # In float32 this error would be under 16 eps of the large values.
        assert not check(case, lambda *args: with_tiny_last_column(op(*args), 1.2), ref=ref)


@pytest.mark.parametrize("ref", [None, matmul])
def test_a_tiny_last_row_may_not_be_skipped(ref):
    def without_last_row(left, right):
        result = left @ right
        result[-1, -1] = 0
        return result

    left = seeded(3, 32, 64)
    left[-1, -1] /= 200
    case = record(matmul, left.bfloat16(), seeded(64, 128, seed=1, dtype=torch.bfloat16))
    assert not check(case, without_last_row, ref=ref)


@pytest.mark.parametrize("has_ref", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("outlier", [0, 3000])
def test_a_dead_last_channel_of_a_gelu_may_be_zero(outlier, dtype, has_ref):
    def fused_gelu(x):
        return torch.nn.functional.gelu(x)

    x = with_dead_channel()[:, :12].repeat(1, 8)
    x[:, -1] += 1.2
    x[:, 0] += outlier  # The op is linear at large values, and yet it is no sum of products.
    assert check(record(fused_gelu, x.to(dtype)), gelu, ref=fused_gelu if has_ref else None)


def test_two_arrays_cannot_show_whether_values_cancel_so_the_pass_has_a_note():
    expected = with_tiny_last_column(seeded(64, 128), 1e-3).bfloat16()
    verdict = compare(with_tiny_last_column(expected.clone(), 0), expected)
    assert verdict.passed
    assert "tiny values are far off" in verdict.notes[0]
    assert verdict.metrics["doubtful_elements"] > 32


def rows_of_many_sizes(dtype):
    return (seeded(32, 64) * torch.logspace(-3, 0, 32)[:, None]).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_linear_op_may_round_values_that_then_cancel(dtype):
    def centre(x):
        return (x.float() - x.float().mean(-1, keepdim=True)).to(x.dtype)

    x = seeded(32, 64)
    x[-6:] = 1 + 8 * torch.finfo(dtype).eps * x[-6:]
    assert check(record(centre, x.to(dtype)), lambda x: x - x.mean(-1, keepdim=True), ref=centre)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tiny_values_whose_last_digits_are_lost_have_cancelled(dtype):
    def by_sigmoid(x):
        return 2 * (2 * x).sigmoid() - 1

    def tanh(x):
        return x.tanh()

    assert check(record(by_sigmoid, rows_of_many_sizes(dtype)), tanh)
    assert not check(
        record(tanh, rows_of_many_sizes(dtype)), lambda x: tanh(x).index_fill(0, torch.tensor(0), 0), ref=tanh
    )
