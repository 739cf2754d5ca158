"""Compare the times of `optrace bench` with those of `torch.utils.benchmark`, on honest kernels of 100 us to 50 ms.

    python -m benchmarks.bench_accuracy [--device cuda] [--repeats 5] [--only add_small,matmul_large]

The two take turns, each in new processes, and the table has the median of each over the repeats. `optrace bench` gets
this module as both kernel and reference, so its speed-up should be 1. The exit status is 1 if a kernel of 100 us or
more differs by over 15%. Use an idle machine. OMP_NUM_THREADS sets the threads of both.
"""

import argparse
import json
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import torch
from torch.utils.benchmark import Timer

import optrace

SHORTEST_JUDGED_SECONDS = 100e-6
LARGEST_DIFFERENCE = 0.15


def add(x, y):
    return x + y


def matmul(x, y):
    return x @ y


def softmax(x):
    return x.softmax(-1)


def row_sum(x):
    return x.sum(-1)


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def many_small_ops(x):
    for _ in range(40):
        x = x.tanh() + 0.5
    return x


def convolution(x, weight):
    return torch.nn.functional.conv2d(x, weight, padding=1)


def attention(query, key, value):
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


# Each kernel, with the shapes of its inputs. Some are limited by memory, some by arithmetic, and one by Python.
KERNELS = {
    "many_small_ops": (many_small_ops, [(8, 8)]),
    "add_small": (add, [(1024, 768)] * 2),
    "add_large": (add, [(4096, 4096)] * 2),
    "row_sum": (row_sum, [(2048, 1024)]),
    "softmax_small": (softmax, [(256, 1024)]),
    "softmax_large": (softmax, [(2048, 2048)]),
    "rms_norm": (rms_norm, [(512, 1024), (1024,)]),
    "matmul_small": (matmul, [(224, 224)] * 2),
    "matmul_medium": (matmul, [(512, 512)] * 2),
    "matmul_large": (matmul, [(1536, 1536)] * 2),
    "convolution": (convolution, [(4, 32, 56, 56), (32, 32, 3, 3)]),
    "attention": (attention, [(2, 8, 512, 64)] * 3),
}


def make_inputs(name, device):
    _, shapes = KERNELS[name]
    torch.manual_seed(0)
    return [torch.randn(shape).to(device) for shape in shapes]


def time_with_torch(name, device):
    # Until a process has freed a large block, glibc may make every call pay for new pages, which can take ten times
    # as long as the kernel. A real program has long done so, and so has the process that optrace times.
    torch.empty(31 << 20, dtype=torch.uint8)
    function, _ = KERNELS[name]
    names = {"function": function, "inputs": make_inputs(name, device)}
    timer = Timer("function(*inputs)", globals=names, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=0.5).median


def time_with_optrace(folder):
    """Return the row that `optrace bench --json` gives for the one case in this folder."""
    command = [sys.executable, "-m", "optrace", "bench", folder, "--impl", __file__, "--ref", __file__, "--json"]
    (row,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return row


def compare(name, device, repeats):
    """Return the median of torch's times, of optrace's times, and of optrace's speed-ups."""
    function, _ = KERNELS[name]
    torch_times, rows = [], []
    with TemporaryDirectory() as folder:
        with optrace.capture(2, dir=folder):
            optrace.op(function)(*make_inputs(name, device))
        for _ in range(repeats):
            with ProcessPoolExecutor(1, get_context("spawn")) as new_process:
                torch_times.append(new_process.submit(time_with_torch, name, device).result())
            rows.append(time_with_optrace(folder))
    optrace_seconds = statistics.median(row["median"] for row in rows)
    return statistics.median(torch_times), optrace_seconds, statistics.median(row["speedup"] for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default=",".join(KERNELS), help="the kernels' names, separated by commas")
    options = parser.parse_args()
    print(f"{'kernel':16}{'torch':>13}{'optrace':>13}{'difference':>12}{'speed-up':>10}")
    misses = []
    for name in options.only.split(","):
        expected, measured, speed_up = compare(name, options.device, options.repeats)
        difference = measured / expected - 1
        times = f"{expected * 1e6:10,.0f} us{measured * 1e6:10,.0f} us"
        print(f"{name:16}{times}{difference:+12.1%}{speed_up:9.2f}x", flush=True)
        if expected >= SHORTEST_JUDGED_SECONDS and abs(difference) > LARGEST_DIFFERENCE:
            misses.append(name)
    if misses:
        sys.exit(f"more than {LARGEST_DIFFERENCE:.0%} apart: {', '.join(misses)}")


if __name__ == "__main__":
    main()
