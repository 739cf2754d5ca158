"""Reading mlu-ops cases, and replaying them."""

import re
import shutil
import struct
import subprocess
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import optrace
from optrace.model.errors import CaseError
from support import cli, rows

CLEAN = """op_name: "scale"
input {
  id: "x"
  shape: {
    dims: 3
  }
  layout: LAYOUT_ARRAY
  dtype: DTYPE_FLOAT
  value_f: 1
  value_f: -2.5
  value_f: 4
}
output {
  id: "y"
  shape: { dims: 3 }
  layout: LAYOUT_ARRAY
  dtype: DTYPE_FLOAT
  value_h: "40000000" value_h: "c0a00000" value_h: "41000000"
}
scale_param { factor: 2 }
test_param {
  error_func: DIFF1
  error_threshold: 0.003
  baseline_device: GPU
}
"""


def load(text):
    Path("case.prototxt").write_bytes(text.encode())
    (case,) = optrace.load("case.prototxt")
    return case


def tensor(side, dims, body="", dtype="FLOAT", strides=None, name=None):
    shape = f"dims: {list(dims)} dim_stride: {list(strides or ())}"
    return f'\n{side} {{ id: "{name or side}" shape {{ {shape} }} dtype: DTYPE_{dtype} {body} }}\n'


def values(dims, body, dtype="FLOAT", strides=None):
    (array,), _ = load('op_name: "f"' + tensor("input", dims, body, dtype, strides)).arguments()
    return array


def uniform(low, high, seed=233, more=""):
    return f"random_data {{ seed: {seed} lower_bound: {low} upper_bound: {high} distribution: UNIFORM {more} }}"


def scale(x, factor):
    return x * factor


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
    ],
    ids=["windows", "comments", "one line", "angles", "case", "names", "numeric enums", "list", "split", "order"],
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


@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.text("{}[]<>:,\"'\\#-.09ax \n\0é", max_size=3))
def test_damage_gives_a_case_or_a_message(start, length, inserted):
    try:
        case = load(CLEAN[:start] + inserted + CLEAN[start + length :])
    except CaseError as error:
        assert re.match(r"case.prototxt:\d+: ", str(error))
    else:
        assert all(isinstance(x, np.ndarray) for x in case.arguments()[0])


@pytest.mark.parametrize(
    ("dtype", "body", "expected"),
    [
        ("HALF", 'value_h: ["3c00", "1"]', np.array([1, 2**-24], "float16")),
        ("HALF", "value_i: [-16384, 49152]", np.array([-2, -2], "float16")),
        ("FLOAT", "value_i: [1065353216, -1073741824]", np.array([1, -2], "float32")),
        ("FLOAT", 'value_f: [9, 9] value_h: ["0", "7f800000"] path: "none"', np.array([0, np.inf], "float32")),
        ("DOUBLE", "value_f: [0.1, -inf]", np.array([np.float32(0.1), -np.inf], "float64")),
        ("DOUBLE", f"value_l: [{struct.unpack('q', struct.pack('d', -0.1))[0]}, 0]", np.array([-0.1, 0])),
        ("BFLOAT16", "value_ui: [16256, 49152]", np.array([1, -2], ml_dtypes.bfloat16)),
        ("FLOAT8_E4M3FN", "value_ui: [56, 192]", np.array([1, -2], ml_dtypes.float8_e4m3fn)),
        ("COMPLEX_FLOAT", "value_f: [1, 2, 3, 4]", np.array([1 + 2j, 3 + 4j], "complex64")),
        ("INT31", "value_i: [1, -1, 2, 3]", np.array([32770, -32765], "int32")),
        ("INT8", "value_l: [-128, 127]", np.array([-128, 127], "int8")),
        ("INT32", "value_i: [010, -0x10]", np.array([8, -16], "int32")),
        ("UINT64", f"value_ul: [{2**64 - 1}, 0]", np.array([2**64 - 1, 0], "uint64")),
        ("BOOL", f"value_i: [0, 2] {uniform(0, 1)}", np.array([False, True])),
    ],
)
def test_value_fields(dtype, body, expected):
    array = values([2], body, dtype)
    assert (array.dtype, array.tobytes()) == (expected.dtype, expected.tobytes())


