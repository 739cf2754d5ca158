"""`optrace reduce`. The smallest failing sizes are read off the kernels' code."""

import numpy as np
import pytest

import optrace
from replay_support import normal
from support import ROOT, cli, hand_written, python, record, rows, statuses, write

FLAGS = ("--impl", "kernel.py", "--ref", "reference.py")


def planted(parameters, right, wrong, *args, hints=None, mode=2, header="import numpy as np"):
    """The case of `f(*args)`. `right` and `wrong` are the bodies of the reference and of the kernel."""
    for name, body in (("reference.py", right), ("kernel.py", wrong)):
        write(name, f"{header}\ndef f({parameters}):\n" + "".join(f"    {line}\n" for line in body.split("\n")))
    exec(f"{header}\ndef f({parameters}): {right}", scope := {"__name__": "model"})
    return record(optrace.op(args=hints)(scope["f"]), *args, mode=mode)


def reduced(case, *flags):
    (row,) = rows("reduce", case.path, *(flags or FLAGS), "-o", "small")
    (small,) = optrace.load(row["path"])
    return row, {name: tensor.shape for name, tensor in small.record.tensors.items()}, small


def test_it_says_what_mattered_and_the_small_case_fails_by_itself():
    wrong = "return 2 * (x.ravel('K').reshape(x.shape) if x.shape[1] > 32 else x)"
    case = planted("x", "return 2 * x", wrong, normal(200, 90).T)
    printed = cli("reduce", case.path, *FLAGS, "-o", "small").stdout
    assert "needs a non-contiguous x" in printed
    assert "needs dim 1 of at least 33 in x" in printed
    assert "float32[90, 200] strides [1, 90] -> float32[2, 33] strides [1, 2]" in printed
    assert statuses("small", "--impl", "kernel.py", status=1) == ["fail"]
    assert statuses("small", "--impl", "reference.py") == ["pass"]


def test_sizes_that_are_equal_by_chance_shrink_apart():
    case = planted("a, b", "return a @ b", "return a[:, :20] @ b[:20]", normal(64, 64), normal(64, 64) + 1, mode=1)
    assert reduced(case)[1] == {"a": (1, 21), "b": (21, 1)}


def test_a_count_and_an_output_buffer_follow_their_tensor():
    hints = {"out": optrace.Arg(role="out")}
    wrong = "out[: min(n, 10)] = x[:10]"
    case = planted("x, out, n", "out[:] = x", wrong, normal(500), np.zeros(500, np.float32), 500, hints=hints)
    printed = cli("reduce", case.path, *FLAGS, "-o", "small").stdout
    assert "n: 500 -> 11" in printed
    assert "1 of 11 elements left unwritten" in printed


def test_indices_stay_valid_and_one_that_matters_is_named():
    ids = np.random.default_rng(0).integers(0, 90, 40)
    row, shapes, _ = reduced(planted("table, ids", "return table[ids]", "return table[ids % 16]", normal(90, 8), ids))
    assert shapes == {"table": (17, 1), "ids": (1,)}
    assert row["needs"] == ["needs dim 0 of at least 17 in table", "needs ids[0] = 16"]


def test_alignment_is_kept_only_if_it_matters():
    wrong = "return x + y + (x.ctypes.data % 16 != 0)"
    row, _, small = reduced(planted("x, y", "return x + y", wrong, normal(101)[1:], normal(102)[2:]))
    assert row["needs"] == ["needs x to start 4 bytes past an aligned address"]
    assert [tensor.offset for tensor in small.record.tensors.values()] == [4, 0]


def test_another_kind_of_failure_is_not_followed():
    wrong = "if len(x) < 10: raise IndexError\nif len(x) < 30: return x\nraise ValueError(len(x))"
    row, shapes, _ = reduced(planted("x", "return -x", wrong, normal(1000)))
    assert (row["status"], shapes) == ("error", {"x": (30,)})
    assert row["reason"].startswith("ValueError: 30")


def test_the_reference_sets_the_limits():
    right = "assert len(x) % 12 == 0; return -x"
    assert reduced(planted("x", right, "return x", normal(96)))[1] == {"x": (12,)}


def test_a_crash_needs_no_reference():
    wrong = "if len(x) > 5: ctypes.string_at(0)\nreturn x"
    case = planted("x, y", "return x", wrong, normal(300), normal(300), header="import ctypes")
    row, shapes, _ = reduced(case, "--impl", "kernel.py")
    assert (row["status"], shapes) == ("crash", {"x": (6,), "y": (6,)})


