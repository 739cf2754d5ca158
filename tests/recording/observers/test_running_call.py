"""What an observer that is not one of optrace's own is told."""

from pathlib import Path

import numpy as np
import pytest

import optrace
from optrace.recording.control import observe
from recording_support import double


class Listener:
    """An observer that lists what it hears."""

    def __init__(self):
        self.heard = []

    def begin(self, call):
        self.heard.append(("begin", call.signature.op.name, [x.tolist() for x in call.input_tensors()]))
        return call.number

    def end(self, call, number):
        assert number == call.number
        outcome = call.describe_error() if call.raised else [y.tolist() for y in call.output_tensors()]
        self.heard.append(("end", outcome))

    def abandon(self, call, number):
        self.heard.append(("abandon",))


HEARD_DOUBLE = [("begin", "double", [[1.0]]), ("end", [[2.0]])]


def test_an_observer_hears_of_calls_with_capture_off_and_nothing_is_written():
    listener = Listener()
    with observe(listener):
        double(np.ones(1))
        with pytest.raises(ZeroDivisionError):
            optrace.op("fails")(lambda: 1 / 0)()
    double(np.zeros(1))
    assert listener.heard == [*HEARD_DOUBLE, ("begin", "fails", []), ("end", "ZeroDivisionError")]
    assert not Path("gen_case").exists()


def test_an_observer_works_beside_capture_and_is_paused_with_it():
    outer, inner = Listener(), Listener()
    with observe(outer), optrace.capture(2), observe(inner):
        double(np.ones(1))
        with optrace.capture(0):
            double(np.zeros(1))
    assert outer.heard == inner.heard == HEARD_DOUBLE
    assert [case.result().tolist() for case in optrace.load()] == [[2.0]]


def test_an_observer_may_call_ops_unrecorded_and_replace_the_result():
    class Replacer(Listener):
        def end(self, call, number):
            call.result = double(call.function(*call.args, **call.kwargs))

    replacer = Replacer()
    with observe(replacer):
        assert double(3) == 12
    assert len(replacer.heard) == 1


@pytest.mark.parametrize("method", ["begin", "end"])
def test_a_failing_observer_never_reaches_the_program_or_leaves_another_waiting(method, capsys):
    before, failing, after = Listener(), Listener(), Listener()
    setattr(failing, method, lambda *_: 1 / 0)
    with optrace.capture(2), observe(before), observe(failing), observe(after):
        assert double(np.ones(1)).tolist() == [2.0]
    assert "could not record double (ZeroDivisionError" in capsys.readouterr().err
    waiting = before if method == "begin" else after
    assert waiting.heard == [("begin", "double", [[1.0]]), ("abandon",)]
    assert not list(Path("gen_case").rglob("*.unfinished.json"))
