"""What every adapter must do: the tests that optrace ships, and one that needs each framework's own operators."""

import numpy as np
import pytest

import optrace
from optrace.conformance import *  # noqa: F403 (the shipped tests, and their fixture)
from optrace.runtime import adapters
from support import record


@pytest.mark.parametrize("other", adapters.supported_frameworks())
def test_any_framework_can_judge_any_other(framework, other):
    pytest.importorskip(other)
    seen = []

    @optrace.implements("f", framework=other)
    def reference(x):
        seen.append(adapters.describe(x).framework)
        return x + x

    x = framework.build(np.arange(6, dtype=np.float32).reshape(2, 3))
    case = record(lambda x: x * 2, x[:, ::-1] if framework.name == "numpy" else x.T)
    assert optrace.check(case, lambda x: x * 2, ref=reference)
    assert not optrace.check(case, lambda x: x * 3, ref=reference)
    assert set(seen) == {other}
