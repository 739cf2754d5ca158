"""Kernels that get addresses as integers."""

import pytest

import optrace
from support import cli, python, rows, statuses, write
from triton_support import write_kernels

PROGRAM = """
@triton.jit
def pointer_at(table, index):
    return tl.load(table + index).to(tl.pointer_type(tl.float32))

@triton.jit
def grouped(sources, results, bias, seed):
    at, group = tl.arange(0, 8), tl.program_id(0)
    values = tl.load(pointer_at(sources, group) + at) + tl.load(bias.to(tl.pointer_type(tl.float32)) + at)
    tl.store(pointer_at(results, group) + at, values * {factor} + seed % 7)

if __name__ == "__main__":
    matrix, vector, bias = (torch.randn(shape, device=DEVICE) for shape in [(4, 8), (8,), (8,)])
    results = [torch.zeros(8, device=DEVICE) for _ in range(3)]
    sources = torch.tensor([matrix[2].data_ptr(), vector.data_ptr(), matrix.data_ptr(), 0], device=DEVICE)
    destinations = torch.tensor([result.data_ptr() for result in results], dtype=torch.uint64, device=DEVICE)
    {before}
    grouped[(3,)](sources, destinations, bias=bias.data_ptr(), seed=7 << 33)
    assert torch.equal(results[0], (matrix[2] + bias) * 2)
"""


def program(name, factor=2, before=""):
    return write_kernels(name, PROGRAM.format(factor=factor, before=before))


def test_the_tensors_behind_addresses_are_recorded_rebuilt_and_compared(triton_backend):
    cli("run", "--mode", 2, "--hook", "triton", program("kernel.py"))
    (case,) = optrace.load()
    assert sorted(tensor.shape for tensor in case.record.tensors.values()) == [(4, 8)] + [(8,)] * 5
    assert case.record.kwargs["seed"] == 7 << 33
    assert statuses("--impl", "kernel.py") == ["pass"]
    assert statuses("--impl", program("wrong.py", factor=3), status=1) == ["fail"]


@pytest.mark.parametrize("triton_backend", ["interpreter"], indirect=True)
def test_a_plain_function_finds_the_tensors_on_the_table(triton_backend):
    cli("run", "--mode", 2, "--hook", "triton", program("kernel.py"))
    plain = """
        import ctypes, torch

        def grouped(sources, results, bias, seed):
            matrix, vector = sources.targets
            bias = torch.tensor((ctypes.c_float * 8).from_address(bias)[:])
            for result, source in zip(results.targets, [matrix[2], vector, matrix[0]]):
                result.copy_((source + bias) * 2)
    """
    assert statuses("--impl", write("plain.py", plain)) == ["pass"]


@pytest.mark.parametrize("triton_backend", ["interpreter"], indirect=True)
def test_addresses_whose_tensors_were_not_found_are_declined(triton_backend):
    cli("run", "--mode", 2, "--hook", "triton", program("kernel.py", before="import gc; gc.freeze()"))
    (row,) = rows("replay", "--impl", "kernel.py", status=2)
    assert (row["status"], "addresses of the recorded process" in row["reason"]) == ("skipped", True)


@pytest.mark.parametrize("triton_backend", ["interpreter"], indirect=True)
def test_mode_1_reads_no_table(triton_backend):
    python(program("kernel.py", before="grouped = optrace.op(grouped)"), GEN_CASE=1)
    (case,) = optrace.load()
    assert list(case.record.tensors) == ["sources", "results"]
