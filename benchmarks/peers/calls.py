"""What one decorated call costs."""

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
from optrace.store.log.entries import CallBegin, CallEnd, encode_lines


def repeat(function, count, arguments, around=nullcontext):
    def run():
        with around():
            for x, y in itertools.islice(arguments, count):
                function(x, y)

    return run


def capture_off(_):
    def second(x, y):
        return y

    @functools.wraps(second)
    def bare(*args, **kwargs):
        return second(*args, **kwargs)

    functions, count = {"plain": second, "bare": bare, "ours": optrace.op(second)}, 200_000
    cost = added(
        interleaved(25, **{n: repeat(f, count, itertools.repeat((1, 2))) for n, f in functions.items()}), count
    )
    yield Result("Decorated call, capture off", cost["ours"], "a bare wrapper", cost["bare"], 1 / 1.3)


def against_flashinfer(work, mode, level, target, folder, count, arguments):
    peer = api_logging(level, folder).flashinfer_api(add)
    ours = repeat(optrace.op(add), count, arguments, lambda: optrace.capture(mode, dir=folder))
    times = interleaved(15, plain=repeat(add, count, arguments), peer=repeat(peer, count, arguments), ours=ours)
    cost = added(times, count)
    return Result(work, cost["ours"], f"FlashInfer level {level}", cost["peer"], target)


def small_pair():
    return torch.randn(8, 16), torch.randn(8, 16)


def mode_1(folder):
    yield against_flashinfer("Mode 1, a repeated signature", 1, 3, 5, folder, 5000, itertools.repeat(small_pair()))


def floor(folder):
    """What mode 1 cannot do without: no look-up, no mode stack, no aliasing check and no call site."""

    def unavoidable(x, y):
        at, _ = [tensors.locate(x)[1], tensors.locate(y)[1]], tensors.snapshot()
        log.write(encode_lines([CallBegin(1, time.time_ns(), 1, "add", "add_0123456789abcdef", at, __file__, 1)]))
        result = add(x, y)
        log.write(encode_lines([CallEnd(1, time.time_ns(), "add_0123456789abcdef", [tensors.locate(result)[1]])]))

    functions = {"plain": add, "floor": unavoidable, "peer": api_logging(3, folder).flashinfer_api(add)}
    with open(folder / "log", "ab", buffering=0) as log:
        pairs = itertools.repeat(small_pair())
        cost = added(interleaved(15, **{name: repeat(f, 5000, pairs) for name, f in functions.items()}), 5000)
    yield Result("Its floor: three descriptors, the state, two appends", cost["floor"], "the same", cost["peer"], None)


def mode_3(folder):
    with mock.patch.dict(os.environ, GEN_CASE_LOG=str(folder / "optrace.log")):
        yield against_flashinfer("Mode 3, to a file", 3, 3, 3, folder, 5000, itertools.repeat(small_pair()))


def mode_2(folder):
    fresh = iter([small_pair() for _ in range(3 * 16 * 500)])
    yield against_flashinfer("Mode 2, new small values each call", 2, 10, 10, folder, 500, fresh)


def large_tensors(folder):
    """Two new inputs and one output of 64 MiB each, against writing those three buffers."""
    x, y, out = buffers = [torch.randn(16 << 20) for _ in range(3)]
    op = optrace.op("large")(lambda x, y: out)

    def plain_write():
        for i, tensor in enumerate(buffers):
            with open(folder / f"{i}.bin", "wb", buffering=0) as file:
                file.write(tensor.numpy().data)

    def renew():
        for file in folder.rglob("*.bin"):
            file.unlink()
        for tensor in buffers:
            tensor[0] += 1

    with optrace.capture(2, dir=folder):
        times = interleaved(25, renew, write=plain_write, ours=lambda: op(x, y))
        renew()
        peak = allocated(lambda: op(x, y))
    yield Result("Mode 2, three new 64 MiB tensors", times["ours"], "a plain write", times["write"], 0.9)
    yield Result("The same, memory allocated", peak, "one copy", x.nbytes, None, megabytes)
