"""No name in a case leads outside the case's folder."""

from pathlib import Path

import optrace


def test_an_op_name_stays_inside_the_folder():
    with optrace.capture(2, dir="in"):
        optrace.op("../../up\n")(abs)(1)
    (case,) = optrace.load("in")
    assert case.op == "../../up\n"
    assert case.path.parent.parent == Path("in/gen_case")
