"""A Triton launch is stressed with the grid that its other sizes need."""

import pytest

from stress_support import stress_rows
from support import python, write

pytest.importorskip("triton")

KERNEL = """
    import optrace, torch, triton, triton.language as tl

    @optrace.op
    @triton.jit
    def double(x, out, n, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + offsets, 2 * tl.load(x + offsets, offsets < n), {mask})

    if __name__ == "__main__":
        double[(3,)](torch.randn(384), torch.zeros(384), 384, 128)
"""


@pytest.mark.parametrize(("mask", "status"), [("offsets < n", "pass"), ("None", "fail")])
def test_the_grid_follows_the_sizes(mask, status):
    write("kernel.py", KERNEL.format(mask=mask))
    write("reference.py", "def double(x, out, n, BLOCK):\n    out.copy_(2 * x)")
    python("kernel.py", GEN_CASE=2, TRITON_INTERPRET=1)
    options = ("--ref", "reference.py", "--only", "sizes,layout")
    found = stress_rows(*options, status=int(status == "fail"), TRITON_INTERPRET=1)
    assert (found["sizes"]["status"], found["layout"]["status"]) == (status, "pass")
