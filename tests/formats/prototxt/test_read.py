"""Reading mlu-ops cases, and replaying them."""

import numpy as np

import optrace
from prototxt_support import CLEAN, load, scale, tensor, uniform


def test_oddities_of_real_files():
    misfit = tensor("input", [2, 3], f"layout: LAYOUT_NDHWC {uniform(1, 1)}", strides=[2, 1], name="x")
    empty, y = tensor("input", [0, 3], uniform(9, 1), name="x"), tensor("output", [2, 3], uniform(0, 1), name="x")
    case = load('op_name: "f" op_type: "F" evaluation_criterion: DIFF3 evaluation_threshold: 0' + misfit + empty + y)
    assert optrace.check(case, lambda a, b: np.vstack([a, b]), ref=lambda a, b: np.ones((2, 3), "float32"))


def test_a_cpu_baseline_does_not_use_stored_outputs():
    case = load("device: CPU " + CLEAN)
    verdict = optrace.check(case, scale)
    assert verdict.status == "ran" and "baseline is CPU" in verdict.reason
    assert optrace.check(case, np.negative, ref=lambda x: -x).status == "pass"


def test_an_absent_tensor_is_none_or_left_out():
    y = tensor("output", [2], "value_f: [5, 5]") + tensor("output", [0], name="NULL")
    case = load('op_name: "f" device: GPU f_param { n: 2 fill: 5 }' + tensor("input", [0], name="x_NULL") + y)
    assert optrace.check(case, lambda n, fill: np.full(n, fill, "float32"))
    assert optrace.check(case, lambda x, fill, n: (np.full(n, fill, "float32"), x))
    assert optrace.check(case, lambda n, fill, dtype="float32": np.full(n, fill, dtype))


def test_ways_to_hand_over_an_output():
    def in_place(x, factor):
        x *= factor

    def to_outputs(x, factor, outputs):
        outputs[0][:] = x * factor

    def to_named(y, factor, x):
        y[:] = x * factor

    def as_a_view(x, factor):
        x *= factor
        return x[:]

    def with_an_option(x, factor, y=0):
        return x * factor + y

    def clobbers(x, factor):
        y, x[0] = x * factor, 0
        return y

    case = load(CLEAN)
    for kernel in (in_place, to_outputs, to_named, as_a_view, with_an_option):
        assert optrace.check(case, kernel) and optrace.check(case, kernel, ref=scale)
        assert optrace.check(case, scale, ref=kernel)
    for kernel in (clobbers, lambda x: None, lambda x, y: None, lambda x: x, lambda x: x.fill(2)):
        assert optrace.check(case, kernel).status == "fail"
