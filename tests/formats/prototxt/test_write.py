"""`optrace export --to prototxt`."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import optrace
from dtype_support import needs_dtype
from optrace.formats.prototxt.write import write_prototxt
from support import cli, rows, write

DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
]

FOREIGN = """
    op_name: "mix" op_type: ADDN supported_mlu_platform: [MLU370, MLU590] device: CMODEL
    input { id: "x" shape { dims: [2, 2] dim_stride: [1, 3] } dtype: DTYPE_INT31 layout: LAYOUT_NC
            position: -2 scale: 0.5 value_i: [1, 2, 0, -4, 32767, 5, 6, 0, 8, 32767] }
    input { id: "NULL" }
    input { id: "x" shape {} dtype: DTYPE_INT8_Q1_6 mlu_dtype: DTYPE_HALF is_cpu_scalar: true
            random_data { lower_bound: 9 upper_bound: -9 convert_dtype: true } }
    output { id: "NULL" }
    output { id: "x" shape { dims: 1 } dtype: DTYPE_COMPLEX_HALF value_f: [1, 2]
             thresholds { evaluation_threshold: [0.1, 0.2] evaluation_threshold_imag: [0.3, 0.4] } }
    output { id: "unused" shape { dims: 1 } dtype: DTYPE_FLOAT threshold_use: 0 }
    evaluation_criterion: [DIFF2, DIFF4]
    addn_param { num: 2 }
    pad_param { padding_param: [1] padding_value_hex: "FF" }
    handle_param { round_mode: ROUND_HALF_UP }
