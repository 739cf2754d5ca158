"""`optrace stress`: its rows, its exit statuses, and the cases that it writes."""

import shlex
import shutil
from pathlib import Path

import pytest

import optrace
from device_support import write_faults_module
from stress_support import AMPLE_BUDGET, normal, stress_rows, write_kernel
from support import cli, python, rows, statuses, write

FAMILIES = ["sizes", "layout", "values", "ignored", "repeat", "memory", "grad"]
WITH_REFERENCE = ("--ref", "reference.py")


@pytest.fixture(autouse=True)
def recorded_call():
    write("reference.py", "def double(x):\n    return 2 * x\n\n\ndef negate(x):\n    return -x")
    with optrace.capture(2, dir="."):
        optrace.op("double")(lambda x: 2 * x)(normal(4, 32))


def test_a_right_kernel_gets_a_row_for_each_family_and_writes_nothing():
    write_kernel("def double(x): return x + x")
    found = stress_rows(*WITH_REFERENCE, "--strict")
    assert list(found) == FAMILIES
    assert [row["status"] for row in found.values()] == ["pass", "pass", "pass", "skipped", "pass", "pass", "skipped"]
    assert all(row.keys() >= {"op", "family", "status", "tries", "reason", "path"} for row in found.values())
    assert not Path("stress_cases").exists()


def test_a_crash_is_reduced_to_a_case_that_crashes_under_replay():
    write_kernel("def double(x): return ctypes.string_at(0) if x.shape[1] > 100 else 2 * x")
    row = stress_rows(*WITH_REFERENCE, "--only", "sizes", "-o", "faults", status=1)["sizes"]
    assert row["status"] == "crash"
    assert "x.shape[1] = 101; 100 passes" in row["reason"]
    assert Path(row["path"]).is_relative_to("faults")
    assert statuses(row["path"], "--impl", "kernel.py", status=1) == ["crash"]
    assert statuses(row["path"], "--impl", "reference.py") == ["pass"]


def test_a_reference_that_crashes_on_unequal_sizes_keeps_them_equal_and_blames_no_kernel():
    with optrace.capture(2, dir="pair"):
        optrace.op("add")(lambda a, b: a + b)(normal(8, 8), normal(8, 8, seed=1))
    write("unchecked.py", "import os\ndef add(a, b): return a + b if a.shape == b.shape else os.abort()")
    write_kernel("def add(a, b): return b + a")
    assert stress_rows("pair", "--ref", "unchecked.py", "--only", "sizes")["sizes"]["status"] == "pass"


def test_a_hang_is_a_fault():
    write_kernel("""
        def double(x):
            while not x.size:
                pass
            return 2 * x
    """)
    row = stress_rows(*WITH_REFERENCE, "--only", "sizes", "--timeout", 2, status=1)["sizes"]
    assert row["status"] == "crash"
    assert "ran past the timeout of 2 s" in row["reason"]


def test_a_fault_that_replay_cannot_show_names_the_command_that_does():
    write_kernel("""
        buffers = {}
        def double(x): return np.multiply(x, 2, out=buffers.setdefault(x.shape, np.empty(x.shape, x.dtype)))
    """)
    reason = stress_rows(*WITH_REFERENCE, "--only", "repeat", status=1)["repeat"]["reason"]
    _, *arguments = shlex.split(reason.partition("to see it again: ")[2])
    assert [row["status"] for row in rows(*arguments, status=1)] == ["fail"]


def test_state_is_blamed_on_repeat_and_not_on_the_family_that_met_it():
    write_kernel("""
        results = {}
        def double(x): return results.setdefault(x.shape, 2 * x).copy()
    """)
    found = stress_rows(*WITH_REFERENCE, "--only", "values,repeat", status=1)
    assert (found["repeat"]["status"], found["values"]["status"]) == ("fail", "ran")


def test_a_remembered_result_is_found_without_a_reference():
    write_kernel("""
        results = {}
        def double(x): return results.setdefault(x.shape, 2 * x).copy()
    """)
    assert stress_rows("--only", "repeat", status=1)["repeat"]["status"] == "fail"


