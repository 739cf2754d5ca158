"""Ops that change an input by less than the error that its values are allowed, such as an optimiser's step."""

import pytest

import optrace
from optrace import check
from support import record
from verdict_support import seeded, torch
from watch_support import kernels, only_failure

BFLOAT16, FLOAT32 = torch.bfloat16, torch.float32
SHAPE = (128, 256)
STEP = 1000


def adamw(weight, grad, mean, square, rate):
    weight.mul_(1 - rate * 0.01)
    mean.lerp_(grad, 0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    weight.addcdiv_(mean, (square.sqrt() / (1 - 0.999**STEP) ** 0.5).add_(1e-8), value=-rate / (1 - 0.9**STEP))


def fused_adamw(factor=1.0, corrects_bias=True, decay=0.01, round_weight=lambda weight: weight):
    def kernel(weight, grad, mean, square, rate):
        new_mean = 0.9 * mean.float() + 0.1 * grad.float()
        new_square = 0.999 * square.float() + 0.001 * grad.float().square()
        correction = 1 - torch.tensor(0.999) ** STEP if corrects_bias else 1
        update = new_mean / ((new_square / correction).sqrt() + 1e-8) + decay * weight.float()
        weight.copy_(round_weight(weight.float() - factor * rate * update))
        mean.copy_(new_mean)
        square.copy_(new_square)

    return kernel


def optimiser_state(dtype):
    weight, grad, mean, square = seeded(4, *SHAPE)
    return [values.to(dtype) for values in (0.1 * weight, 1e-3 * grad, 3e-4 * mean, 1e-6 * (1 + square.abs()))]


def verdicts_with_and_without_reference(case, kernel, reference):
    return [check(case, kernel, ref=reference), check(case, kernel)]


@pytest.mark.parametrize(
    ("dtype", "rate", "fault"),
    [
        (BFLOAT16, 1e-3, {"factor": -1}),
        (BFLOAT16, 1e-4, {"factor": -1}),
        (BFLOAT16, 1e-3, {"factor": 0}),
        (BFLOAT16, 1e-3, {"corrects_bias": False}),
        (FLOAT32, 1e-6, {"factor": 0}),
        (FLOAT32, 1e-6, {"corrects_bias": False}),
        (FLOAT32, 1e-5, {"factor": 1.02}),
        (FLOAT32, 1e-4, {"decay": 0}),
    ],
    ids=str,
)
def test_a_wrong_step_fails_though_it_hardly_moves_the_weights(dtype, rate, fault):
    case = record(adamw, *optimiser_state(dtype), rate)
    with_reference, without = verdicts_with_and_without_reference(case, fused_adamw(**fault), adamw)
    assert (with_reference.status, without.status) == ("fail", "fail")
    assert "only a little from the input weight" in without.reason


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32])
@pytest.mark.parametrize("rate", [1e-2, 1e-3, 1e-4, 1e-6])
def test_a_right_step_passes(dtype, rate):
    case = record(adamw, *optimiser_state(dtype), rate)
    assert all(verdicts_with_and_without_reference(case, fused_adamw(), adamw))


def test_a_step_may_be_rounded_stochastically():
    def round_stochastically(weight):
        random_bits = torch.randint(2**16, SHAPE, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
        return ((weight.view(torch.int32) + random_bits) & -(2**16)).view(FLOAT32)

    case = record(adamw, *optimiser_state(BFLOAT16), 1e-3)
    assert all(verdicts_with_and_without_reference(case, fused_adamw(round_weight=round_stochastically), adamw))


@pytest.mark.parametrize("rows", [128, 2048])
def test_the_last_few_weights_may_not_be_left_out(rows):
    def sgd(weight, grad, count=None):
        weight.view(-1)[:count].sub_(grad.view(-1)[:count], alpha=1e-6)

    case = record(sgd, 0.1 * seeded(rows, 256), seeded(rows, 256, seed=1))
    verdicts = verdicts_with_and_without_reference(case, lambda weight, grad: sgd(weight, grad, -32), sgd)
    assert [verdict.status for verdict in verdicts] == ["fail", "fail"]


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32])
def test_a_step_of_a_fixed_size_may_flip_where_its_direction_is_nearly_zero(dtype):
    def lion(weight, grad, mean):
        weight.mul_(1 - 1e-4).sub_((0.9 * mean + 0.1 * grad).sign(), alpha=1e-3)

    def fused_lion(weight, grad, mean):
        direction = (grad.float() + 0.9 * (mean.float() - grad.float())).sign()
        weight.copy_(weight.float() - 1e-3 * (direction + 0.1 * weight.float()))

    assert check(record(lion, *optimiser_state(dtype)[:3]), fused_lion, ref=lion)


