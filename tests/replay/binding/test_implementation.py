"""Only the recorded function gets the note that it was compared with its own results."""

import numpy as np

import optrace


def make_scaler(scale):
    def scaler(x):
        return scale(x)

    return scaler


def notes_on(function):
    (case,) = optrace.load(ops="double")
    verdict = optrace.check(case, function)
    assert verdict.passed
    return verdict.notes


def record(function):
    op = optrace.op("double")(function)
    with optrace.capture(2):
        op(np.ones(2))
    return op


def test_another_closure_of_the_same_factory_is_another_function():
    op = record(make_scaler(lambda x: x * 2))
    assert notes_on(make_scaler(lambda x: x + x)) == []
    assert notes_on(optrace.op("other")(make_scaler(lambda x: x + x))) == []
    assert len(notes_on(op)) == 1


def test_another_lambda_is_another_function():
    op = record(lambda x: x * 2)
    assert notes_on(lambda x: x + x) == []
    assert len(notes_on(op)) == 1


def test_a_local_function_without_a_closure_is_known_by_its_name():
    def double(x):
        return x * 2

    record(double)
    assert len(notes_on(double)) == 1
