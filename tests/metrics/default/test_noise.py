"""How much error honest rounding explains in real ops, once there is a result in float64."""

import numpy as np
import pytest

from optrace import check
from optrace.metrics.default.nudges import LARGE_NUDGES, is_sum_of_products
from support import record
from verdict_support import gradients, in_dtype, matmul_with_rounded_sums, record_aten, seeded, torch

BFLOAT16 = torch.bfloat16


def layer_norm(x, weight, correction=0):
    return (x - x.mean(-1, True)) * (x.var(-1, correction=correction, keepdim=True) + 1e-5).rsqrt() * weight


def attention(query, key, value):
    return (query @ key.mT / 4).softmax(-1) @ value


def norm_backward(grad, x, weight):
    return gradients(layer_norm, grad, x, weight)


def attention_backward(grad, query, key, value):
    return gradients(attention, grad, 2 * query, 2 * key, value)


def key_bias_gradient(grad, query, key, value):
    return gradients(attention, grad, query, key, value)[1].sum((0, 1))


@pytest.mark.parametrize(
    ("backward", "inputs"),
    [
        (norm_backward, (seeded(96, 128), 20 + seeded(96, 128, seed=1), seeded(128))),
        (attention_backward, seeded(4, 3, 32, 16) + 1),
    ],
)
def test_a_kernel_may_be_better_than_a_noisy_recording(backward, inputs):
    case = record(backward, *(tensor.to(BFLOAT16) for tensor in inputs))
    better = in_dtype(torch.float32, backward)
    assert "pass --ref" in check(case, better).reason
    assert check(case, better, ref=backward)
    assert not check(case, in_dtype(torch.float32, lambda grad, *args: backward(1.1 * grad, *args)), ref=backward)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16])
def test_a_gradient_that_is_zero_in_theory_is_only_noise(dtype):
    def flipped(*args):
        return key_bias_gradient(*(arg.flip(0, 1) for arg in args[:2]), *(arg.flip(0, 1) for arg in args[2:]))

    case = record(key_bias_gradient, *seeded(4, 4, 32, 16, dtype=dtype))
    for ref in (key_bias_gradient, in_dtype(torch.float64, key_bias_gradient)):
        assert check(case, in_dtype(torch.float32, flipped), ref=ref)
        assert check(case, lambda grad, *args: key_bias_gradient(3 * grad, *args) / 3, ref=ref)
        assert not check(case, lambda *args: gradients(attention, *args)[0].sum((0, 1)), ref=ref)


@pytest.mark.parametrize(
    ("layer", "inputs"), [(attention, seeded(3, 4, 48, 16) * 3), (layer_norm, (60 + seeded(32, 64), seeded(64)))]
)
def test_a_scale_that_is_two_percent_off_fails_in_a_noisy_layer(layer, inputs):
    case = record(layer, *(tensor.to(BFLOAT16) for tensor in inputs))
    assert check(case, in_dtype(torch.float32, layer), ref=layer)
    assert check(case, in_dtype(torch.float32, lambda *args: 1.02 * layer(*args)), ref=layer).status == "fail"


@pytest.mark.parametrize(("dtype", "width"), [(BFLOAT16, 96), (torch.float16, 768)])
def test_a_variance_over_one_too_few_fails(dtype, width):
    fused = in_dtype(torch.float32, layer_norm)
    case = record(fused, seeded(64, width, dtype=dtype), 1 + seeded(width, dtype=dtype) / 4)
    reference = in_dtype(torch.float64, layer_norm)
    assert check(case, lambda x, weight: fused(x, torch.ones_like(weight)) * weight, ref=reference)
    assert not check(case, in_dtype(torch.float32, lambda *args: layer_norm(*args, correction=1)), ref=reference)


@pytest.mark.parametrize("dtype", [BFLOAT16, torch.float16])
def test_sums_kept_in_16_bits_fail_without_a_reference(dtype):
    left, right = seeded(48, 512, dtype=dtype), seeded(512, 96, seed=1, dtype=dtype)
    case = record_aten("aten.mm", lambda: left @ right)
    assert check(case, matmul_with_rounded_sums).status == "fail"
    assert check(case, lambda a, b: a[:, :256] @ b[:256] + a[:, 256:] @ b[256:])


def test_a_right_kernel_that_is_noisier_passes_with_a_note():
    fused = in_dtype(torch.float32, attention)

    def reference(*args):
        return in_dtype(torch.promote_types(args[0].dtype, torch.float32), attention)(*args)

    case = record(fused, *seeded(3, 4, 48, 16, dtype=BFLOAT16) * 1.5)
    verdict = check(case, attention, ref=reference)
    assert verdict.passed
    assert verdict.notes == ["it has clearly more rounding error than the trusted result"]
    assert check(case, in_dtype(torch.float64, attention), ref=reference).notes == []


def test_a_smooth_op_is_not_taken_for_a_sum_of_products():
    values = 0.5 * seeded(64, 64).double().numpy()

    def only_sums_products(function):
        nudged = {nudge: function(nudge.apply("x", values)) for nudge in LARGE_NUDGES}
        return is_sum_of_products(function(values), nudged)

    assert only_sums_products(lambda x: x @ x.T + x)
    assert only_sums_products(lambda x: x.astype(np.float32) @ x.astype(np.float32).T)
    assert not only_sums_products(lambda x: torch.nn.functional.gelu(torch.from_numpy(x)).numpy())