def test_inputs_list_their_span_and_outputs_their_rows():
    x = tensor("input", [2, 2], "value_f: [0, 1, 2, 3, 4]", strides=[1, 3])
    case = load('op_name: "f" device: GPU' + x + tensor("output", [2, 2], "value_f: [0, 3, 1, 4]", strides=[1, 4]))
    assert case.arguments()[0][0].strides == (4, 12)
    assert optrace.check(case, np.copy).status == "pass"


def test_unused_last_rows_may_be_left_out():
    assert values([3, 2], "value_f: [1, 2, 3, 4]").tolist() == [[1, 2], [3, 4], [0, 0]]
    assert "'zero_rows': {'input': 1}" in cli("show", "case.prototxt").stdout
    with pytest.raises(CaseError, match="needs 6 of value_f, not 5"):
        values([3, 2], "value_f: [1, 2, 3, 4, 5]")


def test_value_files():
    data = np.array([1, 2, -1, 1], "<i2").tobytes()
    Path("a").write_bytes(data)
    Path("b.zst").write_bytes(zstandard.compress(data[:2]) + zstandard.compress(data[2:]))
    for name in ("a", "b.zst", "b"):
        assert values([4], f'path: "{name}"', "INT16").tolist() == [1, 2, -1, 1]
    assert values([2], 'path: "a"', "INT31").tolist() == [-32767, 32770]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", bytes(7), "has 7 bytes, not 8"),
        ("a.zst", zstandard.compress(bytes(1 << 24)), "unpacks to more than 8 bytes"),
        ("a.zst", zstandard.compress(bytes(4)), "unpacks to fewer than 8 bytes"),
        ("a.zst", bytes(8), "a.zst: zstd"),
        ("../outside", bytes(8), "outside the case's folder"),
    ],
    ids=["short", "bomb", "short zst", "no zst", "outside"],
)
def test_bad_value_files(name, content, message, monkeypatch):
    Path("folder").mkdir()
    monkeypatch.chdir("folder")
    Path(name).write_bytes(content)
    with pytest.raises(CaseError, match=message):
        values([2], f'path: "{name}"')


def test_uniform_values_are_upstreams():
    assert values([3], uniform(-10, 10)).tolist() == np.array([-9.96353, 2.966093, -8.879198], "f4").tolist()
    assert values([2], uniform(0.1, 0.1)).tolist() == [np.float32(0.1)] * 2
    assert values([2], uniform("-inf", "-inf")).tolist() == [-np.inf] * 2
    assert values([3], uniform(-10, 10), "INT32").tolist() == [-10, 2, -9]
    assert values([3], uniform(-10, 10), "INT8").tolist() == [-10, 3, -9]
    assert values([3], uniform(-10, 10, more="convert_dtype: 1"), "INT8").tolist() == [-10, 2, -9]
    assert values([3], uniform(-1.05, 1.05), "BOOL").tolist() == [True, False, False]
    assert values([3], "random_data {}").tolist() == values([3], uniform(-1, 1, seed=23)).tolist()


def test_strided_and_complex_tensors_take_their_places_in_the_stream():
    stream = values([200], uniform(-10, 10))
    expected = np.ndarray((3, 2, 4), "complex64", stream, strides=(8, 0, 160))
    np.testing.assert_array_equal(values([3, 2, 4], uniform(-10, 10), "COMPLEX_FLOAT", [1, 0, 20]), expected)
    windows = np.ndarray((9, 9), "float32", stream, strides=(4, 8))
    np.testing.assert_array_equal(values([9, 9], uniform(-10, 10), strides=[1, 2]), windows)


