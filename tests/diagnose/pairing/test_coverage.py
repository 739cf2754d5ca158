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
    diff("--ignore-extra", "A", "--ignore-extra", "B", status=2)


def test_a_result_that_is_right_only_in_the_row_that_the_original_picks_out():
    with optrace.capture(2, dir="a"):
        optrace.op("pool")(lambda x: x[:, 0])(project(GIVEN))
    wrong = NOISE.copy()
    wrong[:, 0] = project(GIVEN)[:, 0]
    record_taps("b", start=GIVEN, final=wrong)
    assert "Taps of B with a partner for only a part: final." in diff("--ignore-extra", "B", status=2)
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
    diff("--ignore-extra", "A", "--ignore-extra", "B", status=2 if is_wrong else 0)


def test_a_last_result_that_lacks_half_of_its_columns():
    with optrace.capture(2, dir="a"):
        project(GIVEN)
    record_taps("b", final=project(GIVEN)[..., :16])
    assert "Only a part was compared of 1 result of A, first project." in diff(status=2)


@pytest.mark.parametrize("longer", "AB")
@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "sequence"])
@pytest.mark.parametrize("name", ["final", "project"], ids=["by values", "by name"])
def test_rows_that_only_one_run_has_agree_only_if_the_user_ignores_them(longer, axis, name):
    short = RANDOM.standard_normal((5, 12, 32))
    long = np.concatenate([short, RANDOM.standard_normal(short.shape).take([0, 1], axis)], axis)
    record_taps("a", project=long if longer == "A" else short)
    record_taps("b", **{name: long if longer == "B" else short})
    shorter = "B" if longer == "A" else "A"
    assert f"Not compared: rows that only {longer} has, in 1 tensor" in diff(status=2)
    assert [row["status"] for row in json.loads(diff("--json", status=2))] == [f"only_{longer.lower()}"]
    diff("--ignore-extra", shorter, status=2)
    assert f"The runs agree, apart from the extra rows of {longer}." in diff("--ignore-extra", longer, status=0)
    assert json.loads(diff("--json", "--ignore-extra", longer, status=0)) == []


def test_ignoring_the_padding_still_compares_the_real_rows():
    with optrace.capture(2, dir="a"):
        project(GIVEN)
    padded = project(np.concatenate([GIVEN, NOISE[:, :4]], axis=1))
    record_taps("b", final=split_heads(padded))
    diff("--ignore-extra", "B", status=0)
    padded[0, 11] *= 1.01
    record_taps("wrong", final=split_heads(padded))
    diff("--ignore-extra", "B", status=1, folders=["a", "wrong"])


def test_rows_that_a_port_drops_before_its_last_result():
    with optrace.capture(2, dir="a"):
        project(GIVEN)
        project(HIDDEN)
    record_taps("b", middle=project(GIVEN)[:, :10], final=project(HIDDEN))
    assert "first project [1, 12, 32] against middle [1, 10, 32]" in diff(status=2)


def test_a_step_that_a_port_drops():
    items = np.concatenate([GIVEN, HIDDEN, RESULT, -NOISE, NOISE])
    with optrace.capture(2, dir="a"):
        for item in items:
            project(item)
            optrace.step()
    record_taps("b", final=project(items[1:]))
    assert "first all of project in step 0" in diff(status=2)
    diff("--ignore-extra", "A", status=0)


def test_a_step_whose_result_is_unpaired_in_both_runs_is_not_extra():
    for folder, name, first in (("a", "original", GIVEN), ("b", "port", NOISE[:, :5, :7])):
        with optrace.capture(2, dir=folder):
            for result in (first, HIDDEN):
                optrace.op(name)(lambda result=result: result)()
                optrace.step()
    assert "The result of step 0 of B has no partner" in diff("--ignore-extra", "A", "--ignore-extra", "B", status=2)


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
    diff("--ignore-extra", "B", status=0)
