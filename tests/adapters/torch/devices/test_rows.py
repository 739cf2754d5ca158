"""PyTorch pools of which a call touches only some rows, on the CPU and on devices."""

import pytest

import optrace
from optrace import Arg
from paged_support import first_argument_has_rows
from support import record

torch = pytest.importorskip("torch")


def make_pool(device="cpu", dtype=torch.float32, pages=64):
    return torch.randn(pages, 4, 8, generator=torch.Generator().manual_seed(0)).to(dtype).to(device)


def page_sums(pool, table):
    return pool[table].float().sum(1)


def copy_page(pool, table):
    pool[table[0].item()] = pool[table[1].item()]
    return pool


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8])
def test_reads_and_writes_of_wrong_pages_fail(device, dtype):
    pool, table = make_pool(device, dtype), torch.tensor([3, 9], device=device)
    case = record(first_argument_has_rows(copy_page), pool, table)
    assert case.record.tensors["pool"].touched_rows == (3, 9)
    assert optrace.check(case, copy_page).passed
    assert optrace.check(case, copy_page, ref=copy_page).passed
    assert optrace.check(case, lambda pool, table: copy_page(pool, [table[0], table[1] + 1])).status == "fail"
    assert "row 4 of pool" in optrace.check(case, lambda pool, table: copy_page(pool, [table[0] + 1, table[1]])).reason


def test_the_pool_stays_on_its_device(accelerator):
    """The pool would take a terabyte on the host. Its rows overlap, so that it takes almost nothing on the device."""
    pool = torch.arange(2.0**20, device=accelerator).as_strided((2**19, 2**19), (1, 1))
    case = record(first_argument_has_rows(page_sums), pool, torch.tensor([7], device=accelerator))
    assert case.read_input("pool").tolist() == [list(range(7, 7 + 2**19))]


def test_halves_of_one_pool_in_inference_mode(device):
    def move(caches, table):
        caches[1][table] = caches[0][table]

    op = optrace.op(args=lambda caches, table: {"caches": Arg(rows=table)})(move)
    with torch.inference_mode():
        both = make_pool(device).view(32, 2, 4, 8)
        case = record(op, both.unbind(1), torch.tensor([3, 9], device=device))
    assert [tensor.touched_rows for tensor in case.record.tensors.values()] == [(3, 9), (3, 9), None]
    assert optrace.check(case, move).passed
    assert "row 4 of caches[1]" in optrace.check(case, lambda caches, table: move(caches, table + 1)).reason


class _Lookup(torch.autograd.Function):
    """`pool[table]`, with a backward pass that scales the gradient, and gives row `extra` one too."""

    @staticmethod
    def forward(ctx, pool, table, scale, extra):
        ctx.saved = (pool.shape, table, scale, extra)
        return pool[table]

    @staticmethod
    def backward(ctx, incoming):
        shape, table, scale, extra = ctx.saved
        gradient = incoming.new_zeros(shape).index_add_(0, table, incoming * scale)
        gradient[extra] += 1
        return gradient, None, None, None


def test_gradients_of_a_pool(device):
    def lookup(pool, table):
        return pool[table]

    def kernel(scale, extra):
        return lambda pool, table: _Lookup.apply(pool, table, scale, extra)

    pool = make_pool(device).requires_grad_()
    case = record(first_argument_has_rows(lookup), pool, torch.tensor([3, 9, 3], device=device))
    verdict = optrace.check(case, kernel(1, slice(0)), ref=lookup)
    assert verdict.passed and not verdict.notes
    assert "the gradient of pool" in optrace.check(case, kernel(1.01, slice(0)), ref=lookup).reason
    assert "gave a gradient to row 20 of pool" in optrace.check(case, kernel(1, 20), ref=lookup).reason


def test_gradients_through_an_updated_copy():
    def update(pool, table, new):
        return pool.index_copy(0, table, new)

    case = record(first_argument_has_rows(update), make_pool(), torch.tensor([3, 9]), make_pool(pages=2))
    assert optrace.check(case, lambda *args: update(*args), ref=update, grad=True).passed
    verdict = optrace.check(
        case, lambda pool, table, new: update(pool, table, 2 * new - new.detach()), ref=update, grad=True
    )
    assert "the gradient of new" in verdict.reason
