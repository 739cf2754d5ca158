"""Memory that a kernel allocates itself never holds an earlier right answer."""

import pytest

from optrace import check
from support import record


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("size", [16, 200, 5000, 10**6])
def test_a_skipped_tile_in_a_buffer_that_the_kernel_allocates(framework, size):
    module = pytest.importorskip(framework)

    def skips(x):
        out = module.empty_like(x)
        out[:-2] = x[:-2] * 2
        return out

    x = module.arange(size, dtype=module.float32)
    case = record(lambda x: x * 2, x)
    for _ in range(10):
        [x * 2 for _ in range(8)]  # leaves the right answer in freed memory
        assert check(case, skips).status == check(case, skips, ref=lambda x: x * 2).status == "fail"
