"""What optrace adds to one call of a decorated function, beside a peer that does the same job.

Each row is a function that takes an empty folder and yields `Result`s. A floor is a bare recorder that does only
what any crash-proof recorder must, so it shows the least that the work can cost.
"""

import functools
import itertools
import os
import time
from contextlib import nullcontext
from unittest import mock

import torch
from optrace_adapters.torch import tensors

import optrace
from benchmarks.peers.flashinfer import api_logging
from benchmarks.peers.kernels import add
from benchmarks.peers.timing import Result, added, allocated, interleaved, megabytes
from optrace.store.case_file import encode_json
from optrace.store.log.entries import CallBegin, CallEnd

ROUNDS = 15


def call_loop(function, count, pairs, context=nullcontext):
    """Return a function that calls `function` on the next `count` pairs of arguments, inside `context()`."""

    def run():
        with context():
            for x, y in itertools.islice(pairs, count):
                function(x, y)

    return run


def added_cost(functions, rounds, count, pairs):
    """Return the seconds that each named function adds to one call, beyond the one named `plain`."""
    loops = {name: call_loop(function, count, pairs) for name, function in functions.items()}
    return added(interleaved(rounds, **loops), count)


def small_pair():
    return torch.randn(8, 16), torch.randn(8, 16)


def compare_with_flashinfer(title, folder, pairs, *, mode, level, count, target):
    """Return the cost of a call in one of optrace's modes, beside its cost at one of FlashInfer's logging levels."""
    peer = api_logging(level, folder).flashinfer_api(add)
    times = interleaved(
        ROUNDS,
        plain=call_loop(add, count, pairs),
        peer=call_loop(peer, count, pairs),
        optrace=call_loop(optrace.op(add), count, pairs, lambda: optrace.capture(mode, dir=folder)),
    )
    cost = added(times, count)
    return Result(title, cost["optrace"], f"FlashInfer level {level}", cost["peer"], target)


def capture_off(_folder):
    def second(x, y):
        return y

    @functools.wraps(second)
    def bare_wrapper(*args, **kwargs):
        return second(*args, **kwargs)

    functions = {"plain": second, "bare": bare_wrapper, "optrace": optrace.op(second)}
    cost = added_cost(functions, rounds=25, count=200_000, pairs=itertools.repeat((1, 2)))
    yield Result("Decorated call, capture off", cost["optrace"], "a bare wrapper", cost["bare"], 1 / 1.3)


def mode_1(folder):
    pairs = itertools.repeat(small_pair())
    yield compare_with_flashinfer("Mode 1, a repeated signature", folder, pairs, mode=1, level=3, count=5000, target=5)


def floor(folder):
    """Time the floor of mode 1. It has no signature look-up, stack of calls, aliasing check or call site."""

    def record_minimally(x, y):
        addresses = [tensors.locate(x)[1], tensors.locate(y)[1]]
        tensors.snapshot()
        begin = CallBegin(1, time.time_ns(), 1, "add", "add_0123456789abcdef", addresses, __file__, 1)
        log.write(encode_json(begin) + b"\n")
        result = add(x, y)
        end = CallEnd(1, time.time_ns(), "add_0123456789abcdef", [tensors.locate(result)[1]])
        log.write(encode_json(end) + b"\n")

    functions = {"plain": add, "floor": record_minimally, "peer": api_logging(3, folder).flashinfer_api(add)}
    with open(folder / "log", "ab", buffering=0) as log:
        cost = added_cost(functions, ROUNDS, count=5000, pairs=itertools.repeat(small_pair()))
    yield Result("Its floor: three descriptors, the state, two appends", cost["floor"], "the same", cost["peer"], None)


def mode_3(folder):
    pairs = itertools.repeat(small_pair())
    with mock.patch.dict(os.environ, GEN_CASE_LOG=str(folder / "optrace.log")):
        yield compare_with_flashinfer("Mode 3, to a file", folder, pairs, mode=3, level=3, count=5000, target=3)


def mode_2(folder):
    count = 500
    loops = 3 * (ROUNDS + 1)  # three functions are timed, and each has a round to warm up
    pairs = iter([small_pair() for _ in range(loops * count)])
    title = "Mode 2, new small values each call"
    yield compare_with_flashinfer(title, folder, pairs, mode=2, level=10, count=count, target=10)


def large_tensors(folder):
    """Time a call with two new inputs and one output of 64 MiB each, beside a plain write of those three buffers."""
    buffers = [torch.randn(16 << 20) for _ in range(3)]
    x, y, out = buffers
    op = optrace.op("large")(lambda x, y: out)

    def plain_write():
        for index, tensor in enumerate(buffers):
            with open(folder / f"{index}.bin", "wb", buffering=0) as file:
                file.write(tensor.numpy().data)

    def start_afresh():
        for file in folder.rglob("*.bin"):
            file.unlink()
        for tensor in buffers:
            tensor[0] += 1

    with optrace.capture(2, dir=folder):
        times = interleaved(25, start_afresh, write=plain_write, optrace=lambda: op(x, y))
        start_afresh()
        peak = allocated(lambda: op(x, y))
    yield Result("Mode 2, three new 64 MiB tensors", times["optrace"], "a plain write", times["write"], 0.9)
    yield Result("The same, memory allocated", peak, "one copy", x.nbytes, None, megabytes)
