"""An op that keeps a row's largest values may keep any of those that tie at the cut."""

import pytest

from optrace import check
from support import record
from verdict_support import seeded, torch


def keep_largest(count=40, is_flipped=False):
    def kernel(scores):
        ordered = scores.flip(-1) if is_flipped else scores
        kept = ordered.argsort(dim=-1, descending=True, stable=True)[:, :count]
        result = torch.full_like(scores, -torch.inf).scatter(1, kept, ordered.gather(1, kept))
        return result.flip(-1) if is_flipped else result

    return kernel


@pytest.fixture
def case():
    return record(keep_largest(), (20 + seeded(4, 4096)).bfloat16())


def test_another_of_the_tied_values_may_be_kept(case):
    verdict = check(case, keep_largest(is_flipped=True))
    assert verdict.passed
    assert "equally right" in verdict.notes[0]


@pytest.mark.parametrize("count", [39, 41])
def test_the_number_of_kept_values_must_be_right(case, count):
    assert check(case, keep_largest(count, is_flipped=True)).status == "fail"


@pytest.mark.parametrize("scores", [torch.ones(64, 64), (4 * seeded(64, 64)).round()])
def test_a_mask_by_position_has_no_ties(scores):
    def causal(scores):
        return scores.masked_fill(torch.ones(64, 64).triu(1) > 0, -torch.inf)

    assert check(record(causal, scores), lambda scores: causal(scores.flip(-1)).flip(-1)).status == "fail"
