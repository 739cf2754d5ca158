"""Collective cases, on real ranks that talk over loopback."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import ROOT, cli, rows, statuses, write

torch = pytest.importorskip("torch")

EXAMPLE = ROOT / "examples/collectives"
SUITE, KERNELS, REFERENCE = (EXAMPLE / name for name in ("suite.json", "my_kernels.py", "reference.py"))

MISHAPS = """
    import ctypes, os, subprocess, time
    import torch.distributed as dist
    import optrace

    def AllReduce(x, mishap):
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
            if dist.get_rank() == 1 and mishap == "hang":
                print(subprocess.Popen(["sleep", "999"]).pid, file=file)
        if dist.get_rank() == 1:
            if mishap == "segfault":
                ctypes.string_at(0)
            if mishap == "hang":
                open("hanging", "w").close()
                time.sleep(999)
            if mishap == "raise":
                raise ValueError("no room")
            if mishap == "return":
                return x
            if mishap == "decline":
                raise optrace.Unsupported("not here")
        dist.all_reduce(x)
        return x
"""


def suite(*mishaps, world_size=3):
    tensors = [{"shape": [6, 4], "dtype": "int32"}]
    case = {"operation": "AllReduce", "input_tensors": tensors, "output_tensors": tensors}
    cases = [case | {"params": {"world_size": world_size, "mishap": mishap}} for mishap in mishaps]
    return write("suite.json", json.dumps({"test_cases": cases}))


def survivors():
    """Those of the kernel's processes that still run, once they have had time to go."""
    for _ in range(200):
        listed = subprocess.run(
            ["ps", "-o", "stat=", "-p", ",".join(Path("pids").read_text().split())], stdout=subprocess.PIPE
        )
        if not (running := [state for state in listed.stdout.split() if not state.startswith(b"Z")]):
            break
        time.sleep(0.1)
    return running


def test_the_example_passes_against_its_reference():
    assert statuses(SUITE, "--impl", KERNELS, "--ref", REFERENCE) == ["pass"] * 40


def test_a_fault_on_one_rank_is_named_by_goldens():
    cli("golden", SUITE, "--ref", REFERENCE, "-o", "golden")
    modules = ("--impl", EXAMPLE / "faulty.py", "--impl", KERNELS)
    verdicts = rows("replay", SUITE, *modules, "--golden", "golden", status=1)
    assert [row["status"] for row in verdicts] == ["fail" if row["op"] == "AllReduce" else "pass" for row in verdicts]
    reasons = [row["reason"] for row in verdicts if row["op"] == "AllReduce"]
    assert len(reasons) == 8 and all(r.startswith("rank 1: ") and r.count("rank") == 1 for r in reasons)


def test_a_rank_that_dies_or_hangs_costs_one_case_and_leaves_no_process():
    cases = suite("segfault", "none", "hang", "none", "raise", "decline", "none")
    modules = ("--impl", write("mishaps.py", MISHAPS), "--ref", REFERENCE)
    verdicts = rows("replay", cases, *modules, "--timeout", 5, status=1)
    assert [row["status"] for row in verdicts] == ["crash", "pass", "crash", "pass", "error", "skipped", "pass"]
    blamed = [row["reason"] for row in verdicts if row["status"] != "pass"]
    for reason, cause in zip(blamed, ("SIGSEGV", "mishaps.py:15", "no room", "not here"), strict=True):
        assert reason.startswith("rank 1: ") and cause in reason
    assert not survivors()


def test_a_rank_that_skips_the_collective_is_told_from_those_that_wait_for_it():
    (row,) = rows("replay", suite("return"), "--impl", write("mishaps.py", MISHAPS), "--timeout", 2, status=1)
    assert row["status"] == "crash"
    for line in row["reason"].splitlines():  # a rank that sees another die before its own alarm rings has none
        assert ("after it returned" if "rank 1: " in line else "before it returned") in line


QUEUED_COLLECTIVE = """
    import time, torch
    import torch.distributed as dist

    def AllReduce(x, mishap):
        if dist.get_rank() == 1:
            time.sleep(999)
        torch.sim.stay_busy(999)  # Like NCCL's collectives, this returns at once, and the device waits for rank 1.
        if mishap == "synchronise":
            torch.accelerator.synchronize()
        return x
"""


def test_a_rank_that_waits_on_its_device_is_not_blamed_for_another_that_hangs(sim):
    options = ("--impl", write("queued.py", QUEUED_COLLECTIVE), "--device", sim, "--backend", "gloo", "--timeout", 2)
    verdicts = rows("replay", suite("return", "synchronise", world_size=2), *options, status=1)
    assert [row["reason"].partition(" (")[0] for row in verdicts] == ["rank 1: ran past the timeout of 2 s"] * 2


def test_a_rank_whose_device_faults_is_named(sim):
    kernel = "import torch\ndef AllReduce(x):\n if x.device.index == 1: torch.sim.fault()\n return x"
    options = ("--impl", write("faulty.py", kernel), "--device", sim, "--backend", "gloo")
    (row,) = rows("replay", suite("none", world_size=2), *options, status=1)
    assert row["status"] == "crash" and row["reason"].startswith("rank 1: faulted its device")


def test_killing_the_command_leaves_no_process():
    command = ["-m", "optrace", "replay", suite("hang", world_size=2), "--impl", write("mishaps.py", MISHAPS)]
    with subprocess.Popen([sys.executable, *command], env=os.environ | {"TMPDIR": os.getcwd()}) as replay:
        while not Path("hanging").exists() and replay.poll() is None:
            time.sleep(0.05)
        replay.kill()
    assert not survivors()


def test_an_unknown_backend_or_too_many_ranks_is_an_error():
    (row,) = rows("replay", suite("none"), "--impl", KERNELS, "--backend", "cncl", status=1)
    assert row["status"] == "error" and "cannot start the backend cncl" in row["reason"]
    (row,) = rows("replay", suite("none", world_size=1000), "--impl", KERNELS, status=1)
    assert row["status"] == "error" and "needs 1000 ranks" in row["reason"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nccl():
    """NCCL wants a GPU for each rank."""
    cases = suite("none", world_size=min(torch.cuda.device_count(), 4))
    assert statuses(cases, "--impl", KERNELS, "--ref", REFERENCE, "--device", "cuda") == ["pass"]
