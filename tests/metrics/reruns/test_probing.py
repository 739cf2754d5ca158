"""What values that cancel inside an op may excuse, and what they may not."""

import itertools

import pytest

from optrace import check
from support import record
from verdict_support import gradients, in_dtype, matmul_with_rounded_sums, seeded, torch

BFLOAT16 = torch.bfloat16
SIXTEEN_BITS = [torch.float16, BFLOAT16]


def gelu_in_steps(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def gelu_backward(grad, x):
    return gradients(gelu_in_steps, grad, x)


def saturating_inputs(dtype):
    """Return a gradient with a few large rows, and inputs on most of which a GELU's tanh saturates."""
    grad = seeded(64, 256) * seeded(64, 1, seed=1).exp()
    return grad.to(dtype), (seeded(64, 256, seed=2) - 2.5 + seeded(256, seed=3)).to(dtype)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_a_kernel_may_be_better_than_a_recording_that_saturates(dtype):
    case = record(gelu_backward, *saturating_inputs(dtype))
    verdict = check(case, in_dtype(torch.float32, gelu_backward))
    assert verdict.passed
    assert "a reference that runs in float64 would check them more closely" in verdict.notes[0]


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_a_kernel_may_saturate_where_the_reference_does_not(dtype):
    def fused(grad, x):
        return gradients(lambda x: torch.nn.functional.gelu(x, approximate="tanh"), grad, x)

    assert check(record(fused, *saturating_inputs(dtype)), gelu_backward, ref=fused)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
@pytest.mark.parametrize("ref", [None, gelu_backward])
@pytest.mark.parametrize("spoiled", [(-1,), (slice(None), -1)])
def test_saturation_does_not_hide_a_skipped_row_or_column(dtype, ref, spoiled):
    def skipping(grad, x):
        (result,) = in_dtype(torch.float32, gelu_backward)(grad, x)
        result[spoiled] = 0
        return (result,)

    grad, x = saturating_inputs(dtype)
    x[:, -1] = x[:, -1] / 4
    assert check(record(gelu_backward, grad, x), skipping, ref=ref).status == "fail"


def test_cancelling_values_do_not_excuse_another_function_without_a_reference():
    def biased_gelu(x, bias):
        return torch.nn.functional.gelu(x + bias, approximate="tanh")

    case = record(biased_gelu, (1.5 * seeded(32, 256) - 1).to(BFLOAT16), (seeded(256, seed=1) / 2).to(BFLOAT16))
    assert check(case, lambda x, bias: gelu_in_steps(x + bias))
    assert not check(case, in_dtype(torch.float32, lambda x, bias: (x + bias) * (1.702 * (x + bias)).sigmoid()))


def gated(x, weight):
    return torch.tanh(x) * x * weight


@pytest.mark.parametrize("ref", [None, gated])
def test_a_column_that_is_small_because_of_its_inputs_is_judged_at_its_own_size(ref):
    def wrong_in_one_column(x, weight):
        result = in_dtype(torch.float32, gated)(x, weight)
        result[:, -1] = result[:, -1].flip(0)
        return result

    weight = seeded(128, seed=1)
    weight[::16] *= 300
    weight[-1] = 0.5
    case = record(gated, seeded(64, 128, dtype=BFLOAT16), weight.to(BFLOAT16))
    assert check(case, in_dtype(torch.float32, gated), ref=ref)
    assert check(case, wrong_in_one_column, ref=ref).status == "fail"


def mlp(x, up, down, multiply=torch.matmul):
    return multiply(torch.nn.functional.silu(multiply(x, up)), down)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda left, right: left.to(torch.float8_e4m3fn).to(left.dtype) @ right,
        lambda left, right: matmul_with_rounded_sums(left, right, depth=4),
    ],
)
def test_a_kernels_own_noise_does_not_excuse_it(multiply):
    inputs = seeded(32, 256), seeded(256, 512, seed=1) / 16, seeded(512, 64, seed=2)
    case = record(mlp, *(tensor.to(BFLOAT16) for tensor in inputs))
    assert check(case, lambda *args: mlp(*args, multiply=multiply)).status == "fail"


def test_a_kernel_that_reuses_its_result_buffer_is_judged_by_its_first_call():
    grad, x = saturating_inputs(BFLOAT16)
    case = record(gelu_backward, grad, x)
    buffer = torch.empty_like(x)

    def reusing(grad, x):
        return (buffer.copy_(in_dtype(torch.float32, gelu_backward)(grad, x)[0]),)

    assert check(case, reusing)


def test_a_kernel_that_refuses_changed_inputs_keeps_its_failure():
    grad, x = saturating_inputs(BFLOAT16)

    def refusing(new_grad, new_x):
        assert torch.equal(new_x, x)
        return in_dtype(torch.float32, gelu_backward)(new_grad, new_x)

    verdict = check(record(gelu_backward, grad, x), refusing)
    assert verdict.status == "fail"
    assert "pass --ref" in verdict.reason


def bias_gradients(grad, query, key, value):
    """Return the gradients of the biases of attention's three projections. The key's is zero in theory."""
    input_gradients = gradients(lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, grad, query, key, value)
    return tuple(gradient.sum((0, 1)) for gradient in input_gradients)


@pytest.mark.parametrize("dtype", [torch.float32, *SIXTEEN_BITS])
def test_an_output_that_is_zero_in_theory_passes_without_a_reference(dtype):
    case = record(bias_gradients, *seeded(4, 4, 32, 64, dtype=dtype))
    verdict = check(case, in_dtype(torch.float64, bias_gradients))
    assert verdict.passed
    assert any("only rounding noise" in note for note in verdict.notes)


