"""The part of a tensor that is not compared may be padding. A wrong part must never pass for that."""

import json

import numpy as np
import pytest

import optrace
from pairing_support import diff, record_taps

torch = pytest.importorskip("torch")

RANDOM = np.random.default_rng(1)
GIVEN, HIDDEN, NOISE, RESULT = RANDOM.standard_normal((4, 1, 12, 32))

project = optrace.op("project")(lambda x: np.tanh(np.roll(x, 1, -1)))


def split_heads(x):
    return x.reshape(1, -1, 4, 8)


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("right_part", [np.s_[:, 0], np.s_[:, -1], np.s_[:, :, 0]], ids=["first", "last", "head"])
def test_a_tap_with_only_one_right_token_or_head(right_part, padding):
    wrong = split_heads(NOISE).copy()
    wrong[right_part] = split_heads(project(GIVEN))[right_part]
    with optrace.capture(2, dir="a"):
        project(GIVEN)
        project(HIDDEN)
    record_taps("b", heads=np.pad(wrong, ((0, 0), (0, padding), (0, 0), (0, 0))), final=project(HIDDEN))
    diff(status=2)


def test_a_result_that_is_right_only_in_the_row_that_the_original_picks_out():
    with optrace.capture(2, dir="a"):
        optrace.op("pool")(lambda x: x[:, 0])(project(GIVEN))
    wrong = NOISE.copy()
    wrong[:, 0] = project(GIVEN)[:, 0]
    record_taps("b", start=GIVEN, final=wrong)
    assert "Taps of B with a partner for only a part: final." in diff(status=2)
    assert [row["reason"] for row in json.loads(diff("--json", status=2))] == ["final has a partner for only a part"]


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_batch_whose_items_the_original_runs_one_by_one(is_wrong):
    items = np.concatenate([GIVEN, HIDDEN, RESULT, -NOISE])
    with optrace.capture(2, dir="a"):
        for item in items:
            project(item)
            optrace.step()
    results = project(items)
    if is_wrong:
        results[1] = NOISE[0]
    record_taps("b", final=results)
    diff(status=2 if is_wrong else 0)


def test_a_last_result_that_lacks_half_of_its_columns():
    with optrace.capture(2, dir="a"):
        project(GIVEN)
    record_taps("b", final=project(GIVEN)[..., :16])
    assert "Only a part was compared of 1 result of A, first project." in diff(status=2)


def test_true_padding_agrees_and_is_counted():
    with optrace.capture(2, dir="a"):
        project(GIVEN)
    record_taps("b", final=split_heads(project(np.concatenate([GIVEN, NOISE[:, :4]], axis=1))))
    assert "Of 1 tensor, a part was taken for padding" in diff(status=0)


def test_a_shard_whose_other_rank_was_not_recorded():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64, bias=False), torch.nn.Linear(64, 8, bias=False))
    x = torch.randn(12, 32)
    with optrace.capture(2, dir="a", hooks=["modules"]):
        result = model(x)
    model[0].weight = torch.nn.Parameter(model[0].weight[:32])
    model[1].forward = lambda shard: result  # This stands for the sum over the ranks.
    with optrace.capture(2, dir="b", hooks=["modules"]):
        model(x)
    assert "Is a shard or a row missing?" in diff(status=2)


def test_true_padding_agrees_though_an_unrelated_tensor_has_the_padded_shape():
    padded = np.concatenate([GIVEN, NOISE[:, :4]], axis=1)
    with optrace.capture(2, dir="a"):
        project(np.concatenate([HIDDEN, RESULT[:, :4]], axis=1))
        project(GIVEN)
    record_taps("b", final=project(padded))
    diff(status=0)
