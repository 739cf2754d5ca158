"""A variance over n - 1 in long bfloat16 rows, where it moves values by less than a rounded constant may."""

import pytest

from optrace import check
from support import record
from verdict_support import seeded, torch

BFLOAT16 = torch.bfloat16


def layer_norm(x, weight, bias):
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias)


def layer_norm_by_parts(variance_of):
    def kernel(x, weight, bias):
        centred = x.float() - x.float().mean(-1, keepdim=True)
        return (centred * (variance_of(centred) + 1e-5).rsqrt() * weight + bias).to(x.dtype)

    return kernel


def layer_norm_case(rows, length):
    x, weight, bias = 3 * seeded(rows, length), 1 + seeded(length, seed=1) / 4, seeded(length, seed=2)
    return record(layer_norm, x.to(BFLOAT16), weight.to(BFLOAT16), bias.to(BFLOAT16))


@pytest.mark.parametrize("length", [384, 768, 1024])
def test_a_layer_norm_fails(length):
    kernel = layer_norm_by_parts(lambda centred: centred.var(-1, keepdim=True))
    verdict = check(layer_norm_case(64, length), kernel, ref=layer_norm)
    assert verdict.status == "fail"
    assert "divided by n - 1" in verdict.reason


def rms_norm(x, weight, fewer=0):
    mean_square = x.float().square().mean(-1, keepdim=True) * (x.size(-1) / (x.size(-1) - fewer))
    return weight * (x * (mean_square + 1e-6).rsqrt()).to(x.dtype)


def test_an_rms_norm_that_rounds_twice_fails():
    case = record(rms_norm, seeded(64, 512, dtype=BFLOAT16), 1 + seeded(512, seed=1, dtype=BFLOAT16) / 4)
    verdict = check(case, lambda x, weight: rms_norm(x, weight, fewer=1), ref=rms_norm)
    assert "divided by n - 1" in verdict.reason


def test_the_fault_fails_in_the_backward_pass_alone():
    faulty = layer_norm_by_parts(lambda centred: centred.var(-1, keepdim=True))

    def kernel(*args):
        wrong = faulty(*args).float()
        return (layer_norm(*args).detach() + (wrong - wrong.detach())).to(BFLOAT16)

    verdict = check(layer_norm_case(64, 384), kernel, ref=layer_norm, grad=True)
    assert "divided by n - 1" in verdict.reason


# At 576, the rounded reciprocal of the length changes the variance by almost exactly as much as the fault does.
@pytest.mark.parametrize("length", [320, 384, 448, 576, 640, 768, 1280])
def test_a_kernel_may_multiply_by_a_rounded_reciprocal_of_the_length(length):
    reciprocal = torch.tensor(1 / length, dtype=BFLOAT16).float()
    kernel = layer_norm_by_parts(lambda centred: centred.square().sum(-1, keepdim=True) * reciprocal)
    assert check(layer_norm_case(64, length), kernel, ref=layer_norm)


@pytest.mark.parametrize("rows", [1, 8, 64])
@pytest.mark.parametrize("length", range(256, 1025, 128))
def test_a_kernel_may_round_the_variance_of_each_row(rows, length):
    kernel = layer_norm_by_parts(lambda centred: centred.square().mean(-1, keepdim=True).to(BFLOAT16).float())
    assert check(layer_norm_case(rows, length), kernel, ref=layer_norm)


@pytest.mark.parametrize("rounds_last", [False, True])
def test_a_reference_that_always_rounds_to_16_bits_makes_no_rounded_constant_a_fault(rounds_last):
    def norm(x, weight, reciprocal):
        unit = x.float() * (x.float().square().sum(-1, keepdim=True) * reciprocal).rsqrt()
        return (unit * weight).to(BFLOAT16) if rounds_last else unit.to(BFLOAT16) * weight

    def reference(x, weight):
        unit = x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()
        return (unit * weight).to(BFLOAT16) if rounds_last else unit.to(BFLOAT16) * weight

    case = record(reference, seeded(64, 768, dtype=BFLOAT16), 1 + seeded(768, seed=1, dtype=BFLOAT16) / 4)
    rounded_reciprocal = torch.tensor(1 / 768, dtype=BFLOAT16).item()
    assert check(case, lambda x, weight: norm(x, weight, rounded_reciprocal), ref=reference)


def test_another_rounded_constant_may_have_the_same_effect_as_the_fault():
    def scaled_norm(x, scale=1 / 0.9):
        return (torch.nn.functional.layer_norm(x.float(), (320,)) * scale).to(x.dtype)

    rounded_scale = torch.tensor(1 / 0.9, dtype=BFLOAT16).item()
    case = record(scaled_norm, seeded(64, 320, dtype=BFLOAT16))
    assert check(case, lambda x: scaled_norm(x, rounded_scale), ref=scaled_norm)
