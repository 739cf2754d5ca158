"""JSON suites: reading them, and replaying their ordinary cases."""

import json
from pathlib import Path

import numpy as np
import pytest

import optrace
from optrace.model.errors import CaseError
from support import cli, rows, statuses, write

CLEAN = """{"test_cases": [{
  "case_index": 7,
  "case_name": "tiny",
  "operation": "Scale",
  "input_tensors": [{
    "name": "input0",
    "shape": [60, 40],
    "dtype": "int32",
    "format": "ND", "need_trans": false,
    "data_range": {"min": -3, "max": 3}}],
  "output_tensors": [{"name": "output0", "shape": [60, 40], "dtype": "int32"}],
  "view_shape": [""], "tile_shape": [2, 4],
  "params": {"factor": 2, "mode": "007"}
}]}
"""

KERNELS = """
    import optrace

    @optrace.implements("Scale", dtypes=["int32"])
    def right(x, factor):
        return x * factor

    @optrace.implements("Scale", dtypes=["float16"])
    def wrong(x, factor):
        return x + factor
"""
REFERENCE = "def Scale(x, factor): return x * factor"


def load(text):
    Path("suite.json").write_bytes(text.encode())
    (case,) = optrace.load("suite.json")
    return case


def suite_of(*texts):
    return json.dumps({"test_cases": [json.loads(text)["test_cases"][0] for text in texts]}, indent=1)


def drawn(dtype, low, high):
    text = CLEAN.replace("int32", dtype).replace('"min": -3, "max": 3', f'"min": {low}, "max": {high}')
    return load(text).arguments()[0][0]


def modules():
    return "--impl", write("kernels.py", KERNELS), "--ref", write("reference.py", REFERENCE)


def test_the_implementation_gets_the_inputs_and_the_params_that_it_names():
    case, seen = load(CLEAN), []
    optrace.check(case, lambda x, mode, tile_shape, view_shape: seen.extend([x.shape, mode, tile_shape, view_shape]))
    assert (case.op, case.id, seen) == ("Scale", "7_tiny", [(60, 40), "007", [2, 4], [None]])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        json.dumps(json.loads(CLEAN), sort_keys=True, indent="\t"),
        CLEAN.replace("int32", "INT32"),
        CLEAN.replace("[60, 40]", '["60", 40.0]').replace("-3", '"-3"').replace(": 7", ': "7"'),
        CLEAN.replace('"case_index"', '"owner": {"op": NaN}, "index": 0, "case_index"'),
    ],
    ids=["windows", "sorted", "capitals", "quoted numbers", "unknown keys"],
)
def test_spelling_changes_nothing(text):
    ours, clean = load(text), load(CLEAN)
    assert (ours.id, ours.record) == (clean.id, clean.record)
    np.testing.assert_array_equal(ours.arguments()[0], clean.arguments()[0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('    "dtype": "int32"', '    "dtype": "int23"', "8: unknown dtype 'int23'"),
        ('"operation"', '"operaton"', "1: 'operation' is missing.*operaton"),
        ("[60, 40],\n", '[""],\n', "7: the shape of input0 is left blank"),
        ("[60, 40],\n", "[60, -40],\n", "7: .*negative"),
        ("[60, 40],\n", "[60, 1e15],\n", "7: .*past the limit"),
        ('"min": -3', '"min": 4', "10: .*nothing to draw from min 4 to max 3"),
        ('"min": -3', '"min": "nan"', "10: int32 cannot hold nan"),
        ('"factor": 2', '"world_size": 0', "13: world_size: .*>= 1"),
        ('"factor": 2', '"world_size": 99999', "13: world_size: .*<= 1024"),
        ('"factor": 2', '"factor": 2, "factor": 3', "13: 'factor' is given twice"),
        ('"tiny",', '"tiny", // small', "3: this is not JSON.*no comments"),
        ('"007"}', '"007",}', "13: this is not JSON.*comma"),
        (CLEAN, '{"test_cases": []}', "1: the suite is empty"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(CaseError, match=f"^suite.json:{message}"):
        load(CLEAN.replace(old, new))


def test_ranges():
    assert set(drawn("int32", -3, 3).flat) == {-3, -2, -1, 0, 1, 2}
    assert set(drawn("uint8", -5, 2).flat) == {0, 1}
    assert set(drawn("bool", 0, 1).flat) == {False, True}
    assert set(drawn("fp32", 2.5, 2.5).flat) == {2.5}
    assert set(drawn("fp16", '"-Inf"', '""').flat) == {-np.inf}
    assert np.isnan(drawn("bf16", '"nan"', '"nan"')).all()
    for low, high, ends in [(5, 7, (5, 7)), ('""', '""', (-1, 1)), (0, '""', (0, 1))]:
        values = drawn("float32", low, high)
        assert (values.min(), values.max()) == pytest.approx(ends, abs=0.01)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "expected"),
    [
        ("int4", -3, 100, range(-3, 8)),
        ("int4", -100, 2, range(-8, 2)),
        ("int2", -9, 9, range(-2, 2)),
        ("uint4", 10, 100, range(10, 16)),
        ("int31", 2**30 - 2, 2**31, range(2**30 - 2, 2**30)),
    ],
)
def test_a_range_is_cut_to_the_bits_of_its_dtype(dtype, low, high, expected):
    assert set(drawn(dtype, low, high).astype(int).flat) == set(expected)


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("int4", 8, 16), ("int4", 9, 9), ("int8", 2.5, 2.5), ("int8", 0.2, 0.8)]
)
def test_a_range_without_a_number_of_its_dtype_is_an_error(dtype, low, high):
    with pytest.raises(CaseError, match=f"suite.json:10: data_range: {dtype} "):
        drawn(dtype, low, high)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"min": -3, "max": 3', '"low": 100, "high": 200', "10: data_range has no key 'low': write 'min'"),
        ('"max"', '"Max"', "10: data_range has no key 'Max': write 'max'"),
        ('"max": 3', '"max": 3, "step": 2', "10: data_range has no key 'step': its keys are min, max"),
        ('"data_range"', '"dataRange"', "10: a tensor has no key 'dataRange': write 'data_range'"),
        ('"format"', '"strides": [1, 60], "format"', "9: a tensor has no key 'strides'"),
        ('"output0"', '"output0", "values": [1]', "11: a tensor has no key 'values'"),
        ('"params"', '"param"', "13: 'param' is not understood here: write 'params'"),
        ('"params"', '"attrs"', "13: 'attrs' .*write 'params'"),
        ('"output_tensors"', '"outputs"', "11: 'outputs' .*write 'output_tensors'"),
        ('"tile_shape"', '"TileShape"', "12: 'TileShape' .*write 'tile_shape'"),
        ('"factor"', '"worldSize"', "13: 'worldSize' .*write 'world_size'"),
        ('"params"', '"world_size": 2, "params"', "13: 'world_size' .*in 'params'"),
        ('"params"', '"data_range": {"min": 5}, "params"', "13: 'data_range' .*in each input tensor"),
        ('"params"', '"atol": 0, "params"', "13: 'atol' .*--criteria"),
        ("\n}]}", '\n}], "params": {"factor": 3}}', "14: 'params' .*in each case"),
        ("\n}]}", '\n}], "test_cases2": []}', "14: 'test_cases2' .*one list"),
    ],
    ids=lambda text: text[:20],
)
def test_a_key_that_was_meant_to_count_is_named(old, new, message):
    with pytest.raises(CaseError, match=f"^suite.json:{message}"):
        load(CLEAN.replace(old, new))


