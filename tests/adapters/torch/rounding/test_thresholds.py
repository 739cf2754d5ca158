"""Which functions have a threshold, at which a small error can make the result jump."""

import pytest

from verdict_support import gradients, seeded, torch

functional = torch.nn.functional


def changes_under_noisy_thresholds(function):
    from optrace_adapters.torch.rounding.thresholds import NoisyThresholds

    x = seeded(16, 32, dtype=torch.float64)
    with NoisyThresholds(seed=0):
        result = function(x.clone())
    return not torch.allclose(result, function(x.clone()))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: gradients(torch.relu, x, x)[0],
        lambda x: x.gather(1, x.topk(2).indices),
        lambda x: (20 * x).round(),
        lambda x: (20 * x).round_(),
        lambda x: (20 * x).to(torch.int8).double(),
        lambda x: torch.where(x > 0.5, x, 0),
    ],
)
def test_a_comparison_or_a_choice_or_a_rounding_is_a_threshold(function):
    assert changes_under_noisy_thresholds(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (100 * x).softmax(-1),
        lambda x: functional.layer_norm(x, [32]),
        lambda x: gradients(functional.gelu, x, x)[0],
        lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    ],
)
def test_a_smooth_function_has_none_however_steep_it_is(function):
    assert not changes_under_noisy_thresholds(function)
