"""JSON cases as people type and save them."""

import json
from pathlib import Path

import numpy as np
import pytest

import optrace
from optrace.model.errors import CaseError
from store_support import LFS_POINTER
from support import record, write

CASE = """{
 "format": 1,
 "op": "scale",
 "args": [{"tensor": "x"}, 2],
 "criteria": {"diff1": 0.001},
 "tensors": {
  "x": {
   "dtype": "float32",
   "shape": [2, 2],
   "values": [[1, 2.5], [-3, 4]]
  }
 },
 "outcome": {
  "result": {"tensor": "y"},
  "tensors": {"y": {"dtype": "float32", "shape": [2, 2], "values": [2, 5, -6, 8]}}
 }
}
"""


def load(text):
    Path("case.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    (case,) = optrace.load("case.json")
    return case


@pytest.mark.parametrize(
    "text",
    [
        CASE,
        "\ufeff" + CASE.replace("\n", "\r\n"),
        json.dumps(json.loads(CASE), sort_keys=True, indent="\t"),
        CASE.replace("float32", "Float32").replace("diff1", "DIFF1"),
        CASE.replace("float32", "torch.FP32").replace("2.5", "25E-1"),
    ],
    ids=["clean", "windows", "sorted", "capitals", "other names"],
)
def test_spelling_changes_nothing(text):
    case = load(text)
    (x, factor), _ = case.arguments()
    assert (x.dtype, x.tolist(), factor) == (np.float32, [[1, 2.5], [-3, 4]], 2)
    assert optrace.check(case, np.multiply).status == "pass"
    assert optrace.check(case, np.add).status == "fail"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('   "dtype": "float32"', '   "dtype": "flaot32"', ":8: unknown dtype 'flaot32'.*float32"),
        ('   "shape"', '   "shpae"', ":9: .*unknown field `shpae`"),
        ("[2, 2],\n", '["2", 2],\n', ":9: Expected `int`, got `str`"),
        ("[2, 2],\n", "[2, -2],\n", ":11: .*negative size"),
        ("4]]\n", "4]],\n", ":11: .*trailing comma"),
        ('"scale",', '"scale", // doubles', ":3: .*malformed.*JSON has no comments"),
        ("2.5", "NaN", ':10: .*malformed.*write "nan"'),
        ("2.5", "-Infinity", ':10: .*malformed.*"-inf" in quotes'),
        ('"op"', "'op'", ":3: .*plain double quotes"),
        ("{\n", "```json\n{\n", ":1: .*code fence"),
        (' "tensors": {\n', ' "criteria": {"diff1": 9},\n "tensors": {\n', ":6: 'criteria' is given twice"),
        ("0.001}", '0.001, "diff1"\n : 9}', ":5: 'diff1' is given twice"),
        ('"shape": [2, 2],\n', '"shape": [2, 2], "values": [0, 0, 0, 0],\n', ":10: 'values' is given twice"),
        ('{"y": {', '{"y": {}, "\\u0079": {', ":15: 'y' is given twice"),
        ("diff1", "dif1", ":5: unknown metric 'dif1'"),
        ('{"tensor": "x"}', '{"tensor": "X1"}', ":4: there is no tensor called 'X1'"),
        (' "format": 1,\n', "", ": .*missing required field `format`"),
        (CASE[-20:], "", ": the file is truncated"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(CaseError, match=f"^case.json{message}"):
        load(CASE.replace(old, new))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf16_is_refused_by_name(encoding):
    with pytest.raises(CaseError, match="UTF-16"):
        load(CASE.encode(encoding))


@pytest.mark.parametrize("name", ["café", "élan", "é"])
def test_latin1_is_refused_by_name(name):
    with pytest.raises(CaseError, match=r"^case.json:3: this is not UTF-8"):
        load(CASE.replace("scale", name).encode("latin-1"))


def test_a_key_repeated_in_a_recorded_case_is_named():
    path = record(lambda x, how: -x, np.ones(3), how="a:b").path
    path.write_text(path.read_text().replace(' "tensors"', ' "op": "other",\n "tensors"', 1))
    with pytest.raises(CaseError, match="'op' is given twice"):
        optrace.load(path)


@pytest.mark.parametrize("name", ["a.json", "a.prototxt", "a.unfinished.json"])
def test_a_git_lfs_pointer_is_named(name):
    write("cases/good.json", CASE)
    write(f"cases/{name}", LFS_POINTER)
    with pytest.raises(CaseError, match=f"{name}: this is a Git LFS pointer"):
        optrace.load("cases")


def test_only_a_head_that_was_cut_short_is_passed_over():
    write("cases/good.json", CASE)
    write("cases/a.unfinished.json", CASE[:30])
    assert len(optrace.load("cases")) == 1
    write("cases/a.unfinished.json", "<html>Not found</html>")
    with pytest.raises(CaseError, match=r"a\.unfinished\.json:1"):
        optrace.load("cases")


@pytest.mark.parametrize(
    ("dtype", "values", "message"),
    [
        ("float16", [1, 2, 3, 1e6], "1000000.0 does not fit in float16"),
        ("int8", [1, 2, 3, 200], "200 does not fit in int8"),
        ("bool", [0, 1, 1, 2], "2 does not fit in bool"),
        ("int32", [1, 2, 3, 4.5], "4.5 is no integer"),
        ("float32", [1, 2, 3, None], 'write NaN as "nan"'),
        ("float32", [[1, 2, 3], [4]], r"needs numbers of shape \[2, 2\]"),
    ],
)
def test_values_are_never_bent_to_fit(dtype, values, message):
    fields = json.loads(CASE)
    fields["tensors"]["x"] |= {"dtype": dtype, "values": values}
    with pytest.raises(CaseError, match=f"^case.json: the values of x: .*{message}"):
        load(json.dumps(fields)).arguments()


def test_special_values_in_any_letter_case():
    (x, _), _ = load(CASE.replace("[[1, 2.5], [-3, 4]]", '["NaN", "-Infinity", "0X3F800000", "2.5"]')).arguments()
    np.testing.assert_array_equal(x.ravel(), [np.nan, -np.inf, 1, 2.5])
