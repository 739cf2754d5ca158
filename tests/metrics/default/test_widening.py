"""Rows and columns that are tiny because their terms cancelled."""

import pytest

from optrace import check, compare
from support import record
from verdict_support import gradients, seeded, torch, with_dead_channel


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
