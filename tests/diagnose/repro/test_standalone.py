"""`optrace repro`. Scripts run in a Python that has the frameworks, but neither optrace nor its libraries."""

import ast
import re
import runpy
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import optrace
from repro_support import bare, fails_until_fixed
from support import ROOT, cli, hand_written, python, record, rows, write

X = np.random.default_rng(0).standard_normal((3, 20), np.float32)


def f(x):
    return -x


def test_the_bare_python_lacks_optrace_and_its_libraries():
    assert bare("-c", "import numpy").returncode == 0
    for name in ("optrace", "msgspec", "xxhash", "ml_dtypes"):
        assert "ModuleNotFoundError" in bare("-c", f"import {name}").stderr


@pytest.mark.parametrize(
    ("wrong", "shown"),
    [
        ("def f(x): return x", "FAIL f: result: 60 of 60 elements wrong"),
        ("def f(x): x *= -1; return x", "the input x changed"),
        ("def f(x): raise KeyError('tile')", "ERROR f: KeyError: 'tile'"),
        ("import ctypes\ndef f(x): ctypes.string_at(0)", "CRASH f: killed its process with SIGSEGV"),
        ("import os\ndef f(x): os._exit(0)", "CRASH f: ended its process with exit code 0"),
        ("import time\ndef f(x): time.sleep(60)", "CRASH f: ran past the timeout of 1 s"),
    ],
)
def test_each_kind_of_failure_shows(wrong, shown):
    assert shown in fails_until_fixed(record(f, X), wrong, "def f(x): return -x", "--timeout", 1)


@pytest.mark.parametrize(
    ("wrong", "shown"),
    [
        ("out[:, :16] = -x[:, :16]", "12 of 60 elements left unwritten"),
        ("np.lib.stride_tricks.as_strided(out.ravel(), (61,))[:] = np.resize(-x, 61)", "wrote after the end of out"),
    ],
)
def test_buffers_are_poisoned_and_guarded(wrong, shown):
    into = optrace.op("f", args={"out": optrace.Arg(role="out")})(lambda x, out: np.copyto(out, -x))
    wrong, right = (f"import numpy as np\ndef f(x, out): {body}" for body in (wrong, "out[:] = -x"))
    assert shown in fails_until_fixed(record(into, X, np.zeros_like(X)), wrong, right)


def test_strides_alignment_and_aliasing_are_rebuilt():
    memory = np.arange(100, dtype=np.float32)
    a, b = memory[1:61].reshape(6, 10).T, memory[80:20:-3]
    facts = "[a.strides, b.strides, a.ctypes.data % 16, b.ctypes.data - a.ctypes.data, float(a[2, 1]), float(b[-1])]"
    case = record(optrace.op("f")(lambda a, b: None), a, b)
    printed = fails_until_fixed(case, f"def f(a, b): raise ValueError({facts})", "def f(a, b): pass")
    assert str([(4, 40), (-12,), 4, 79 * 4, 13.0, 23.0]) in printed


def test_generated_inputs_and_the_references_answers_are_shipped():
    write("reference.py", "def f(x): return x.astype(float).cumsum(1)")
    case = record(optrace.op("f", args={"x": optrace.Arg(range=(1, 2))})(f), np.ones((4, 900), np.float32), mode=1)
    fails_until_fixed(case, "def f(x): return x.cumsum(0)", "def f(x): return x.cumsum(1)", "--ref", "reference.py")


def test_a_sum_that_cancels_gets_the_room_that_replay_gives_it():
    x = np.random.default_rng(0).standard_normal(4000, np.float32)
    x -= x.mean()
    write("reference.py", "def f(x): return x.sum(keepdims=True)")
    case, reordered = record(optrace.op("f")(lambda x: x[:1]), x), "def f(x): return x[::-1].cumsum()[-1:]"
    assert not optrace.compare(x[::-1].cumsum()[-1:], x.sum(keepdims=True))
    fails_until_fixed(case, "def f(x): return x[1:].sum(keepdims=True)", reordered, "--ref", "reference.py")


def test_the_criteria_are_shipped():
    wrong, right = "def f(x): return -x * 1.2", "def f(x): return -x * 1.01"
    assert "diff1 0.2 exceeds 0.1" in fails_until_fixed(record(f, X), wrong, right, "--criteria", "diff1=0.1")


def test_a_recorded_exception_is_shown():
    with pytest.raises(ZeroDivisionError), optrace.capture(2, dir="."):
        optrace.op("f")(lambda x: 1 / 0)(X)
    (case,) = optrace.load("gen_case")
    assert "ZeroDivisionError" in fails_until_fixed(case, "def f(x): 1 / 0", "def f(x): return x")


def test_a_kernel_that_imports_optrace_needs_none():
    source = "import numpy as np, optrace\nkernel = optrace.op('f', args={{'x': optrace.Arg()}})(np.{})"
    fails_until_fixed(record(f, X), source.format("absolute"), source.format("negative"))


