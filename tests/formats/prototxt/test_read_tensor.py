"""Reading a tensor's description, and its values from the text or from a file."""

from pathlib import Path

import numpy as np
import pytest
import zstandard

import optrace
from optrace.model.errors import CaseError
from prototxt_support import load, tensor, values
from support import cli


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
        ("a.zst", bytes(8), "a.zst cannot be unpacked: zstd"),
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
