"""A large input's copy is kept from call to call. A kernel must still get today's values, and its writes must show."""

import pytest

import optrace
from optrace.live.judging.large_group import LARGE_GROUP_BYTES
from watch_support import kernels, only_failure

torch = pytest.importorskip("torch")

ROWS = LARGE_GROUP_BYTES // 4096 + 3
FIRST_AND_LAST = torch.tensor([0, ROWS - 1])


@pytest.fixture
def table():
    return torch.arange(ROWS * 1024.0).reshape(ROWS, 1024)


@pytest.fixture(params=["aten", "decorated"])
def watch_lookups(request):
    """Return the program's op, and a function that starts a watch of it with a kernel."""
    hooks = ["torch"] if request.param == "aten" else []
    look_up = torch.embedding if hooks else optrace.op("look_up")(lambda table, rows: table[rows])
    ops = "aten.embedding;look_up"
    return look_up, lambda kernel, **options: optrace.watch(kernels(ops, kernel), hooks=hooks, ops=ops, **options)


def test_the_kernel_gets_values_that_were_changed_behind_the_frameworks_back(table, watch_lookups):
    look_up, watch = watch_lookups
    memory, got = table.numpy(), []

    def kernel(table, rows):
        got.append((table.shape[0], table[0, 0].item(), table[-1, -1].item()))
        return table[rows]

    memory[-1, -1] = 5
    with watch(kernel) as results:
        look_up(table, FIRST_AND_LAST)
        memory[-1, -1] = 6
        look_up(table, FIRST_AND_LAST)
        look_up(table[:-1], FIRST_AND_LAST[:1])  # The guard after this copy lies in the last row of the longer one.
        memory[0, 0] = 7
        look_up(table, FIRST_AND_LAST)
    assert results.counts == {"pass": 4}
    assert got == [(ROWS, 0, 5), (ROWS, 0, 6), (ROWS - 1, 0, memory[-2, -1]), (ROWS, 7, 6)]


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("row", [0, ROWS - 1])
def test_one_write_fails_one_call_and_does_not_reach_the_program(table, watch_lookups, row, swap):
    look_up, watch = watch_lookups
    before, calls = table.clone(), []

    def kernel(table, rows):
        result = table[rows]
        calls.append(None)
        if len(calls) == 2:
            table.numpy()[row, 9] = -1
        return result

    with watch(kernel, swap=swap) as results:
        for _ in range(3):
            look_up(table, FIRST_AND_LAST)
    assert results.counts == {"pass": 2, "fail": 1} and torch.equal(table, before)


def test_a_copy_that_a_kernel_wrote_before_it_declined_is_not_used_again(table, watch_lookups):
    look_up, watch = watch_lookups

    def kernel(table, rows):
        if len(rows) == 1:
            table.zero_()
            raise optrace.Unsupported("one row")
        return table[rows]

    with watch(kernel) as results:
        for rows in (FIRST_AND_LAST, FIRST_AND_LAST[:1], FIRST_AND_LAST):
            look_up(table, rows)
    assert results.counts == {"pass": 2, "skipped": 1}


def test_a_write_past_the_end_fails(table, watch_lookups):
    look_up, watch = watch_lookups

    def kernel(table, rows):
        table.as_strided((1,), (1,), table.storage_offset() + table.numel()).zero_()
        return table[rows]

    with watch(kernel) as results:
        look_up(table, FIRST_AND_LAST)
    assert only_failure(results).cause == "overrun"
