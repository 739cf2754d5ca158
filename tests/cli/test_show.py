"""`optrace show` says all that a case holds."""

import numpy as np
import pytest

import optrace
from support import ROOT, cli, hand_written, record, rows

X = np.float32([[1, 0, np.nan], [-3, np.inf, 6]])


def scale(x, factor, how="near"):
    return x * factor


def test_arguments_descriptors_and_call_site():
    text = cli("show", record(scale, X.T, 2, how="far").path).stdout
    assert text.startswith("scale(x, 2, how='far') -> result\n")
    assert "  x: float32[3, 2] strides [1, 3]\n      min -3  max 6  mean 1  zeros 1  nan 1  inf 1\n" in text
    assert "support.py:" in text


def test_json_has_the_statistics():
    (row,) = rows("show", record(scale, X, 2).path)
    assert (row["op"], row["status"], row["calls"], row["inputs"][0]["shape"]) == ("scale", "ok", 1, [2, 3])
    assert row["outputs"][0]["statistics"] == {"min": -6, "max": 12, "mean": 2, "zeros": 1, "nan": 1, "inf": 1}


def test_counts_are_not_rounded():
    assert "zeros 1,234,567 " in cli("show", record(lambda x: None, np.zeros(1_234_567, np.int8)).path).stdout


def test_values_that_were_not_kept():
    assert "no values: mode 1" in cli("show", record(scale, X, 2, mode=1).path).stdout


def test_an_input_is_shown_before_and_after_the_call():
    (row,) = rows("show", record(lambda x: x.fill(5), np.ones(2)).path)
    assert [row[side][0]["statistics"]["mean"] for side in ("inputs", "changed")] == [1, 5]


def test_a_case_by_its_id_with_its_exception():
    with optrace.capture(2, dir="."), pytest.raises(ValueError, match="broadcast"):
        optrace.op(scale)(X, X.T)
    assert "raised:   ValueError: operands could not" in cli("show", optrace.load()[0].id).stdout
    assert "scale_0: no such file" in cli("show", "scale_0", status=2).stderr


@pytest.mark.parametrize("x", [np.zeros((0, 3)), np.array(2j), np.broadcast_to(np.int8(3), (4, 4)), np.array([None])])
def test_unusual_tensors(x):
    assert f"{list(x.shape)}" in cli("show", record(lambda x: x, x).path).stdout


def test_a_tensor_too_large_for_32_bit_indices_is_pointed_out():
    case = hand_written(args=[{"tensor": "x"}], tensors={"x": {"shape": [2**16, 2**15]}})
    assert "too many for 32-bit indices" in cli("show", case).stdout


def test_each_case_of_a_suite():
    suite = ROOT / "examples/collectives/suite.json"
    assert [row["id"] for row in rows("show", suite)] == [case.id for case in optrace.load(suite)]
    assert "world_size: " in cli("show", suite).stdout


def test_an_altered_value_file_is_named():
    case = record(lambda x: None, np.ones(1000))
    next(case.path.parent.glob("data/*")).write_bytes(bytes(8000))
    assert "does not match its hash" in cli("show", case.path, status=2).stderr


def test_an_unreadable_file_is_a_row():
    case = record(lambda x: None, np.ones(1000))
    for damaged in (next(case.path.parent.glob("data/*")), case.path):
        damaged.write_bytes(b"{")
        (row,) = rows("show", case.path, status=2)
        assert damaged.name in row["reason"]
