"""The public helpers for adapters."""

import re

import numpy as np

import optrace
from optrace import adapter_api
from support import ROOT, python, record, rows


def test_every_name_is_documented():
    documented = re.findall(r"`(\w+)[`(]", (ROOT / "docs/adapters.md").read_text())
    assert set(adapter_api.__all__) <= set(documented)


def test_capture_can_be_seen_and_paused():
    negative = optrace.op(np.negative)
    assert not adapter_api.is_capture_on()
    with optrace.capture(1):
        assert adapter_api.is_capture_on()
        negative(np.ones(2))
        with adapter_api.paused():
            negative(np.ones(3))
    assert not adapter_api.is_capture_on()
    assert len(rows("log")) == 1


def test_the_tensors_in_an_argument_are_listed_by_name():
    recorded = record(lambda xs: None, [np.ones(2), 5, {"w": np.ones(3)}]).record
    assert adapter_api.tensor_names(recorded.args[0]) == list(recorded.tensors) == ["xs[0]", "xs[2].w"]


def test_what_an_adapter_cannot_see_is_named_in_the_summary():
    program = "from optrace import adapter_api; adapter_api.report_missed_calls('the ops inside a loop')"
    assert "could not see the ops inside a loop (1 time)" in python("-c", program, GEN_CASE=1).stderr
    assert python("-c", program).stderr == ""