ORACLE = """
#include <cmath>
#include <cstdio>
#include <random>
template <class T> void draw(int seed, float low, float high) {
  std::minstd_rand0 engine(seed);
  std::uniform_real_distribution<T> uniform(low, std::nextafter(T(high), -T(INFINITY)));
  for (int i = 0; i < 200000; i++) { T x = uniform(engine); fwrite(&x, sizeof x, 1, stdout); }
}
int main() { %s }
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs libstdc++")
def test_uniform_values_match_libstdcxx():
    draws = [(kind, *rest) for kind in ("float", "double") for rest in ((23, 0.1, 100), (0, 5, -5), (-7, -1e-3, 0))]
    Path("draw.cpp").write_text(ORACLE % "".join("draw<{}>({}, {}, {});".format(*draw) for draw in draws))
    subprocess.run(["g++", "-ffp-contract=off", "draw.cpp", "-o", "draw"], check=True)
    ours = (values([200_000], uniform(low, high, seed), kind.upper()) for kind, seed, low, high in draws)
    assert np.array_equal(*map(memoryview, (b"".join(map(bytes, ours)), subprocess.check_output("./draw"))))


def test_gaussian_values():
    drawn = values([10_000], "random_data { distribution: GAUSSIAN mu: 9 mu_double: 5 sigma: 2 }")
    assert (drawn.mean(), drawn.std()) == pytest.approx((5, 2), abs=0.1)


def test_a_huge_random_case_is_not_drawn_to_be_shown():
    load('op_name: "f"' + tensor("input", [2**20, 2**19], uniform(0, 1)))
    assert rows("show", "case.prototxt")[0]["inputs"][0]["shape"] == [2**20, 2**19]


def test_descriptors_and_params():
    x = "layout: LAYOUT_NHWC onchip_dtype: DTYPE_INT8 position: -3 scale: 0"
    host = tensor("input", [], "is_cpu_scalar: 1 value_i: 7", "INT32")
    params = 'other_param { pad: 1 pad: 2 one: [3] mode: MAX on: true low: -inf s: "a#b" inner { k: 0.5 } }'
    case = load('op_name: "f" handle_param { round_mode: 0 }' + tensor("input", [1] * 4, x) + host + params)
    first, second = case.record.tensors.values()
    assert (first.layout, first.onchip_dtype, second.traits) == ("NHWC", "int8", ("host",))
    assert (first.quantisation.position, first.quantisation.scale, first.quantisation.offset) == (-3, 0, 0)
    seen = []
    optrace.check(case, lambda x, n, pad, one, mode, on, low, s, inner, round_mode: seen.extend(locals().values()))
    assert seen[1:10] == [7, [1, 2], [3], "MAX", True, -np.inf, "a#b", {"k": 0.5}, "ROUND_TO_EVEN"]


def test_oddities_of_real_files():
    misfit = tensor("input", [2, 3], f"layout: LAYOUT_NDHWC {uniform(1, 1)}", strides=[2, 1], name="x")
    empty, y = tensor("input", [0, 3], uniform(9, 1), name="x"), tensor("output", [2, 3], uniform(0, 1), name="x")
    case = load('op_name: "f" op_type: "F" evaluation_criterion: DIFF3 evaluation_threshold: 0' + misfit + empty + y)
    assert optrace.check(case, lambda a, b: np.vstack([a, b]), ref=lambda a, b: np.ones((2, 3), "float32"))


def test_thresholds_of_each_output():
    def output(name, body):
        return tensor("output", [1], f"value_f: [1, 1] {body}", "COMPLEX_FLOAT", name=name)

    case = load(
        'op_name: "f" device: GPU evaluation_criterion: MAXAPE'
        + output("a", "thresholds { evaluation_threshold: 0 evaluation_threshold_imag: 0.5 }")
        + output("b", "threshold_use: 0")
    )
    verdicts = [optrace.check(case, lambda a=a: list(np.array([[a], [9]], "complex64"))) for a in (1 + 1.4j, 1.1 + 1j)]
    assert [verdict.status for verdict in verdicts] == ["pass", "fail"]


def test_a_cpu_baseline_does_not_use_stored_outputs():
    case = load("device: CPU " + CLEAN)
    verdict = optrace.check(case, scale)
    assert verdict.status == "ran" and "baseline is CPU" in verdict.reason
    assert optrace.check(case, np.negative, ref=lambda x: -x).status == "pass"


def test_uniform_inputs_are_judged_by_stored_outputs():
    y = tensor("output", [3], "value_f: [9.96353, 2.966093, 8.879198]")
    case = load('op_name: "f" device: GPU' + tensor("input", [3], uniform(-10, 10)) + y)
    assert [optrace.check(case, f).status for f in (np.abs, np.negative)] == ["pass", "fail"]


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
