"""What simulated honest kernels excuse in a 16-bit result, and what they show to be a fault."""

import pytest

from optrace import check
from support import record
from verdict_support import gradients, in_dtype, matmul_with_rounded_sums, seeded, torch

BFLOAT16 = torch.bfloat16
SIXTEEN_BITS = [torch.float16, BFLOAT16]


def attention(query, key, value):
    return torch.nn.functional.scaled_dot_product_attention(query, key, value)


def attention_in_steps(query, key, value):
    return (query @ key.mT / query.size(-1) ** 0.5).softmax(-1) @ value


def large_scores(dtype, common_size=4):
    """Return queries and keys with a large part in common, as in a vision transformer, and values."""
    query, key, value = seeded(3, 2, 4, 32, 64)
    common = common_size * seeded(64, seed=1)
    return (query + common).to(dtype), (key + common).to(dtype), value.to(dtype)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_a_kernel_may_round_large_scores_that_the_reference_keeps_exact(dtype):
    verdict = check(record(attention, *large_scores(dtype)), attention_in_steps, ref=attention)
    assert verdict.passed
    assert "far from the result in float64" in verdict.notes[0]


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_the_same_holds_for_gradients(dtype):
    case = record(attention, *large_scores(dtype, common_size=2.5))
    assert check(case, attention_in_steps, ref=attention, grad=True)


def test_a_wrong_scale_fails_even_where_rounding_could_make_as_much_error():
    query, key, value = seeded(3, 1, 2, 96, 48)
    case = record(attention, (16 * query).to(BFLOAT16), (16 * key).to(BFLOAT16), value.to(BFLOAT16))
    assert check(case, attention_in_steps, ref=attention)
    assert not check(case, in_dtype(torch.float32, lambda q, k, v: attention(1.1 * q, k, v)), ref=attention)


def test_an_accurate_kernel_gets_no_room_for_one_wrong_element():
    def with_a_wrong_element(*args):
        result = in_dtype(torch.float32, attention)(*args)
        result[1, 2, 3, 4] += 0.25
        return result

    assert not check(record(attention, *large_scores(BFLOAT16)), with_a_wrong_element, ref=attention)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_short_sums_in_sixteen_bits_are_found_inside_attention(dtype):
    def with_rounded_sums(query, key, value):
        scores = matmul_with_rounded_sums(query[0, 0], key[0, 0].T, depth=8) / 8
        return (scores.softmax(-1) @ value[0, 0])[None, None]

    query, key, value = seeded(3, 1, 1, 256, 64)
    case = record(attention, (2 * query).to(dtype), key.to(dtype), value.to(dtype))
    assert check(case, attention_in_steps, ref=attention)
    assert not check(case, with_rounded_sums, ref=attention)


def test_a_kernel_may_take_a_few_more_steps_than_the_reference():
    def silu(x):
        return torch.nn.functional.silu(x)

    case = record(silu, seeded(64, 256, dtype=BFLOAT16))
    assert check(case, lambda x: x * (1 / (1 + torch.exp2(-1.442695 * x))), ref=silu)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_a_kernel_may_use_another_formula_in_which_terms_cancel(dtype):
    def dequantised_product(x, levels, scale, zero):
        return x @ ((levels - zero) * scale)

    levels = (2.7 * seeded(192, 96, seed=1) + 7.5).round().clamp(0, 15).to(torch.uint8)
    scale, zero = 0.01 * (0.3 * seeded(96, seed=2)).exp(), 7.5 + 0.4 * seeded(96, seed=3)
    case = record(dequantised_product, seeded(16, 192, dtype=dtype), levels, scale.to(dtype), zero.to(dtype))
    assert check(case, lambda x, levels, scale, zero: x @ (levels * scale - zero * scale), ref=dequantised_product)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_a_kernel_may_round_what_the_reference_computes_in_float32(dtype):
    def upcasting(query, key, value):
        return attention_in_steps(query.float(), key.float(), value.float()).to(query.dtype)

    assert check(record(upcasting, *large_scores(dtype)), attention_in_steps, ref=upcasting)


@pytest.mark.parametrize("seed", range(3))
def test_a_rounded_constant_is_no_fault(seed):
    def softmax(x):
        return (0.3 * x).softmax(-1)

    def with_rounded_constant(x):
        weights = ((x - x.amax(-1, keepdim=True)) * torch.tensor(0.3, dtype=x.dtype)).exp()
        return weights * (1 / weights.sum(-1, keepdim=True))

    case = record(softmax, (5 * seeded(32, 300, seed=seed)).half())
    assert check(case, with_rounded_constant, ref=softmax)


def rotate(x, frequencies, angle_dtype=None):
    angles = torch.arange(len(x), dtype=frequencies.dtype)[:, None] * frequencies
    return x * angles.to(angle_dtype).cos().to(x.dtype) * x.sigmoid()


def test_angles_that_do_not_come_from_the_narrow_inputs_may_not_be_rounded():
    case = record(rotate, seeded(512, 64, dtype=BFLOAT16), 1e4 ** -torch.linspace(0, 1, 64))
    assert check(case, lambda x, frequencies: rotate(x.float(), frequencies).to(x.dtype), ref=rotate)
    assert not check(case, lambda *args: rotate(*args, angle_dtype=BFLOAT16), ref=rotate)


def test_a_row_of_gradients_that_is_zero_in_theory_may_have_the_error_of_its_terms():
    def causal_backward(grad, *inputs):
        causal = torch.nn.functional.scaled_dot_product_attention
        return gradients(lambda *qkv: causal(*qkv, is_causal=True), grad, *inputs)[0]

    def in_steps(grad, query, key, value):
        is_hidden = torch.ones(32, 32, dtype=torch.bool).triu(1)
        weights = (query @ key.mT / 8).masked_fill(is_hidden, -torch.inf).softmax(-1)
        row_sums = (grad.float() * (weights @ value).float()).sum(-1, keepdim=True)
        return (weights * (grad @ value.mT - row_sums)).to(grad.dtype) @ key / 8

    grad, query, key, value = seeded(4, 2, 4, 32, 64)
    grad[0, 1, 0] *= 300  # The first query sees one key, so its gradient is zero, however large the incoming one is.
    case = record(causal_backward, *(tensor.to(BFLOAT16) for tensor in (grad, query, key, value)))
    assert check(case, in_steps, ref=causal_backward)


def test_the_simulation_leaves_the_random_stream_alone():
    case = record(attention, *large_scores(BFLOAT16))
    state = torch.get_rng_state()
    assert check(case, attention_in_steps, ref=attention)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_large_mean_does_not_excuse_the_wrong_statistics_of_a_norm():
    def batch_norm(x):
        return torch.nn.functional.batch_norm(x, None, None, training=True)

    case = record(batch_norm, (100 + seeded(6, 12, 9, 9)).to(BFLOAT16))
    assert check(case, in_dtype(torch.float32, batch_norm), ref=batch_norm)
    assert not check(case, in_dtype(torch.float32, torch.nn.functional.instance_norm), ref=batch_norm)
