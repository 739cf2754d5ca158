"""The text format: its spellings, its mistakes, and the memory that parsing takes."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optrace
from optrace.model.errors import CaseError
from prototxt_support import CLEAN, load, scale, tensor


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# a case: {\n" + CLEAN.replace("\n", ' # value_f: 9 "\n'),
        " ".join(CLEAN.split()).replace(": ", ":"),
        CLEAN.replace(": ", " :\t").replace("{", "<").replace("}", ">;").replace('"', "'"),
        CLEAN.replace("DTYPE_FLOAT", "dtype_Float").replace("DIFF1", "diff1").replace("GPU", "gpu"),
        CLEAN.replace("DTYPE_FLOAT", "float32").replace("c0a", "C0A").replace('"scale"', '"sc" "\\141le"'),
        CLEAN.replace("DTYPE_FLOAT", "2").replace("LAYOUT_ARRAY", "5").replace("DIFF1", "6").replace("GPU", "2"),
        CLEAN.replace("value_f: 1\n  value_f: -2.5", "value_f: [1.0f, # one\n -25e-1]"),
        CLEAN.replace("  dtype: DTYPE_FLOAT\n  value_f: 1\n", "  value_f: 1,\n  dtype: DTYPE_FLOAT\n"),
        CLEAN[CLEAN.index("output") :] + CLEAN[: CLEAN.index("output")],
        CLEAN.replace('id: "x"', 'id: "x" index: 0'),
        CLEAN.replace("scale_param", "# #optrace: other_param { a: 1 }\n  #optrace: scale_param"),
    ],
    ids=[
        "windows",
        "comments",
        "one line",
        "angles",
        "case",
        "names",
        "numeric enums",
        "list",
        "split",
        "order",
        "index",
        "private",
    ],
)
def test_spelling_changes_nothing(text):
    case = load(text)
    assert case.record == load(CLEAN).record
    assert optrace.check(case, scale).status == "pass"
    assert optrace.check(case, lambda x, factor: x + factor).status == "fail"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    dims: 3", "    dim: 3", "5: shape has no field dim .*dims"),
        ("    dims: 3", "    dims: -3", "5: dims: -3 is negative"),
        ("    dims: 3", "    dims: 3 dims: 1099511627776", "4: .*past the limit"),
        ("    dims: 3", "    dims: 3 dim_stride: [1, 1]", "4: .*cannot have the strides"),
        ("FLOAT\n  value_f", "FLAOT\n  value_f", "8: dtype: unknown value DTYPE_FLAOT .*FLOAT"),
        ("FLOAT\n  value_f", "INT32\n  value_f", "9: value_f cannot hold int32; use value_i"),
        ("  dtype: DTYPE_FLOAT\n  value_f", "  value_f", "2: input has no dtype"),
        ("-2.5", "-2,5", "10: expected a field's name, found '5'"),
        ("-2.5", "2.5.1", "10: value_f: .*2.5.1"),
        ("-2.5", "", "10: expected a value for value_f"),
        ("  value_f: 4\n", "", r"9: float32\[3\] needs 3 of value_f, not 2"),
        ("c0a00000", "c0a000001", "18: value_h: .* does not fit in 32 bits"),
        ('"y"', '"y', "14: expected a value for id"),
        ('"x"', '"x" id: "z"', "3: input has id more than once"),
        ("output", "ouput", "13: the case has no field ouput .*output"),
        ("test_param", "Test_param", "21: the case has no field Test_param .*test_param"),
        ("test_param", "check_param", "21: the case has no field check_param .*test_param"),
        ("scale_param", "Handle_param { round_mode: 0 } scale_param", "20: .*Handle_param .*handle_param"),
        ("output", "quantized_output", "13: quantized_output is not supported"),
        ("DIFF1", "NRMSE", "22: error_func: NRMSE has no formula"),
        ("DIFF1", "[DIFF1, DIFF2]", "23: 2 criteria have 1 of error_threshold"),
        ("error_threshold: 0.003", "", "21: the criteria have no thresholds"),
        ("GPU\n}", "GPU", "21: the file ends before test_param is closed"),
        ("factor: 2", "a {" * 5000, "20: blocks nest deeper"),
        (CLEAN, "", "1: the case has no op_name"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(CaseError, match=f"^case.prototxt:{message}"):
        load(CLEAN.replace(old, new))


def test_latin1_is_named_unless_it_is_in_a_comment():
    Path("case.prototxt").write_bytes(f"# café\n{CLEAN}".encode("latin-1"))
    assert optrace.load("case.prototxt")[0].op == "scale"
    Path("case.prototxt").write_bytes(CLEAN.replace('"x"', '"café"').encode("latin-1"))
    with pytest.raises(CaseError, match=r"^case.prototxt:3: this is not UTF-8"):
        optrace.load("case.prototxt")


@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.text("{}[]<>:,\"'\\#-.09ax \n\0é", max_size=3))
def test_damage_gives_a_case_or_a_message(start, length, inserted):
    try:
        case = load(CLEAN[:start] + inserted + CLEAN[start + length :])
    except CaseError as error:
        assert re.match(r"case.prototxt:\d+: ", str(error))
    else:
        assert all(isinstance(x, np.ndarray) for x in case.arguments()[0])


@pytest.mark.parametrize("line", ["value_f: {}\n", "value_f:{} ", "value_f: {} # a comment\r\n"])
def test_memory_is_in_proportion_to_the_file(line):
    text = 'op_name: "f"' + tensor("input", [100_000], "".join(map(line.format, range(100_000))))
    load(text)
    tracemalloc.start()
    (case,) = optrace.load("case.prototxt")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * len(text)
    np.testing.assert_array_equal(case.arguments()[0][0], np.arange(100_000))