def test_a_hang_is_reduced():
    case = planted("x", "return x", "while len(x) > 1: time.sleep(1)\nreturn x", normal(50), header="import time")
    row, shapes, _ = reduced(case, *FLAGS, "--timeout", 1)
    assert (row["reason"], shapes) == ("ran past the timeout of 1 s", {"x": (2,)})


def test_a_failure_that_earlier_tries_caused_is_not_reported():
    wrong = "seen.append(len(x))\nreturn -x if max(seen) < 50 else x"
    row, shapes, _ = reduced(planted("x", "return -x", wrong, normal(100), header="seen = []"))
    assert (row["finished"], row["needs"], shapes) == (False, [], {"x": (100,)})
    assert statuses("small", *FLAGS, status=1) == ["fail"]


def test_at_the_end_of_the_budget_a_failing_case_is_still_written():
    row, shapes, _ = reduced(planted("x", "return -x", "return x", normal(100)), *FLAGS, "--budget", 0)
    assert (row["finished"], row["needs"], shapes) == (False, [], {"x": (100,)})
    assert statuses("small", *FLAGS, status=1) == ["fail"]


def test_a_tensor_set_is_left_whole():
    weights = optrace.TensorSet([optrace.Descriptor("float32", (4,)), optrace.Descriptor("float32", (30,))])
    case = planted("x, w", "return x + w[1][-1]", "return w[1][-1] - x", normal(30), weights)
    shapes = {"x": (1,), "w.packed_bytes": (136,), "w.members[0]": (4,), "w.members[1]": (30,)}
    assert reduced(case)[1] == shapes


def test_a_prototxt_case_keeps_its_named_outputs():
    tensor = '{{ id: "{}" shape {{ dims: 40 dims: 100 }} layout: LAYOUT_ARRAY dtype: DTYPE_FLOAT }}'
    write("f.prototxt", f'op_name: "f" input {tensor.format("x")} output {tensor.format("y")}')
    write("reference.py", "def f(x): return -x")
    write("kernel.py", "def f(x, y): y[:, :16] = -x[:, :16]")
    (case,) = optrace.load("f.prototxt")
    assert reduced(case)[1] == {"x": (1, 17)}
    (row,) = rows("replay", "small", "--impl", "kernel.py", status=1)
    assert "left unwritten" in row["reason"]


def test_an_aten_op_is_its_own_reference():
    torch = pytest.importorskip("torch")
    a, b = torch.ones(40, 50), torch.ones(50, 60)
    with optrace.capture(1, dir=".", hooks=["torch"]):
        a @ b
    write("kernel.py", "import optrace\noptrace.implements('aten.mm')(lambda a, b: a[:, :8] @ b[:8])")
    (case,) = optrace.load("gen_case")
    assert reduced(case, "--impl", "kernel.py")[1] == {"self": (1, 9), "mat2": (9, 1)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--impl", "reference.py", "--ref", "reference.py"), "does not fail"),
        (("--impl", "kernel.py"), "pass a --ref"),
        (("--impl", "missing.py"), "no such file"),
    ],
)
def test_what_cannot_be_reduced_is_explained(flags, message):
    case = planted("x", "return -x", "return x", normal(10))
    assert message in cli("reduce", case.path, *flags, "-o", "small", status=2).stderr


def test_a_collective_case_is_declined():
    write("kernel.py", "def f(): pass")
    done = cli("reduce", hand_written(world_size=2), "--impl", "kernel.py", "-o", "small", status=2)
    assert "collective" in done.stderr


def test_planted_bugs_in_large_cases():
    done = python("-m", "benchmarks.planted_bugs", "--only", "value", "aliasing", PYTHONPATH=ROOT)
    value, aliasing = done.stdout.splitlines()[1:3]
    assert value.split()[1:4] == ["1,048,576", "1", "1"]
    assert "needs x[0, 0] = 120.0" in value
    assert aliasing.split()[1:4] == ["2,000,000", "130", "130"]
    assert "needs target and source to share memory" in aliasing
    assert "2 of 2 scripts failed without optrace, and passed" in done.stdout


@pytest.mark.parametrize("divisor", [1e-8, 0])
def test_a_value_that_only_makes_the_error_larger_is_not_said_to_be_needed(divisor):
    weights, divisors = normal(24, 16).T, np.ones((16, 24), np.float32)
    divisors[1::2] = divisor
    with np.errstate(all="ignore"):
        case = planted("p, b", "p += 1 / b", "q = np.ascontiguousarray(p); q += 1 / b", weights, divisors)
    row, _, _ = reduced(case)
    assert "needs a non-contiguous p" in row["needs"]
    assert [need for need in row["needs"] if "=" in need or "values" in need] == []
