"""`optrace golden`, and `--golden` in the commands that take it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import cli, python, rows, statuses, write

FOLDER = Path("golden/Scale/suite/0_tiny")


def suite(name="tiny", shape=(6, 4), dtype="float32", high=3, **params):
    tensor = {"shape": shape, "dtype": dtype}
    inputs = [tensor | {"data_range": {"min": 1, "max": high}}]
    case = {"case_name": name, "operation": "Scale", "input_tensors": inputs, "output_tensors": [tensor]}
    return write("suite.json", json.dumps({"test_cases": [case | {"params": {"factor": 2} | params}]}))


def module(body="x * factor", name="scale.py"):
    return write(name, f"def Scale(x, factor): return {body}")


def stored(name, dtype="<f4"):
    return np.fromfile(FOLDER / name, dtype)


@pytest.fixture
def golden():
    cli("golden", suite(), "--ref", module(), "-o", "golden")


def test_goldens_are_raw_files_that_judge_without_the_reference(golden):
    x, y = stored("input_rank_0.bin"), stored("output_rank_0.bin")
    assert len(set(x)) == 24 and y.tolist() == (2 * x).tolist()
    assert statuses("suite.json", "--impl", module("x + x", "add.py"), "--golden", "golden") == ["pass"]
    assert statuses("suite.json", "--impl", module("x * x", "square.py"), "--golden", "golden", status=1) == ["fail"]


def test_each_rank_has_its_own_files():
    cli("golden", suite(dtype="int32", high=999, world_size=3), "--ref", module("[sum(x)] * 3"), "-o", "golden")
    inputs = [stored(f"input_rank_{rank}.bin", "<i4") for rank in range(3)]
    assert len({x.tobytes() for x in inputs}) == 3
    assert stored("output_rank_2.bin", "<i4").tolist() == sum(inputs).tolist()


def test_another_tools_goldens_are_used_if_their_sizes_fit():
    FOLDER.mkdir(parents=True)
    np.arange(24, dtype="<f4").tofile(FOLDER / "input_rank_0.bin")
    np.arange(0, 48, 2, dtype="<f4").tofile(FOLDER / "output_rank_0.bin")
    assert statuses(suite(), "--impl", module(), "--golden", "golden") == ["pass"]
    (row,) = rows("replay", suite(shape=(6, 5)), "--impl", module(), "--golden", "golden", status=1)
    assert row["status"] == "error" and "input_rank_0.bin has 96 bytes" in row["reason"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": (4, 6)}, 'input 0 was "float32[6, 4]", and is now "float32[4, 6]"'),
        ({"dtype": "int32"}, "int32[6, 4]"),
        ({"high": 4}, "the range of input 0"),
        ({"factor": 3}, "the param factor was 2, and is now 3"),
        ({"name": "renamed"}, "there is no golden"),
    ],
)
def test_a_golden_that_no_longer_fits_is_reported_and_not_used(golden, change, cause):
    (row,) = rows("replay", suite(**change), "--impl", module(), "--golden", "golden", status=1)
    assert row["status"] == "error" and cause in row["reason"]


def test_an_altered_golden_is_reported(golden):
    (FOLDER / "output_rank_0.bin").write_bytes(bytes(96))
    (row,) = rows("replay", "suite.json", "--impl", module("x * 0", "zeros.py"), "--golden", "golden", status=1)
    assert row["status"] == "error" and "altered" in row["reason"]


@pytest.mark.parametrize(("body", "cause"), [("x[1:]", "returned float32[5, 4]"), ("1 // 0", "ZeroDivisionError")])
def test_a_failing_reference_leaves_the_old_golden(golden, body, cause):
    before = {path: path.read_bytes() for path in FOLDER.iterdir()}
    assert cause in cli("golden", "suite.json", "--ref", module(body, "bad.py"), "-o", "golden", status=1).stderr
    assert {path: path.read_bytes() for path in FOLDER.parent.glob("*/*")} == before


def test_other_files_are_never_deleted(golden):
    notes = write(FOLDER / "notes.txt", "mine")
    assert "notes.txt" in cli("golden", "suite.json", "--ref", module(), "-o", "golden", status=2).stderr
    assert notes.exists()


def test_a_name_cannot_lead_outside_the_folder():
    (row,) = rows("golden", suite(name="/../../../../up"), "--ref", module(), "-o", "golden")
    assert Path(row["path"]).resolve().parent == FOLDER.parent.resolve()


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        ("ctypes.string_at(0)", "the reference killed its process with SIGSEGV"),
        ("os._exit(0)", "the reference ended its process with exit code 0"),
        ("time.sleep(999)", "the reference ran past the timeout of 2 s"),
        ("ctypes.memset(x.ctypes.data + x.nbytes, 0, 4)", "the reference wrote after the end of input0"),
    ],
)
def test_a_reference_that_crashes_hangs_or_overruns_costs_one_golden(mishap, cause):
    (case,) = json.loads(suite().read_text())["test_cases"]
    write("suite.json", json.dumps({"test_cases": [case | {"params": {"factor": factor}} for factor in (1, 2, 3)]}))
    source = f"import ctypes, os, time\ndef Scale(x, factor):\n if factor == 2: {mishap}\n return x * factor"
    done = cli("golden", "suite.json", "--ref", write("bad.py", source), "--timeout", 2, "-o", "golden", status=1)
    assert f"1_tiny: {cause}" in done.stderr
    assert sorted(path.name for path in FOLDER.parent.iterdir()) == ["0_tiny", "2_tiny"]


def test_bench_judges_by_goldens(golden):
    flags = ("--golden", "golden", "--seconds", 0)
    (right,) = rows("bench", "suite.json", "--impl", module("x + x", "add.py"), *flags)
    (wrong,) = rows("bench", "suite.json", "--impl", module("x * x", "square.py"), *flags, status=1)
    assert (right["status"], right["samples"], wrong["status"]) == ("pass", 5, "fail")


def test_reduce_starts_from_the_inputs_of_a_golden():
    FOLDER.mkdir(parents=True)
    x = np.where(np.arange(24) == 17, 500, 1).astype("<f4")  # The suite's own range has no such value.
    x.tofile(FOLDER / "input_rank_0.bin")
    (2 * x).tofile(FOLDER / "output_rank_0.bin")
    modules = ("--impl", module("x.clip(0, 100) * factor", "clips.py"), "--ref", module())
    assert "does not fail" in cli("reduce", suite(), *modules, "-o", "small", status=2).stderr
    (row,) = rows("reduce", "suite.json", *modules, "--golden", "golden", "-o", "small")
    assert (row["elements"], row["needs"]) == (1, ["needs input0[0, 0] = 500.0"])


def test_repro_ships_the_values_of_a_golden(golden):
    (row,) = rows("repro", "suite.json", "--impl", module("x * x", "kernel.py"), "--golden", "golden", "-o", "bug")
    assert row["status"] == "fail"
    shutil.rmtree("golden")
    module("x + x + 0", "kernel.py")
    assert python("-B", "bug/repro.py").stdout == "PASS Scale\n"


@pytest.mark.parametrize("command", [["replay"], ["bench"], ["reduce", "-o", "out"], ["repro", "-o", "out"]])
def test_a_missing_folder_of_goldens_is_named(command):
    assert (
        "nowhere: no such folder" in cli(*command, suite(), "--impl", module(), "--golden", "nowhere", status=2).stderr
    )


@pytest.mark.parametrize("name", ["input_mine_rank_0.bin", "output_rank_0.bin", "manifest"])
def test_files_that_only_look_like_goldens_are_never_deleted(name):
    mine = write(FOLDER / name, "mine")
    assert name in cli("golden", suite(), "--ref", module(), "-o", "golden", status=2).stderr
    assert mine.read_text() == "mine"


def test_a_kept_failure_fails_again_without_the_goldens(golden):
    wrong = module("x * x", "square.py")
    cli("replay", "suite.json", "--impl", wrong, "--golden", "golden", "--keep-failed", "failed", status=1)
    shutil.rmtree("golden")
    assert statuses("failed", "--impl", wrong, status=1) == ["fail"]
    assert statuses("failed", "--impl", module()) == ["pass"]


def test_goldens_whose_files_are_links_are_read(golden):
    Path("blobs").mkdir()
    for path in list(FOLDER.iterdir()):
        path.symlink_to(path.rename(Path("blobs", path.name)).absolute())
    assert statuses("suite.json", "--impl", module(), "--golden", "golden") == ["pass"]


def test_a_kept_failure_of_a_collective_fails_again_without_the_goldens():
    pytest.importorskip("torch")
    cli("golden", suite(world_size=2), "--ref", module("[sum(x)] * 2"), "-o", "golden")
    wrong = module("x * factor", "local.py")
    for _ in range(2):
        cli("replay", "suite.json", "--impl", wrong, "--golden", "golden", "--keep-failed", "failed", status=1)
    shutil.rmtree("golden")
    assert statuses("failed", "--impl", wrong, status=1) == ["fail"]
    right = write("summed.py", "import torch.distributed as dist\ndef Scale(x, factor): dist.all_reduce(x)")
    assert statuses("failed/Scale", "--impl", right) == ["pass"]
