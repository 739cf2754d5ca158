"""Memory that a kernel allocates itself never holds an earlier right answer."""

import random

import numpy as np
import pytest

from optrace import check
from optrace.replay.calling.allocations import poisoned_allocations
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


@pytest.mark.parametrize("size", [16, 50, 200])
def test_aligned_memory_is_poisoned_on_a_fragmented_heap(size):
    torch = pytest.importorskip("torch")
    generator = random.Random(0)
    x = torch.ones(size)
    kept = []
    stale_draws = 0
    for _ in range(2000):
        kept += [np.ones(size + 28, np.float32) for _ in range(generator.randrange(20))] + [x * 2 for _ in range(8)]
        generator.shuffle(kept)
        del kept[generator.randrange(60) :]
        with poisoned_allocations([], [x.nbytes]):
            stale_draws += not torch.empty_like(x)[-2:].isnan().all()
    assert stale_draws == 0


ALLOCATIONS = {
    "empty": lambda x: x.new_empty(x.shape),
    "strided": lambda x: x.new_empty_strided(x.shape, x.stride()),
    "padded": lambda x: x.new_empty(3 * len(x))[: len(x)],
    "resized": lambda x: x.new_empty(0).resize_(x.shape),
}


@pytest.mark.parametrize("allocate", ALLOCATIONS.values(), ids=ALLOCATIONS)
def test_an_output_that_was_never_zeroed_fails(device, allocate):
    torch = pytest.importorskip("torch")

    def accumulates(x):
        temporary = x.clone()
        allocate(x).zero_()  # Without poison, the next allocation would find these zeros.
        return allocate(x).add_(temporary).add_(temporary)

    case = record(lambda x: x * 2, torch.arange(5000.0))
    assert check(case, accumulates, device=device).status == "fail"
    assert check(case, lambda x: allocate(x).zero_().add_(x).add_(x), device=device)


def test_a_buffer_inside_a_custom_op_is_poisoned_too(device):
    torch = pytest.importorskip("torch")

    @torch.library.custom_op(f"poison_{device}::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        temporaries = [torch.zeros_like(x) for _ in range(3)]
        del temporaries[1:]
        return torch.empty_like(x).add_(x).add_(x)

    assert check(record(lambda x: x * 2, torch.arange(5000.0)), double, device=device).status == "fail"


def test_the_devices_allocations_are_left_alone_afterwards(sim):
    torch = pytest.importorskip("torch")
    assert check(record(lambda x: x * 2, torch.ones(4)), lambda x: x + x, device=sim)
    torch.full((999,), 7.0, device=sim)
    assert torch.empty(999, device=sim).eq(7).all()


def test_a_compiled_kernel_is_poisoned_without_its_compiler_tracing_that(sim):
    torch = pytest.importorskip("torch")
    graphs = []
    allocate = torch.compiler.disable(lambda x: x.new_empty(x.shape), recursive=False)

    @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
    def accumulates(x):
        return allocate(x) + x + x

    assert check(record(lambda x: x * 2, torch.arange(5000.0)), accumulates, device=sim).status == "fail"
    assert len(graphs) == 1