def test_what_is_not_compared_is_not_fixed():
    write("kernel.py", "def f(x): return x")
    cli("repro", record(f, X).path, "--impl", "kernel.py", "-o", "bug")
    for source in ("import optrace\ndef f(x): raise optrace.Unsupported('no')", "def g(x): return -x", "def f(x:"):
        done = bare("bug/repro.py", write("other.py", source))
        assert (done.returncode, done.stdout[:9], done.stderr) == (2, "SKIPPED f", "")


def test_the_folder_can_be_sent_with_the_kernel_in_it():
    write("mine/kernel.py", "def f(x): return x")
    cli("repro", record(f, X).path, "--impl", "mine/kernel.py", "-o", "bug")
    shutil.move("bug", "sent")
    shutil.move("mine/kernel.py", "sent")
    assert bare("sent/repro.py", "--no-isolate").stdout.startswith("FAIL f")
    assert len(Path("sent/repro.py").read_text().splitlines()) < 30


def test_text_from_a_case_stays_data():
    text = "\"\"\"'''\r\nopen('written', 'w')\n\x0c\x1b[2J\\"
    tensors = {text: {"shape": [2], "values": [1, 2]}}
    case = hand_written(op=text.replace("\n", ""), args=[{"tensor": text}, text], tensors=tensors)
    write("kernel.py", "import optrace\noptrace.implements('*')(lambda x, text: 1 / 0)")
    cli("repro", case, "--impl", "kernel.py", "-o", "bug")
    done = bare("bug/repro.py")
    assert (done.returncode, "ZeroDivisionError" in done.stdout, "\x1b" in done.stdout) == (1, True, False)
    assert "written" not in ast.dump(ast.parse(Path("bug/repro.py").read_text()))


def test_only_an_earlier_script_is_replaced():
    case, flags = record(f, X), ("--impl", write("kernel.py", "def f(x): return -x"), "-o", "bug")
    for _ in range(2):
        assert [row["status"] for row in rows("repro", case.path, *flags)] == ["pass"]
    own = write("bug/repro.py", "print('mine')")
    assert "in the way" in cli("repro", case.path, *flags, status=2).stderr
    assert own.read_text() == "print('mine')"


def test_a_collective_case_is_declined():
    assert "collective" in cli("repro", hand_written(world_size=2), "-o", "bug", status=2).stderr
    assert not Path("bug").exists()


def test_narrow_pytorch_floats_are_judged_in_their_own_precision_without_ml_dtypes():
    torch = pytest.importorskip("torch")
    source = "import torch\ndef f(x): return {}, x.to(torch.float8_e4m3fn)"
    sums = ("x.abs().cumsum(1)", "x.float().cumsum(1).bfloat16()", "x.double().cumsum(1)")
    wrong, right, reference = (source.format(total) for total in sums)
    kernel, precise = (runpy.run_path(write("reference.py", text))["f"] for text in (wrong, reference))
    case = record(kernel, torch.from_numpy(X).bfloat16().T)
    replayed = optrace.check(case, kernel, ref=precise)
    assert fails_until_fixed(case, wrong, right, "--ref", "reference.py") == f"FAIL f: {replayed.reason}\n"


def test_jax():
    jax = pytest.importorskip("jax")
    source = "import jax, optrace\n@optrace.op\n@jax.jit\ndef f(x): return {}x"
    case = record(f, jax.numpy.asarray(X, "bfloat16"))
    fails_until_fixed(case, source.format(""), source.format("-"), keep=["ml_dtypes"])


def test_a_vendors_adapter_is_used_where_it_is_installed_and_is_not_copied():
    page = (ROOT / "docs/adapters.md").read_text()
    for name, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
        write(name, source)
    write("chip-1.dist-info/METADATA", "Name: chip\nVersion: 1\n")
    write("chip-1.dist-info/entry_points.txt", "[optrace.adapters]\nchip = chip_optrace\n")
    python("ops.py", GEN_CASE=2)
    cli("repro", "gen_case", "--impl", write("kernel.py", "def relu(x): return x"), "-o", "bug", PYTHONPATH=".")
    assert [name for name in zipfile.ZipFile("bug/repro_data/repro_lib.zip").namelist() if "chip" in name] == []
    assert bare("bug/repro.py").stdout.startswith("FAIL relu")
    assert bare("bug/repro.py", "ops.py").stdout == "PASS relu\n"


def test_files_that_the_user_added_or_edited_are_never_lost():
    command = ("repro", record(f, X).path, "--impl", write("kernel.py", "def f(x): return -x"), "-o", "bug")
    cli(*command)
    notes = write("bug/repro_data/notes.txt", "mine")
    cli(*command)
    assert notes.read_text() == "mine"
    edited = write("bug/repro.py", Path("bug/repro.py").read_text() + "# my own line")
    assert "in the way" in cli(*command, status=2).stderr
    assert edited.read_text().endswith("# my own line")
