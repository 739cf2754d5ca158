"""mlu-ops' parser accepts every export, and optrace still reads all of it."""

from pathlib import Path

import numpy as np
import pytest

import optrace
from support import cli, hand_written, record, rows, write


def export(path):
    """Return the exported case, its text without comments as another parser sees it, and the notes."""
    (row,) = rows("export", path, "--to", "prototxt", "-o", "out")
    lines = Path(row["path"]).read_text().splitlines()
    official_text = " ".join(line.strip() for line in lines if not line.strip().startswith("#"))
    (copy,) = optrace.load(row["path"])
    return copy, official_text, " ".join(row["notes"])


def test_an_aten_case_has_no_block_of_its_own_and_still_replays():
    torch = pytest.importorskip("torch")
    x = torch.arange(6.0).reshape(2, 3)
    with optrace.capture(2, hooks=["torch"]):
        torch.add(x, x + 0, alpha=3)
    (case,) = [case for case in optrace.load() if case.record.kwargs]
    copy, official_text, notes = export(case.path)
    assert "aten_add_Tensor_param" not in official_text and "aten_add_Tensor_param" in notes
    assert optrace.check(copy, lambda x, y, alpha=1: x + alpha * y).status == "pass"
    assert optrace.check(copy, lambda x, y: x + y).status == "fail"


@pytest.mark.parametrize(
    ("op", "params", "official_block"),
    [
        ("log", {"log_base": "MLUOP_LOG_2", "prefer": 1}, "log_param { log_base: MLUOP_LOG_2 prefer: 1 }"),
        ("log", {"log_base": 2, "eps": 0.5, "prefer": 7}, "log_param { log_base: 2 }"),
        ("log", {"log_base": "two", "prefer": 1}, ""),
        ("log", {"prefer": 1}, ""),
        (
            "fft",
            {"n": [4, 8], "rank": [2], "direction": 0.5, "scale_factor": 1},
            "fft_param { n: 4 n: 8 scale_factor: 1 }",
        ),
        ("fill", {"value_hex": "FF", "version": 2**31, "value": None}, 'fill_param { value_hex: "FF" }'),
        ("lgamma", {"inplace": "TRUE"}, "lgamma_param { }"),
        ("mine", {"text": "a\n#b", "inner": {"dict": {"k": [1, 2]}}, "name": "NAN"}, ""),
    ],
)
def test_only_what_the_schema_has_stands_outside_comments(op, params, official_block):
    copy, official_text, _ = export(hand_written(op=op, params=params))
    assert official_text.partition("test_param")[0].strip() == f'op_name: "{op}" {official_block}'.strip()
    assert copy.record.params == params


def test_an_op_type_in_the_meta_is_written():
    case = record(optrace.op("abs", meta={"op_type": "abs"})(np.abs), np.ones(2))
    _, official_text, notes = export(case.path)
    assert official_text.startswith('op_name: "abs" op_type: ABS ') and "op_type" not in notes


def test_remarks_that_the_schema_lacks_are_kept_in_comments():
    fields = 'op_type: MINE api_name: "MINE" supported_mlu_platform: MLU999 runtime_env { dl_framework: "PT" }'
    (case,) = optrace.load(write("a.prototxt", f'op_name: "mine" {fields}'))
    copy, official_text, _ = export(case.path)
    assert official_text.startswith('op_name: "mine" api_name: "MINE" runtime_env { dl_framework: "PT" } test_param')
    assert copy.record.meta["prototxt"]["node"] == case.record.meta["prototxt"]["node"]


@pytest.mark.parametrize("tensor", [{"shape": [2**31]}, {"shape": [2], "strides": [2**31]}])
def test_a_size_past_32_bits_is_refused(tensor):
    path = hand_written(args=[{"tensor": "x"}], tensors={"x": tensor})
    assert "32 bits" in cli("export", path, "--to", "prototxt", "-o", "out", status=2).stderr
