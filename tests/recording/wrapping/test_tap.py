"""`optrace.tap`, outside compiled code."""

import numpy as np

import optrace
from recording_support import logged_calls, logged_ops
from support import cli, python


def test_a_tap_records_its_value_and_returns_the_same_object():
    pair = {"keys": np.arange(3.0), "count": 3}
    with optrace.capture(2):
        assert optrace.tap("layers.0.attn", pair) is pair
        pair["keys"] += 1
    (case,) = optrace.load()
    assert case.op == "layers.0.attn"
    assert case.result()["keys"].tolist() == [0, 1, 2]
    assert logged_calls()[0]["file"] == __file__


def test_a_tap_is_recorded_inside_an_op_unless_it_is_left_out():
    @optrace.op("outer")
    def outer(x):
        for name in ("layers.0.mlp", "layers.1.mlp", "layers.1.debug"):
            x = optrace.tap(name, x + 1)

    with optrace.capture(1, dir="all"):
        outer(np.ones(2))
    with optrace.capture(1, dir="some", ops="-*.debug", modules="layers.1"):
        outer(np.ones(2))
    assert logged_ops("all") == ["outer", "layers.0.mlp", "layers.1.mlp", "layers.1.debug"]
    assert logged_ops("some") == ["layers.1.mlp"]


def test_a_tap_is_never_replayed():
    with optrace.capture(2):
        optrace.tap("negative", np.ones(2))
    assert optrace.check(optrace.load()[0], np.negative).status == "skipped"
    assert "Left out 1 case of taps" in cli("replay", "--impl", "numpy", status=2).stdout


def test_with_capture_off_a_tap_loads_only_the_standard_library():
    program = (
        "import sys; before = set(sys.modules); import optrace; assert optrace.tap('x', [1]) == [1];"
        "print({name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert python("-c", program).stdout == "{'optrace'}\n"


def test_a_tap_without_a_name_is_reported_and_raises_nothing(capsys):
    with optrace.capture(2):
        assert optrace.tap(np.ones(2), "name") == "name"
    assert "it has no name" in capsys.readouterr().err
    assert logged_ops() == []
