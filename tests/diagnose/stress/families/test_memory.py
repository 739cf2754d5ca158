"""The family `memory` finds reads and writes just outside a buffer, even where the result is right."""

import ctypes

import numpy as np
import pytest

from stress_support import normal, stress, stress_rows, write_kernel
from support import record


def double(x):
    return 2 * x


def reads_past_the_end(x):
    ctypes.string_at(x.ctypes.data, x.nbytes + 4)
    return 2 * x


def reads_before_the_start(x):
    ctypes.string_at(x.ctypes.data - 4, 4)
    return 2 * x


def reads_whole_vectors(x):
    ctypes.string_at(x.ctypes.data, x.nbytes + -x.nbytes % 16)
    return 2 * x


@pytest.mark.parametrize(
    ("kernel", "place"),
    [
        (reads_past_the_end, "past the end of x"),
        (reads_before_the_start, "before the start of x"),
        (reads_whole_vectors, "past the end of x"),
    ],
)
def test_a_stray_read_is_found_and_the_caller_survives(kernel, place):
    verdict = stress(double, kernel, normal(32), only="memory")
    assert verdict.status == "crash"
    assert place in verdict.reason


def test_a_kernel_that_needs_its_alignment_and_stays_inside_passes():
    def kernel(x):
        assert x.ctypes.data % 16 == 0
        return np.concatenate([x, x]).reshape(2, -1).sum(0)

    assert stress(double, kernel, normal(37), only="memory")


def test_a_write_past_a_buffer_that_the_kernel_allocated_is_found():
    case = record(double, normal(33))
    write_kernel("""
        def double(x):
            out = np.empty(x.shape, x.dtype)
            ctypes.memset(out.ctypes.data, 0, out.nbytes + 1)  # malloc leaves room for this
            return np.multiply(x, 2, out=out)
    """)
    row = stress_rows(case.path, "--only", "memory", status=1)["memory"]
    assert "wrote after the end of a buffer of 132 bytes that it allocated" in row["reason"]


def test_so_is_one_in_pytorch_on_any_device(device):
    torch = pytest.importorskip("torch")
    case = record(double, torch.arange(33.0))
    write_kernel("""
        import torch

        def double(x):
            out = torch.empty(x.shape, device=x.device)
            if out.is_cuda:
                import cupy
                cupy.cuda.runtime.memset(out.data_ptr(), 0, out.nbytes + 1)
            else:
                ctypes.memset(out.data_ptr() if out.is_cpu else torch.sim.host_address(out), 0, out.nbytes + 1)
            return out.copy_(2 * x)
    """)
    if device == "cuda":
        pytest.importorskip("cupy")
    row = stress_rows(case.path, "--only", "memory", "--device", device, status=1)["memory"]
    assert "wrote after the end of a buffer of 132 bytes that it allocated" in row["reason"]


def test_an_error_that_only_the_fences_cause_is_no_limit_and_no_try():
    torch = pytest.importorskip("torch")
    case = record(double, torch.arange(33.0))
    write_kernel("""
        import torch

        def double(x):
            return torch.empty(1).resize_(x.shape).copy_(2 * x)  # Fenced memory cannot grow.
    """)
    row = stress_rows(case.path, "--only", "memory", "--strict", status=1)["memory"]
    assert (row["limits"], row["tries"]) == ([], 3)  # before x, and after it with and without a gap
    assert "not tried" in row["reason"]


def test_a_fence_that_cannot_be_built_is_reported(monkeypatch):
    def no_memory(*args, **kwargs):
        raise OSError("Cannot allocate memory")

    monkeypatch.setattr("optrace.diagnose.stress.jobs.fences._pages_with_fences", no_memory)
    verdict = stress(double, reads_past_the_end, normal(32), only="memory")
    assert verdict.status == "skipped"
    assert verdict.reason.startswith("not tried")
    assert "Cannot allocate memory" in verdict.reason