"""


def recorded(function, *args, **kwargs):
    with optrace.capture(2):
        function(*args, **kwargs)
    (case,) = optrace.load("gen_case")
    return case


def exported(case, encoding="auto"):
    path, notes = write_prototxt(case, Path("out"), encoding)
    (copy,) = optrace.load(path)
    return copy, "\n".join(notes)


@pytest.mark.parametrize("encoding", ["numbers", "hex", "file"])
@pytest.mark.parametrize("name", DTYPES)
def test_every_bit_survives(name, encoding):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    noise = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, 4096, np.uint8).view(dtype)
    x, y = noise[::2], np.array([0.1, 1, 100]).astype(dtype)
    copy, _ = exported(recorded(optrace.op("first")(lambda x, y: x.copy()), x, y), encoding)
    args, _ = copy.arguments()
    for ours, theirs in zip([*args, copy.result()], [x, y, x.copy()], strict=True):
        assert (ours.dtype, ours.strides, ours.tobytes()) == (dtype, theirs.strides, theirs.tobytes())


@pytest.mark.parametrize(("values", "expected"), [("text", "value_f: 0.1\n"), ("hex", '"3dcccccd"'), ("file", "path:")])
def test_the_command_writes_the_chosen_encoding(values, expected):
    recorded(optrace.op("negate", criteria={"diff3": 0})(lambda x: -x), np.array([0.1], "float32"))
    (row,) = rows("export", "--to", "prototxt", "--values", values, "-o", "out")
    assert expected in Path(row["path"]).read_text() and row["notes"] == []
    assert optrace.check(*optrace.load("out"), np.negative)


@pytest.mark.parametrize("encoding", ["numbers", "file"])
@needs_dtype("complex32")
def test_a_prototxt_survives_also_by_way_of_json(encoding):
    (case,) = optrace.load(write("mix.prototxt", FOREIGN))
    (as_json,) = optrace.load(case.save(Path("json")).path)
    for source in (case, as_json):
        copy, notes = exported(source, encoding)
        assert not notes
        assert exported(copy, "numbers")[0].record == case.record


def test_a_captured_call_replays():
    def kernel(x, k, y, bias=None, out=None, *, pad, mode):
        return x * k + y + sum(pad) + (mode == "Add"), x.sum().item()

    x = np.arange(12, dtype="float32").reshape(3, 4)
    copy, notes = exported(recorded(optrace.op(kernel), x.T, 2.5, x.T, None, pad=[1, 2], mode="Add"))
    assert "share memory" in notes and "Python number" in notes and "no default criterion" in notes
    assert copy.arguments()[0][0].strides == x.T.strides
    assert optrace.check(copy, kernel).status == "pass"
    assert optrace.check(copy, lambda x, y: (x + y, 66.0)).status == "fail"


def test_buffers_and_changed_inputs_become_outputs():
    def kernel(total, out, x):
        total += x
        out[:] = 2 * x

    op = optrace.op(args={"out": optrace.Arg(role="out")}, meta={"round_mode": "ROUND_TO_EVEN"})(kernel)
    copy, _ = exported(recorded(op, np.ones(3), np.empty(3), np.arange(3.0)))
    assert len(copy.record.args) == 2 and copy.record.params == {"round_mode": "ROUND_TO_EVEN"}
    assert optrace.check(copy, kernel).status == "pass"
    assert optrace.check(copy, lambda total, out, x: np.multiply(x, 2, out=out)).status == "fail"


def test_pytorch_views_replay():
    torch = pytest.importorskip("torch")

    @optrace.implements("kernel", framework="torch")
    def kernel(x, y):
        return torch.mul(x, y)

    x = torch.randn(2, 3, 4, 5, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    channels_last, broadcast = x.contiguous(memory_format=torch.channels_last), x[:1].conj().expand_as(x)
    copy, notes = exported(recorded(optrace.op(kernel), channels_last, broadcast))
    assert [tensor.strides for tensor in copy.record.tensors.values()] == [channels_last.stride(), broadcast.stride()]
    assert "conj" in notes and optrace.check(copy, kernel).status == "pass"


def test_what_is_lost_is_said():
    op = optrace.op("f", criteria={"cosine": 0.99}, meta={"owner": "x"})(lambda x, index, NULL: (x + 1, "text"))
    recorded(op, np.arange(4.0)[::-1], slice(2), NULL=np.ones(1))
    done = cli("export", "--to", "prototxt", "-o", "out")
    (copy,) = optrace.load("out")
    for loss in ("negative", "index is left out", "cosine", "owner", "'text'", "by keyword", "NULL is renamed"):
        assert loss in done.stderr and loss in copy.path.read_text()
    assert [x.tolist() for x in copy.arguments()[0]] == [[3, 2, 1, 0], [1]]


def test_a_tensor_that_the_call_put_into_an_argument_is_said_to_be_lost():
    def fill(cache, x):
        cache["key"] = -x
        return x + 1

    _, notes = exported(recorded(optrace.op(fill), {}, np.ones(2)))
    assert "put into cache.key is left out" in notes


def test_a_dtype_that_the_format_lacks_stops_only_its_case():
    with optrace.capture(2):
        for dtype in (ml_dtypes.float8_e5m2fnuz, np.float32):
            optrace.op("f")(np.copy)(np.ones(2, dtype))
    assert "float8_e5m2fnuz" in cli("export", "--to", "prototxt", "-o", "out", status=2).stderr
    assert len(optrace.load("out")) == 1


def test_inputs_without_values_get_ranges_and_seeds_of_their_own():
    op = optrace.op("f", args={"ids": optrace.Arg(range=(0, 3))})(lambda a, b, ids, unknown: a + b)
    with optrace.capture(1):
        op(np.ones(99), np.ones(99), np.ones(99, "int8"), np.ones(99, "int32"))
    copy, notes = exported(*optrace.load("gen_case"))
    a, b, ids, _ = copy.arguments()[0]
    assert not np.array_equal(a, b) and set(ids.tolist()) == {0, 1, 2}
    assert "unknown needs real values" in notes and "baseline_device: CPU" in copy.path.read_text()


def test_cases_of_one_name_are_all_kept():
    for folder in "ab":
        write(f"in/{folder}/case_0.prototxt", f'op_name: "../f" f_param {{ from: "{folder}" }}')
    for _ in range(2):
        cli("export", "in", "--to", "prototxt", "-o", "out")
    assert sorted(case.record.params["from"] for case in optrace.load("out")) == ["a", "b"]