def large_and_small(x):
    return 1e4 * x, x.tanh()


def test_a_small_output_is_not_taken_for_noise():
    calls = itertools.count()
    case = record(large_and_small, seeded(32, 32, dtype=BFLOAT16))
    assert not check(case, lambda x: (1e4 * x, x.tanh().T.contiguous()))
    assert not check(case, lambda x: (1e4 * x, torch.zeros_like(x)))
    assert not check(case, lambda x: (1e4 * x, seeded(32, 32, seed=1 + next(calls), dtype=BFLOAT16)))


def experts(x, router, weights):
    """Return each token's product with the weights of the expert that has its highest score."""
    chosen = (x.double() @ router.double()).argmax(-1)
    return (x.double()[:, None] @ weights.double()[chosen])[:, 0].tanh().to(x.dtype)


def test_rounding_may_cross_a_threshold_only_where_a_value_is_near_it():
    def rounding(x, router, weights):
        chosen = (x @ router).argmax(-1)
        return (x[:, None] @ weights[chosen])[:, 0].tanh()

    inputs = seeded(2048, 16), seeded(16, 4, seed=1), seeded(4, 16, 32, seed=2) / 4
    x, router, weights = (tensor.to(BFLOAT16) for tensor in inputs)
    best_two = (x.double() @ router.double()).topk(2).values
    clearest_token = (best_two[:, 0] - best_two[:, 1]).argmax()
    case = record(experts, x, router, weights)
    assert (rounding(x, router, weights) - case.result()).abs().max() > 0.5
    assert check(case, rounding, ref=experts)
    assert not check(case, lambda *args: rounding(*args).index_fill(0, clearest_token, 0), ref=experts)


def test_a_threshold_on_the_inputs_themselves_excuses_nothing():
    def clipped_gradient(grad, x):
        return 0.3 * grad * (x.abs() < 1)

    case = record(clipped_gradient, *seeded(2, 128, 128, dtype=BFLOAT16))
    for ref in (clipped_gradient, None):
        assert not check(case, lambda grad, x: 0.3 * grad * (x.abs() < 1.02), ref=ref)


def eager_attention(query, key, value):
    return torch.softmax(query @ key.mT / 8, -1) @ value


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_a_large_error_of_a_steep_op_names_the_flag_unless_it_is_beyond_rounding(dtype):
    query, key, value = (seeded(4, 96, 64, seed=seed) for seed in range(3))
    query[0, :, 0] = key[0, :, 0] = 30  # In one head, an outlier channel adds a large number to every score.
    inputs = [tensor.to(dtype) for tensor in (query, key, value)]
    fused = in_dtype(torch.float32, eager_attention)
    case = record(fused, *inputs)
    errors = (eager_attention(*inputs) - case.result()).abs()
    assert errors.max() > 8 * torch.finfo(dtype).eps * case.result().abs().max()
    assert "pass --ref" in check(case, eager_attention).reason
    assert check(case, eager_attention, ref=fused)
    skips_rows = check(case, lambda *args: fused(*args).index_fill(1, torch.arange(80, 96), 0))
    assert not skips_rows
    assert "rounding" not in skips_rows.reason


def relu_layer_backward(grad, x, weight, bias):
    return gradients(lambda x: torch.relu(x @ weight + bias), grad, x)[0]


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_a_kernel_may_be_better_than_a_recording_whose_rounding_crossed_a_relu(dtype):
    inputs = seeded(256, 512), seeded(256, 64, seed=1), seeded(64, 512, seed=2), 8 * seeded(512, seed=3)
    case = record(relu_layer_backward, *(tensor.to(dtype) for tensor in inputs))
    precise = in_dtype(torch.float32, relu_layer_backward)
    assert (precise(*case.arguments()[0]) - case.result()).abs().max() > 1
    verdict = check(case, precise)
    assert verdict.passed
    assert "a threshold that rounding crossed" in verdict.notes[0]
    assert not check(case, lambda *args: precise(*args).index_fill(0, torch.tensor(255), 0))
    assert not check(case, lambda grad, x, weight, bias: precise(grad, x, weight, 1.05 * bias))


def test_a_plain_loop_may_lose_more_of_a_long_sum_than_a_vectorised_one():
    def normalise(x, lanes):
        weights = (x - x.amax(-1, keepdim=True)).exp()
        lane_sums = weights.reshape(len(x), -1, lanes).numpy().cumsum(1)[:, -1]
        return weights / torch.from_numpy(lane_sums).sum(-1, keepdim=True)

    def vectorised(x):
        return normalise(x, 16)

    logits = 2 * seeded(4, 49152)
    logits[:, 0] = 16
    case = record(vectorised, logits)
    assert check(case, lambda x: normalise(x, 1), ref=vectorised)
    assert not check(case, lambda x: 1.001 * vectorised(x), ref=vectorised)


@pytest.mark.parametrize("has_reference", [False, True])
def test_a_zero_that_was_filled_in_has_no_terms(has_reference):
    def relu_backward(grad, x, weight, leak=0.0):
        return torch.where(x > 0, 1.0, leak).to(grad.dtype) * (grad @ weight)

    case = record(relu_backward, *seeded(3, 64, 64, dtype=BFLOAT16))
    ref = relu_backward if has_reference else None
    assert not check(case, lambda *args: relu_backward(*args, leak=0.03), ref=ref)
    assert not check(case, lambda grad, *args: relu_backward(3 * grad, *args, leak=0.03) / 3, ref=ref)