def test_limits_are_listed_and_fail_only_strict():
    write_kernel("""
        def double(x):
            assert x.shape == (4, 32), "only the model's shape"
            return 2 * x
    """)
    options = (*WITH_REFERENCE, "--only", "sizes,values")
    found = stress_rows(*options)
    assert (found["sizes"]["status"], found["values"]["status"]) == ("skipped", "pass")
    assert "only the model's shape" in found["sizes"]["reason"]
    printed = cli("stress", "--impl", "kernel.py", *options, "--strict", "--junit-xml", "junit.xml", status=1).stdout
    assert "Limit of double (sizes): it refuses x.shape" in printed
    assert 'failures="1"' in Path("junit.xml").read_text()


def test_without_a_reference_the_families_that_keep_the_values_still_run():
    write_kernel("def double(x): return x + x")
    found = stress_rows()
    assert [family for family, row in found.items() if row["status"] == "pass"] == ["layout", "repeat", "memory"]
    assert found["sizes"]["reason"] == "not tried: it needs a --ref"
    stress_rows("--only", "sizes", status=2)


def test_several_ops_run_at_once_and_one_that_is_not_implemented_is_skipped():
    with optrace.capture(2, dir="."):
        optrace.op("negate")(lambda x: -x)(normal(4, 32))
        optrace.op("other")(lambda x: x + 1)(normal(4))
    write_kernel("def double(x): return x + x\ndef negate(x): return -x.clip(-50, 50)")
    options = ("--only", "values", "--budget", AMPLE_BUDGET, "-j", 2, "--html", "page.html")
    found = rows("stress", "--impl", "kernel.py", *WITH_REFERENCE, *options, status=1)
    assert [(row["op"], row["status"]) for row in found] == [
        ("double", "pass"),
        ("negate", "fail"),
        ("other", "skipped"),
    ]
    assert "negate" in Path("page.html").read_text()


def test_an_unreadable_case_is_reported():
    write_kernel("def double(x): return x + x")
    write("gen_case/double/broken.json", '{"format": 1, "op": ')
    found = rows("stress", "--impl", "kernel.py", "--only", "layout", "--no-isolate", status=2)
    assert [row["status"] for row in found] == ["pass", "skipped"]


def test_a_case_whose_values_are_gone_is_not_hidden_by_one_that_passes():
    with optrace.capture(2, dir="."):
        optrace.op("double")(lambda x: 2 * x)(normal(512, 512))
    shutil.rmtree("gen_case/double/data")
    write_kernel("def double(x): return x + x")
    assert stress_rows(*WITH_REFERENCE, "--only", "layout", status=2)["layout"]["status"] == "skipped"


def test_a_device_fault_is_a_fault_and_not_a_limit(accelerator):
    write_faults_module()
    write_kernel("""
        import faults, optrace

        @optrace.implements("double", framework="torch")
        def double(x):
            if not x.is_contiguous():
                faults.access_illegal_memory(x)
            return 2 * x
    """)
    row = stress_rows("--only", "layout", "--device", accelerator, status=1)["layout"]
    assert row["status"] == "crash"
    assert row["reason"].startswith("needs x transposed: faulted its device")


def test_pytest_gets_a_test_for_each_op_and_family():
    write_kernel("def double(x): return 2 * x.ravel('K').reshape(x.shape)")
    options = ("--optrace-stress", "--optrace-impl=kernel.py", "--optrace-ref=reference.py")
    printed = python(
        "-m", "pytest", *options, f"--optrace-budget={AMPLE_BUDGET}", "-p", "no:cacheprovider", check=False
    ).stdout
    assert "FAILED optrace::double[stress-layout]" in printed
    assert "needs x transposed" in printed
    assert "1 failed, 5 passed, 2 skipped" in printed


@pytest.mark.parametrize("command", ["stress", "bench"])
def test_taps_are_left_out_and_counted(command):
    with optrace.capture(2):
        optrace.tap("hidden", normal(2))
    assert "Left out 1 case of taps" in cli(command, "--html", "page.html", status=2).stdout
