"""Indices that are chosen by scores from a product of 16-bit matrices."""

import pytest

from optrace import check
from support import record
from verdict_support import seeded, torch

BFLOAT16 = torch.bfloat16


def router(logits_dtype, choose=lambda logits: logits.topk(4).indices):
    def route(x, weight):
        logits = (x.float() @ weight.float().T).to(logits_dtype).float()
        experts = choose(logits)
        return logits.gather(1, experts).softmax(-1), experts

    return route


def routed(route, dtype=BFLOAT16, tokens=512):
    return record(route, seeded(tokens, 256, dtype=dtype), (seeded(64, 256, seed=1) / 16).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16])
@pytest.mark.parametrize("tokens", [512, 4096])
def test_rounding_may_decide_between_close_scores(dtype, tokens):
    for reference, kernel in ((router(dtype), router(torch.float32)), (router(torch.float32), router(dtype))):
        verdict = check(routed(reference, dtype, tokens), kernel, ref=reference)
        assert verdict, verdict.reason
        assert any("rounding to 16 bits decides" in note for note in verdict.notes)


def with_one_far_choice(logits):
    experts = logits.topk(4).indices
    experts[100, -1] = logits[100].argmin()
    return experts


def with_first_of_equal_scores(logits):
    return (logits[:, None] == logits.topk(4).values[..., None]).int().argmax(-1)


WRONG_CHOICES = {
    "the fifth for the fourth": lambda logits: logits.topk(5).indices[:, [0, 1, 2, 4]],
    "the last expert is skipped": lambda logits: logits[:, :-1].topk(4).indices,
    "scores in 8 bits": lambda logits: logits.to(torch.float8_e4m3fn).float().topk(4).indices,
    "one far choice": with_one_far_choice,
    "one expert twice": with_first_of_equal_scores,
}


@pytest.mark.parametrize("fault", WRONG_CHOICES)
def test_other_wrong_indices_fail(fault):
    def experts_only(route):
        return lambda x, weight: route(x, weight)[1]

    reference = experts_only(router(torch.float32))
    assert not check(routed(reference), experts_only(router(BFLOAT16, WRONG_CHOICES[fault])), ref=reference)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_scores_may_not_be_rounded_to_a_less_precise_dtype(dtype):
    def best(rounded_to):
        return lambda x, weight: (x.float() @ weight.float().T).to(rounded_to).argmax(-1)

    assert not check(routed(best(torch.float32), dtype, 4096), best(BFLOAT16), ref=best(torch.float32))


def test_scores_that_are_inputs_need_no_rounding():
    def best(scores):
        return scores.argmax(-1)

    scores = torch.tensor([[1.0, 1.0078125, 0.0]], dtype=BFLOAT16)
    assert not check(record(best, scores), lambda scores: torch.tensor([0]), ref=best)


@pytest.mark.parametrize("shape", [(512, 4), (2048,)])
def test_no_expert_may_be_named_twice_in_any_shape(shape):
    def in_shape(route):
        return lambda x, weight: route(x, weight)[1].reshape(shape)

    reference = in_shape(router(torch.float32))
    assert check(routed(reference), in_shape(router(BFLOAT16)), ref=reference)
    assert not check(routed(reference), in_shape(router(BFLOAT16, with_first_of_equal_scores)), ref=reference)


def test_the_numbers_of_tokens_for_each_expert_must_add_up():
    def counts(x, weight, logits_dtype=torch.float32):
        return router(logits_dtype)(x, weight)[1].flatten().bincount(minlength=64)

    assert not check(routed(counts), lambda x, weight: counts(x[:-1], weight), ref=counts)


def test_an_unrelated_16_bit_input_is_no_reason_to_round_the_scores():
    def best(rounded_to):
        return lambda x, weight, unrelated: (x @ weight.T).to(rounded_to).argmax(-1)

    case = record(best(torch.float32), seeded(2048, 256), seeded(64, 256, seed=1), seeded(4, dtype=BFLOAT16))
    assert not check(case, best(BFLOAT16), ref=best(torch.float32))
