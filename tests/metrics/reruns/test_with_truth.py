"""What the result in float64 excuses, and what it does not."""

import pytest

import optrace
from optrace import check
from support import record
from verdict_support import seeded, torch

F = torch.nn.functional


def test_an_op_that_is_only_steep_gets_no_room_for_jumps():
    def gradient_of_norm(gradient, x, mean, inverse_deviation, share_of_mean=1):
        gradient, normalised = gradient.float(), (x.float() - mean.float()) * inverse_deviation.float()
        along = (gradient * normalised).mean(-1, keepdim=True) * normalised
        across = gradient - share_of_mean * gradient.mean(-1, keepdim=True) - along
        return (across * inverse_deviation.float()).to(x.dtype)

    x = (100 + 2 * seeded(8, 2304)).bfloat16()
    inputs = seeded(8, 2304, seed=1).bfloat16(), x, x.mean(-1, keepdim=True), 1 / x.std(-1, keepdim=True)
    case = record(gradient_of_norm, *inputs)
    assert not check(case, lambda *inputs: gradient_of_norm(*inputs, share_of_mean=0), ref=gradient_of_norm)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_sum_that_cancels_keeps_the_error_of_its_running_sum(dtype):
    def total(x):
        return x.double().sum(-1).to(x.dtype)

    def in_turn(x):
        return torch.from_numpy(x.float().numpy().cumsum(-1)[:, -1]).to(x.dtype)

    half = (0.03 + 0.1 * seeded(16, 2304)).to(dtype)
    case = record(total, torch.cat([half, -half + 1e-5 * seeded(16, 2304, seed=1).to(dtype)], -1))
    assert check(case, in_turn, ref=lambda x: x.double().sum(-1))
    assert not check(case, lambda x: in_turn(x[:, 1:]), ref=lambda x: x.double().sum(-1))


def test_a_simulation_shows_that_an_error_of_the_recording_comes_from_rounding():
    def resize(x, size, align_corners, *_):
        return F.interpolate(x, size, mode="bilinear", align_corners=align_corners)

    with optrace.capture(2, hooks=["torch"], ops="aten.upsample_bilinear2d"):
        resize(seeded(1, 1, 20, 1280), (15, 1000), False)
    (case,) = optrace.load()
    assert check(case, resize, ref="float64")
    assert not check(case, lambda x, *others: resize(x.half().float(), *others), ref="float64")


def test_a_pass_that_is_far_from_the_truth_says_so():
    def waves(times, angle_dtype=torch.float32):
        return (times[:, None].float() * torch.linspace(0.01, 1, 128)).to(angle_dtype).sin().to(times.dtype)

    case = record(waves, torch.linspace(1, 999, 16).half())
    verdict = check(case, lambda times: waves(times, torch.float16), ref=waves)
    assert any("far from the result in float64" in note for note in verdict.notes)


@pytest.mark.parametrize("mask", [-torch.inf, -1e9, 0])
def test_a_mask_in_the_result_excuses_nothing(mask):
    def scores(query, key):
        return (query @ key.T * 0.11).masked_fill(torch.ones(128, 128).triu(1).bool(), mask)

    case = record(scores, *seeded(2, 128, 64, dtype=torch.bfloat16))
    assert not check(case, lambda query, key: scores(query.to(torch.float8_e4m3fn).bfloat16(), key), ref=scores)


def test_terms_that_cancel_do_not_excuse_one_wrong_element():
    def with_one_wrong_element(left, right):
        product = left @ right
        product[-1, -1] += 0.05
        return product

    right = seeded(512, 64, seed=1)
    case = record(torch.matmul, 100 + seeded(64, 512), right - right.mean(0))
    assert not check(case, with_one_wrong_element, ref=torch.matmul)


def test_values_whose_squares_underflow_can_be_probed():
    case = record(torch.cumsum, 1e-170 * seeded(8, 64, dtype=torch.float64), 1)
    assert check(case, lambda x, axis: x.cumsum(axis) * (1 + 1e-11 * seeded(8, 64, seed=1).double())).status == "fail"