def test_nan_against_a_number_fails():
    case = load(CLEAN.replace("int32", "float32").replace("-3", '"nan"'))
    assert optrace.check(case, np.nan_to_num, ref=np.copy).status == "fail"


def test_implementations_are_chosen_by_operation_and_dtype():
    others = (CLEAN.replace("int32", "float16"), CLEAN.replace("int32", "bfloat16"), CLEAN.replace("Scale", "Shift"))
    verdicts = rows("replay", write("suite.json", suite_of(CLEAN, *others)), *modules(), status=1)
    assert [row["status"] for row in verdicts] == ["pass", "fail", "error", "error"]
    assert "not for bfloat16" in verdicts[2]["reason"] and "Shift is not implemented" in verdicts[3]["reason"]
    assert len({row["id"] for row in verdicts}) == 4


def test_a_bad_case_stops_no_other():
    write("suite.json", suite_of(CLEAN.replace("int32", "int23"), CLEAN))
    done = cli("replay", "suite.json", *modules(), status=2)
    assert "unknown dtype 'int23'" in done.stderr and "1 pass" in done.stdout


def test_json_path_names_a_file_or_a_folder(monkeypatch):
    for name in ("b", "C", "a"):
        write(f"suites/{name}.json", CLEAN)
    assert statuses(*modules(), JSON_PATH="suites/a.json") == ["pass"]
    monkeypatch.setenv("JSON_PATH", "suites")
    for _ in range(2):
        assert [case.path.stem for case in optrace.load()] == ["a", "b", "C"]


def test_without_json_path_cases_are_where_capture_puts_them(monkeypatch):
    write("elsewhere/gen_case/a.json", CLEAN)
    monkeypatch.setenv("GEN_CASE_DIR", "elsewhere")
    assert [case.id for case in optrace.load()] == ["7_tiny"]


@pytest.mark.parametrize(("path", "cause"), [("missing", "no such file"), ("empty", "there are no cases")])
def test_having_nothing_to_run_is_a_failure(path, cause):
    Path("empty").mkdir()
    assert f"{path}: {cause}" in cli("replay", *modules(), status=2, JSON_PATH=path).stderr
