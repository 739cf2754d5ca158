"""Time capture, replay and comparison on other kinds of input, through each interface.

    python -m benchmarks.wide [capture] [replay] [compare] [start] [memory]

Each name is that of a function below, which yields the rows of one table.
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

NEW_SIGNATURES = "PyTorch, a new signature on each call"
distinct_integers = itertools.count(1)

# Each function makes the arguments of one call, with new values.
CALLS = {
    "NumPy, two 8x16": lambda: [np.random.rand(8, 16).astype(np.float32) for _ in "xy"],
    "PyTorch, two 8x16": lambda: [torch.randn(8, 16) for _ in "xy"],
    "JAX, two 8x16": lambda: [jnp.asarray(np.random.rand(8, 16)) for _ in "xy"],
    "PyTorch, two strided 8x16": lambda: [torch.randn(32, 8)[::2].T for _ in "xy"],
    "PyTorch, two strided 1 MiB": lambda: [torch.randn(1024, 512)[::2].T for _ in "xy"],
    "PyTorch, 100 tensors of 8x16": lambda: [torch.randn(8, 16) for _ in range(100)],
    NEW_SIGNATURES: lambda: [torch.randn(8, 16), torch.randn(8, 16), next(distinct_integers)],
}


def return_first(x, *_):
    return x


def run_in_threads(work, batches):
    """Run `work` on each batch, each in a thread of its own."""
    threads = [threading.Thread(target=work, args=[batch]) for batch in batches]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def call_on_each(function, batch):
    return list(itertools.starmap(function, batch))


def capture_cost(make_arguments, mode, folder, threads=1, rounds=5):
    """Return the time that capture adds to one call. A *batch* is the arguments of one thread's calls in one round."""
    calls = 16 if make_arguments()[0].nbytes > 10_000 else 200
    unused_batches = [[make_arguments() for _ in range(calls)] for _ in range(2 * threads * (rounds + 1))]
    each_call_must_be_new = mode == 2 or make_arguments is CALLS[NEW_SIGNATURES]
    repeats = 1 if each_call_must_be_new else 2000 // calls
    op = optrace.op(return_first)

    def plain(batch):
        call_on_each(return_first, batch * repeats)

    def recorded(batch):
        with optrace.capture(mode, dir=folder):
            call_on_each(op, batch * repeats)

    def run_round(work):
        run_in_threads(work, [unused_batches.pop() for _ in range(threads)])

    times = interleaved(rounds, plain=lambda: run_round(plain), recorded=lambda: run_round(recorded))
    return duration(added(times, calls * repeats * threads)["recorded"])


def capture(folder):
    os.environ["GEN_CASE_LOG"] = str(folder / "log")
    yield "Added to a call", "Mode 1", "Mode 2, new values", "Mode 3, to a file"
    for name, make in CALLS.items():
        yield name, *(capture_cost(make, mode, folder) for mode in (1, 2, 3))
    yield (
        "PyTorch, two 8x16, in 8 threads",
        *(capture_cost(CALLS["PyTorch, two 8x16"], mode, folder, threads=8) for mode in (1, 2, 3)),
    )
    del os.environ["GEN_CASE_LOG"]


def seconds_of(*arguments, folder=None):
    """Return how long Python takes with these arguments."""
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
            commands = (
                ["-c", script],
                ["-m", "optrace", "replay", "--impl", "numpy"],
                ["-m", "pytest", "--optrace-impl=numpy"],
            )
            times = [duration(seconds_of(*command, folder=cases)) for command in commands]
            yield f"{count:,} cases of {elements:,} elements", *times


def compare(_):
    yield "`optrace.compare`", "Rounding only", "A wrong element", "All wrong"
    for dtype, count in itertools.product((torch.float32, torch.bfloat16), (1 << 10, 1 << 20, 10 << 20)):
        exact = torch.randn(count // 256, 256)
        expected = exact.to(dtype)
        rounded = (exact * (1 + torch.finfo(dtype).eps * torch.randn_like(exact) / 2)).to(dtype)
        one_wrong = rounded.clone()
        one_wrong[1, 1] = rounded.max() * 9
        times = [comparison_time(actual, expected) for actual in (rounded, one_wrong, -rounded)]
        yield f"{count:,} {str(dtype).removeprefix('torch.')}", *times


def comparison_time(actual, expected):
    repeats = max(1, 100_000 // actual.numel())
    return duration(
        statistics.median(timeit.repeat(lambda: optrace.compare(actual, expected), number=repeats)) / repeats
    )


def start(folder):
    with optrace.capture(2, dir=folder):
        optrace.op(return_first)(torch.ones(3))
    bare = min(seconds_of("-c", "") for _ in range(9))
    yield "Start-up, beyond Python's own", "Time"
    for name, arguments in {"import optrace": ("-c", "import optrace"), "optrace ls": ("-m", "optrace", "ls")}.items():
        yield f"`{name}`", duration(min(seconds_of(*arguments, folder=folder) for _ in range(9)) - bare)


PRINT_PEAK_MEMORY = """
import itertools, numpy as np, optrace, sys
op, x = optrace.op("op")(lambda x, n: x), np.ones(4)
numbers = itertools.count() if sys.argv[1] == "new" else itertools.repeat(0)
for calls in (100_000, 100_000):
    for n in itertools.islice(numbers, calls):
        op(x, n)
    print(next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) // 1000, "MB")
"""


def memory(folder):
    yield "Peak memory of the process, in mode 1", "After 100,000 calls", "After 200,000"
    for name, kind in (("One signature", "same"), ("No signature repeats", "new")):
        environ = os.environ | {"GEN_CASE": "1", "GEN_CASE_DIR": str(folder)}
        done = subprocess.run(
            [sys.executable, "-c", PRINT_PEAK_MEMORY, kind], env=environ, check=True, capture_output=True, text=True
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
                print(f"| {' | '.join(row)} |", flush=True)
                if number == 0:
                    print("|---" * len(row) + "|")
        print()
    summary.cancel()  # Otherwise optrace would print what it recorded when this process ends.


if __name__ == "__main__":
    main()
