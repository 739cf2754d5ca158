"""A quick slice of the verdict benchmark."""

import subprocess
import sys

import pytest

from support import ROOT


def test_real_kernels_are_judged_rightly():
    pytest.importorskip("torch")
    ops = [
        "linear + ReLU",
        "convolution",
        "softmax backward",
        "gated MLP",
        "scores masked by -1e9",
        "variance",
        "rotary embedding",
    ]
    command = [sys.executable, "-m", "benchmarks.verdicts", "--ops", *ops]
    table = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert not table.startswith("0 kinds of fault")
    assert "| optrace, with a reference | 0 | 0 |" in table
    assert "| optrace, two arrays alone | 0 | 0 |" in table
