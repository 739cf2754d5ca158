"""Launches of a kernel that is already compiled."""

import pytest

import optrace
from support import cli, python, rows, statuses
from triton_support import take_launches, write_kernels

PROGRAM = """
{decorator}
@triton.jit
def scale(x, out, by, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at) * by)

if __name__ == "__main__":
    x, out = torch.randn(16, device=DEVICE), torch.zeros(16, device=DEVICE)
    compiled = scale.warmup(x, out, 2.0, 8, grid=(2,), num_warps=2, launch_cooperative_grid=True)
    {launches}
"""

EVERY_WAY = """
    launch = compiled[(2, 1, 1)]
    with optrace.capture(2, hooks=["triton"]):
        launch(x, out, 2.0, 8)
        launch(x, out, 3.0, None)
        launch(x[8:].data_ptr() - 32, out.data_ptr(), 4.0, 8)
        compiled.run(2, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None, x, out, 5.0, 8)
        scale[(2,)](x, out, 6.0, 8, num_warps=2, launch_cooperative_grid=True)
    assert torch.equal(out, x * 6)
"""


@pytest.mark.parametrize("decorator", ["", "@optrace.op"])
def test_each_way_to_launch_gives_one_case_that_passes(triton_compiler, decorator):
    python(write_kernels("kernel.py", PROGRAM.format(decorator=decorator, launches=EVERY_WAY)))
    assert sorted(case.record.args[2:] for case in optrace.load()) == [[by, 8] for by in (2.0, 3.0, 4.0, 5.0, 6.0)]
    assert ["kernel.py:" in row["site"] for row in rows("log")] == [True] * 5
    assert statuses("--impl", "kernel.py") == ["pass"] * 5


def test_replay_uses_the_options_that_the_kernel_was_compiled_with(mock_driver):
    program = PROGRAM.format(decorator="", launches="compiled[(2, 1, 1)](x, out, 2.0, 8)")
    cli("run", "--mode", 2, "--hook", "triton", write_kernels("kernel.py", program))
    (recorded,) = take_launches()
    assert (recorded["threads"], recorded["cooperative"]) == (64, 1)
    assert statuses("--impl", "kernel.py") == ["pass"]
    assert take_launches() == [recorded]
