"""Time capture, replay and comparison on other kinds of input, through each interface.

python -m benchmarks.wide [capture] [replay] [compare] [start] [memory]
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import torch

import optrace
from benchmarks.peers.timing import added, duration, interleaved
from optrace.recording import summary

NEW = "PyTorch, a new signature on each call"
sizes = itertools.count(1)

# Each makes one call's arguments, with new values.
CALLS = {
    "NumPy, two 8x16": lambda: [np.random.rand(8, 16).astype(np.float32) for _ in "xy"],
    "PyTorch, two 8x16": lambda: [torch.randn(8, 16) for _ in "xy"],
    "JAX, two 8x16": lambda: [jnp.asarray(np.random.rand(8, 16)) for _ in "xy"],
    "PyTorch, two strided 8x16": lambda: [torch.randn(32, 8)[::2].T for _ in "xy"],
    "PyTorch, two strided 1 MiB": lambda: [torch.randn(1024, 512)[::2].T for _ in "xy"],
    "PyTorch, 100 tensors of 8x16": lambda: [torch.randn(8, 16) for _ in range(100)],
    NEW: lambda: [torch.randn(8, 16), torch.randn(8, 16), next(sizes)],
}


def first(x, *_):
    return x


def in_threads(count, work, batches):
    threads = [threading.Thread(target=work, args=[batches.pop()]) for _ in range(count)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))


def capture_cost(make, mode, folder, threads=1, rounds=5):
    calls = 16 if make()[0].nbytes > 10_000 else 200
    batches = [[make() for _ in range(calls)] for _ in range(2 * threads * (rounds + 1))]
    op, passes = optrace.op(first), 1 if mode == 2 or make is CALLS[NEW] else 2000 // calls

    def recorded(batch):
        with optrace.capture(mode, dir=folder):
            list(itertools.starmap(op, batch * passes))

    times = interleaved(
        rounds,
        plain=lambda: in_threads(threads, lambda batch: list(itertools.starmap(first, batch * passes)), batches),
        ours=lambda: in_threads(threads, recorded, batches),
    )
    return duration(added(times, calls * passes * threads)["ours"])


def capture(folder):
    os.environ["GEN_CASE_LOG"] = str(folder / "log")
    yield "Added to a call", "Mode 1", "Mode 2, new values", "Mode 3, to a file"
    for name, make in CALLS.items():
        yield name, *(capture_cost(make, mode, folder) for mode in (1, 2, 3))
    yield (
        "PyTorch, two 8x16, in 8 threads",
        *(capture_cost(CALLS["PyTorch, two 8x16"], m, folder, 8) for m in (1, 2, 3)),
    )
    del os.environ["GEN_CASE_LOG"]


def seconds_of(*arguments, folder=None):
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def replay(folder):
    yield "Replaying NumPy cases, start-up included", "`optrace.check`", "`optrace replay`", "pytest"
    for count, elements in ((1000, 128), (10_000, 128), (10, 1 << 22), (10, 10 << 22)):
        with tempfile.TemporaryDirectory(dir=folder) as cases:
            with optrace.capture(2, dir=cases):
                for _ in range(count):
                    optrace.op(np.negative)(np.random.default_rng().random(elements, np.float32))
            script = "import numpy, optrace; assert all(optrace.check(c, numpy.negative) for c in optrace.load())"
            ways = (
                ["-c", script],
                ["-m", "optrace", "replay", "--impl", "numpy"],
                ["-m", "pytest", "--optrace-impl=numpy"],
            )
            yield f"{count:,} cases of {elements:,} elements", *(duration(seconds_of(*w, folder=cases)) for w in ways)


def compare(_):
    yield "`optrace.compare`", "Rounding only", "A wrong element", "All wrong"
    for dtype, count in itertools.product((torch.float32, torch.bfloat16), (1 << 10, 1 << 20, 10 << 20)):
        exact = torch.randn(count // 256, 256)
        expected, near = exact.to(dtype), (exact * (1 + torch.finfo(dtype).eps * torch.randn_like(exact) / 2)).to(dtype)
        one = near.index_put((torch.tensor(1),) * 2, near.max() * 9)
        yield f"{count:,} {str(dtype).removeprefix('torch.')}", *(comparing(a, expected) for a in (near, one, -near))


def comparing(actual, expected):
    repeats = max(1, 100_000 // actual.numel())
    return duration(
        statistics.median(timeit.repeat(lambda: optrace.compare(actual, expected), number=repeats)) / repeats
    )


def start(folder):
    with optrace.capture(2, dir=folder):
        optrace.op(first)(torch.ones(3))
    bare = min(seconds_of("-c", "") for _ in range(9))
    yield "Start-up, beyond Python's own", "Time"
    for name, arguments in {"import optrace": ("-c", "import optrace"), "optrace ls": ("-m", "optrace", "ls")}.items():
        yield f"`{name}`", duration(min(seconds_of(*arguments, folder=folder) for _ in range(9)) - bare)


GROWTH = """
import itertools, numpy as np, optrace, sys
op, x = optrace.op("op")(lambda x, n: x), np.ones(4)
numbers = itertools.count() if sys.argv[1] == "new" else itertools.repeat(0)
for calls in (100_000, 900_000):
    for n in itertools.islice(numbers, calls):
        op(x, n)
    print(next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) // 1000, "MB")
"""


def memory(folder):
    yield "Peak memory of the process, in mode 1", "After 100,000 calls", "After a million"
    for name, kind in (("One signature", "same"), ("No signature repeats", "new")):
        environ = os.environ | {"GEN_CASE": "1", "GEN_CASE_DIR": str(folder)}
        done = subprocess.run(
            [sys.executable, "-c", GROWTH, kind], env=environ, check=True, capture_output=True, text=True
        )
        yield name, *done.stdout.splitlines()


def main():
    tables = {table.__name__: table for table in (capture, replay, compare, start, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*")
    torch.set_num_threads(1)
    for name in parser.parse_args().tables or tables:
        with tempfile.TemporaryDirectory() as folder:
            for number, row in enumerate(tables[name](Path(folder))):
                print("| " + " | ".join(row) + " |" + ("" if number else "\n" + "|---" * len(row) + "|"), flush=True)
        print()
    summary.cancel()


if __name__ == "__main__":
    main()
