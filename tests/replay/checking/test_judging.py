"""Judging takes two observations, so it needs no case, no file and no kernel."""

import copy

import numpy as np

from optrace.model.record import Tensor
from optrace.replay.calling.observing import observe_result, observe_tensor
from optrace.replay.checking.judging import judge_call
from optrace.replay.checking.observation import CallInputs, ObservedCall
from optrace.replay.checking.values import JudgingRules
from replay_support import X

INPUTS = CallInputs({"x": Tensor("float32", X.shape)}, {"x": X}.get)


def observation(result, **changed):
    return ObservedCall(observe_result(result), {name: observe_tensor(value) for name, value in changed.items()})


def test_live_tensors_are_judged_and_left_as_they_were():
    actual, expected = observation(X + X), observation(2 * X)
    before = repr(copy.deepcopy((actual, expected)))
    assert judge_call(actual, expected, INPUTS, JudgingRules()).status == "pass"
    assert repr((actual, expected)) == before
    assert judge_call(observation(3 * X), expected, INPUTS, JudgingRules()).cause == "values"
    assert judge_call(observation(2 * X, x=-X), expected, INPUTS, JudgingRules()).cause == "input changed"


def test_a_precise_result_is_asked_for_only_when_the_plain_comparison_fails():
    asked = []
    judge_call(observation(X + X), observation(2 * X), INPUTS, JudgingRules(), asked.append)
    assert asked == []
    judge_call(observation(np.abs(X)), observation(2 * X), INPUTS, JudgingRules(), asked.append)
    assert asked == [None]
