"""`make test-gpu`, as far as it can run without a GPU."""

import os
import re
import subprocess
import sys

from support import ROOT, python, write


def test_the_timings_run_and_every_case_replays(accelerator):
    printed = python(ROOT / "benchmarks/gpu.py", "--device", accelerator, "--width", 8, "--layers", 1, "--rounds", 1)
    assert len(re.findall(r"[\d.]+ ms \|", printed.stdout)) == 8
    assert re.search(r"step's \d+ cases took .*\d\d pass", printed.stdout)


def test_a_machine_without_a_gpu_is_told_so():
    stub = write("bin/nvidia-smi", "#!/bin/sh\nexit 9\n")
    stub.chmod(0o755)
    environ = os.environ | {
        "PATH": f"{stub.parent.absolute()}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = ["make", "-C", ROOT, "test-gpu", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, env=environ, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert "There is no GPU here" in done.stdout
