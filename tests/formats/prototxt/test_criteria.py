"""Reading criteria and thresholds."""

import numpy as np

import optrace
from prototxt_support import load, tensor


def test_thresholds_of_each_output():
    def output(name, body):
        return tensor("output", [1], f"value_f: [1, 1] {body}", "COMPLEX_FLOAT", name=name)

    case = load(
        'op_name: "f" device: GPU evaluation_criterion: MAXAPE'
        + output("a", "thresholds { evaluation_threshold: 0 evaluation_threshold_imag: 0.5 }")
        + output("b", "threshold_use: 0")
    )
    verdicts = [optrace.check(case, lambda a=a: list(np.array([[a], [9]], "complex64"))) for a in (1 + 1.4j, 1.1 + 1j)]
    assert [verdict.status for verdict in verdicts] == ["pass", "fail"]
