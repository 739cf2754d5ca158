"""Memory that a kernel allocates itself never holds an earlier right answer."""

import random

import numpy as np
import pytest

from optrace import check
from optrace.replay.calling.allocations import poisoned_host_allocations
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


@pytest.mark.parametrize("size", [16, 200])
def test_aligned_memory_is_poisoned_on_a_fragmented_heap(size):
    """Without filling glibc's cache of padded blocks, about one draw in seven gets stale values."""
    torch = pytest.importorskip("torch")
    generator = random.Random(0)
    x = torch.ones(size)
    kept = []
    stale_draws = 0
    for _ in range(500):
        kept += [np.ones(size + 28, np.float32) for _ in range(generator.randrange(20))] + [x * 2 for _ in range(8)]
        generator.shuffle(kept)
        del kept[generator.randrange(60) :]
        with poisoned_host_allocations([x.nbytes]):
            stale_draws += not torch.empty_like(x)[-2:].isnan().all()
    assert stale_draws <= 5  # Another allocation can still empty the cache first.
