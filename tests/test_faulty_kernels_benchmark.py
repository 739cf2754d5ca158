"""The collection of faulty kernels is honest: a fault is real, its twin is right, and an ordinary replay misses it."""

import shutil

import pytest

from support import ROOT, python

pytest.importorskip("jax")
pytest.importorskip("triton")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_one_kernel_of_each_family_passes_replay_and_fails_its_revealing_call():
    names = "row_sum,rms_norm,segment_mean,gemm,packed_linear,dot,layer_scale"
    done = python("-m", "benchmarks.faulty_kernels", "--step", "check", "--only", names, PYTHONPATH=ROOT)
    assert done.stdout.splitlines() == [
        "All 7 faults show on their revealing calls, where the twins are right.",
        "All 7 kernels pass replay of their friendly calls.",
    ]