def test_a_wrong_step_that_cannot_be_tried_again_does_not_pass_in_silence():
    state = optimiser_state(BFLOAT16)

    def only_for_these_values(weight, *others):
        if not torch.equal(weight, state[0]):
            raise optrace.Unsupported("other weights")
        fused_adamw(factor=-1)(weight, *others)

    case = record(adamw, *(tensor.clone() for tensor in state), 1e-3)
    assert "could not run on other inputs" in " ".join(check(case, only_for_these_values, ref=adamw).notes)


def test_watch_finds_a_wrong_step():
    step = optrace.op("step")(adamw)
    with optrace.watch(kernels("step", fused_adamw(corrects_bias=False))) as results:
        step(*optimiser_state(FLOAT32), 1e-6)
    assert "only a little from the input weight" in only_failure(results).reason


def with_adapter(x, down, up, scale=2.0):
    return x + scale * (x @ down) @ up


def adapter_verdicts(scale):
    def kernel(x, down, up):
        return with_adapter(x.float(), down.float(), up.float(), scale).to(x.dtype)

    inputs = (seeded(64, 256), seeded(256, 8, seed=1) / 16, seeded(8, 256, seed=2) / 1000)
    case = record(with_adapter, *(values.to(BFLOAT16) for values in inputs))
    return verdicts_with_and_without_reference(case, kernel, with_adapter)


@pytest.mark.parametrize(("scale", "status"), [(2.0, "pass"), (1.0, "fail"), (-2.0, "fail")])
def test_a_small_branch_beside_a_residual_is_judged_at_its_own_size(scale, status):
    assert [verdict.status for verdict in adapter_verdicts(scale)] == [status, status]


def test_only_a_reference_can_tell_a_missing_branch_from_noise_in_the_recording():
    with_reference, without = adapter_verdicts(scale=0.0)
    assert with_reference.status == "fail"
    assert "a reference would show which are right" in without.notes[0]


def soft_cap(x):
    return 30 * (x / 30).tanh()


def soft_cap_by_sigmoid(x):
    return 30 * (2 * (x / 15).sigmoid() - 1)


def there_and_back(x):
    return torch.fft.irfft(torch.fft.rfft(x))


def there_and_back_in_complex(x):
    return torch.fft.ifft(torch.fft.fft(x.flip(-1))).real.flip(-1)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def centred_by_a_plain_loop(x):
    return x - sum(x.unbind(-1))[:, None] / x.shape[-1]


def scaled_to_norm(x):
    return x * (0.999 * 1024**0.5 / x.norm())


def scaled_by_a_plain_loop(x):
    return x * (0.999 * 1024**0.5 / sum(x.square().flatten()).sqrt())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "functions",
    [
        (there_and_back, there_and_back_in_complex),
        (soft_cap, soft_cap_by_sigmoid),
        (centred, centred_by_a_plain_loop),
        (scaled_to_norm, scaled_by_a_plain_loop),
    ],
    ids=lambda functions: functions[0].__name__,
)
def test_an_op_may_give_its_input_back_with_rounding_noise(functions, seed):
    x = torch.nn.functional.layer_norm(seeded(1, 1024, seed=seed), [1024])
    for reference, kernel in (functions, functions[::-1]):
        assert all(verdicts_with_and_without_reference(record(reference, x), kernel, reference))


def test_a_tiny_branch_under_autocast_may_not_be_left_out():
    def with_layer_scale(x, weight):
        return x + 1e-4 * (x @ weight).float()

    with torch.autocast("cpu", BFLOAT16):
        case = record(with_layer_scale, seeded(64, 256), seeded(256, 256, seed=1) / 16)
    assert check(case, lambda x, weight: x.clone()).status == "fail"
