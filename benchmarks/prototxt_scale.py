"""How the time and memory to read a prototxt grow with its size: `python benchmarks/prototxt_scale.py [MB ...]`."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from optrace.formats.prototxt.read import read_prototxt

VALUES = np.random.default_rng(0).standard_normal(10_000, np.float32)
BITS = VALUES.view(np.int32)
SPELLINGS = {  # what goes before the values, the values, and what follows them
    "value_f": ("", "".join(f"  value_f: {x:.9g}\n" for x in VALUES), ""),
    "value_h": ("", "".join(f'  value_h: "{x:x}"\n' for x in BITS.view(np.uint32)), ""),
    "value_i": ("", "".join(f"  value_i: {x}\n" for x in BITS), ""),
    "one list": ("value_f: [", "".join(f"{x:.9g}, " for x in VALUES), "]"),
    "comments": ("", "".join(f"  value_f: {x:.9g}  # a note\r\n" for x in VALUES), ""),
}


def write(path, spelling, megabytes):
    before, values, after = SPELLINGS[spelling]
    repeats = round(megabytes * 1e6 / len(values))
    with path.open("w", newline="") as file:
        file.write(f'op_name: "f" input {{ id: "x" shape {{ dims: {repeats} dims: {VALUES.size} }} ')
        file.writelines(["dtype: DTYPE_FLOAT\n", before, *[values] * repeats, after, "}\n"])


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(path):
    """CPU seconds, and how far the process's peak memory rose."""
    start, floor = time.process_time(), peak_bytes()
    x = read_prototxt(path).read_input("x")
    cost = time.process_time() - start, peak_bytes() - floor
    assert (x == VALUES).all()
    return cost


def main():
    print(f"{'spelling':<10}{'MB':>6}{'CPU s':>8}{'MB/s':>8}{'memory MB':>11}{'x file':>8}")
    fresh = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)  # a peak never falls again
    with TemporaryDirectory() as folder, fresh:
        for spelling in SPELLINGS:
            for megabytes in map(float, sys.argv[1:] or (10, 100)):
                write(path := Path(folder, "case.prototxt"), spelling, megabytes)
                seconds, memory = fresh.submit(measure, path).result()
                size = path.stat().st_size
                speed = f"{size / 1e6:6.0f}{seconds:8.2f}{size / 1e6 / seconds:8.1f}"
                print(f"{spelling:<10}{speed}{memory / 1e6:11.0f}{memory / size:8.1f}")


if __name__ == "__main__":
    main()
