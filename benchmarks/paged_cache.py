"""Record paged attention and a cache write on a pool of 4 GiB, and run every command on the cases.

    python -m benchmarks.paged_cache [GIB]

The pool's memory is touched only in the pages that the calls use. The script prints what a recorded call costs on a
small pool and on the large one, and then each command's exit status, its time, and the peak memory of its largest
process.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import optrace
from optrace import Arg

PAGE_SHAPE = (16, 8, 128)  # tokens, heads, and the width of a head
PAGE_BYTES = 2 * 16 * 8 * 128 * 2  # keys and values, in bfloat16
SEQUENCES = 4
PAGES_PER_SEQUENCE = 8
TIMED_CALLS = 30
LARGEST_CASE_BYTES = 5_000_000

IMPORTS = "from benchmarks import paged_cache as right\n"
MODULES = {
    "reference.py": """
def attention(q, keys, values, table):
    return right.attention(q.double(), keys, values, table).to(q.dtype)
def write_cache(keys, values, slots, new):
    right.write_cache(keys, values, slots, new)
""",
    "good.py": """
def attention(q, keys, values, table):
    return right.attention(q.float(), keys, values, table).to(q.dtype)
def write_cache(keys, values, slots, new):
    for slot, token in zip(slots, new):
        right.write_cache(keys, values, slot, token)
""",
    "wrong_page.py": """
def attention(q, keys, values, table):
    return right.attention(q, keys, values, table.where(table < 0, (table + 1) % len(keys)))
def write_cache(keys, values, slots, new):
    right.write_cache(keys, values, slots, new)
    values[(slots[0] // 16 + 1) % len(values), 0] = 0
""",
    "slightly_wrong.py": """
def attention(q, keys, values, table):
    return right.attention(q, keys, values, table) * 1.1
""",
}
WITH_REFERENCE = "--ref reference.py"
COMMANDS = [  # each with the exit status that is right
    ("replay --impl good.py", 0),
    (f"replay --impl good.py {WITH_REFERENCE}", 0),
    ("replay --impl wrong_page.py --ops attention", 1),
    ("replay --impl wrong_page.py --ops write_cache", 1),
    (f"replay --impl slightly_wrong.py {WITH_REFERENCE}", 1),
    (f"replay mode1 --impl good.py {WITH_REFERENCE}", 0),
    (f"replay mode1 --impl wrong_page.py {WITH_REFERENCE} --ops attention", 1),
    (f"reduce gen_case --ops attention --impl wrong_page.py {WITH_REFERENCE} --budget 10 -o small", 0),
    (f"repro gen_case --ops attention --impl wrong_page.py {WITH_REFERENCE} -o bug", 0),
    (f"stress --impl good.py {WITH_REFERENCE} --budget 5", 0),
    (f"bench --impl good.py {WITH_REFERENCE}", 0),
    ("log --nan", 0),
]


def attention(q, keys, values, table):
    """Return one step of attention over the pages in each row of `table`, in q's dtype. An entry of -1 is padding."""
    used_keys, used_values = (pool[table].flatten(1, 2).to(q.dtype) for pool in (keys, values))
    is_padding = (table < 0).repeat_interleave(PAGE_SHAPE[0], 1)[:, None]
    scores = torch.einsum("bhd,bthd->bht", q, used_keys).masked_fill(is_padding, -torch.inf)
    return torch.einsum("bht,bthd->bhd", (scores / PAGE_SHAPE[2] ** 0.5).softmax(-1), used_values)


def write_cache(keys, values, slots, new):
    pages, places = slots // PAGE_SHAPE[0], slots % PAGE_SHAPE[0]
    keys[pages, places] = new
    values[pages, places] = -new


def _hints_for(pages):
    return {"keys": Arg(rows=pages), "values": Arg(rows=pages)}


recorded_attention = optrace.op(args=lambda q, keys, values, table: _hints_for(table))(attention)
recorded_write = optrace.op(args=lambda keys, values, slots, new: _hints_for(slots // PAGE_SHAPE[0]))(write_cache)


def time_decode_step(pool):
    """Write a token to new pages of the pool, and attend to those pages. Return the seconds that both calls took."""
    table = torch.randint(1, pool.shape[1] - 1, (SEQUENCES, PAGES_PER_SEQUENCE), dtype=torch.int32)
    table[0, -2:] = -1
    for pages in (table, [0, -1]):
        pool[:, pages] = torch.randn(pool[:, pages].shape).to(pool.dtype)
    q, new = torch.randn(2, SEQUENCES, *PAGE_SHAPE[1:]).to(pool.dtype)
    slots = table[:, 0].long() * PAGE_SHAPE[0] + 3
    start = time.perf_counter()
    recorded_write(pool[0], pool[1], slots, new)
    recorded_attention(q, pool[0], pool[1], table)
    return time.perf_counter() - start


def make_pool(size):
    return torch.empty(2, size // PAGE_BYTES, *PAGE_SHAPE, dtype=torch.bfloat16)


def print_capture_times(sizes):
    for mode in (1, 2):
        for size in sizes:
            pool = make_pool(size)
            with tempfile.TemporaryDirectory() as folder, optrace.capture(mode, dir=folder):
                seconds = statistics.median(time_decode_step(pool) for _ in range(TIMED_CALLS))
            print(f"mode {mode}, pool of {size >> 20:,} MiB: {1000 * seconds:.2f} ms for both calls")


def record_cases(folder, size):
    """Record one step in mode 2 and one in mode 1. Return whether each case is small enough."""
    pool = make_pool(size)
    for mode, name in ((2, "."), (1, "mode1")):
        with optrace.capture(mode, dir=folder / name):
            time_decode_step(pool)
    are_small = True
    for op in ("attention", "write_cache"):
        case_bytes = sum(path.stat().st_size for path in (folder / "gen_case" / op).rglob("*") if path.is_file())
        print(f"the case of {op}: {case_bytes / 1e6:.2f} MB")
        are_small &= case_bytes < LARGEST_CASE_BYTES
    return are_small


def largest_peak_below(pid):
    """Return the most memory, in KiB, that this process or one of its running descendants has had. It needs Linux."""
    try:
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        children = [
            child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
        ]
    except OSError:  # The process has just ended.
        return 0
    return max([int(peak[1]) if peak else 0, *map(largest_peak_below, children)])


def run_command(folder, command, right_status):
    """Run optrace, print what it cost, and return whether it gave the right exit status."""
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        arguments = [sys.executable, "-m", "optrace", *command.split()]
        process = subprocess.Popen(arguments, cwd=folder, env=variables, stdout=output, stderr=output)
        peak = 0
        while (status := process.poll()) is None:
            peak = max(peak, largest_peak_below(process.pid))
            time.sleep(0.05)
        print(f"exit {status}, {time.perf_counter() - start:5.1f} s, {peak >> 10:5,} MiB: {command}")
        output.seek(0)
        for line in output:
            if status != right_status or "Arg(rows" in line:
                print("    " + line.strip())
    return status == right_status


def main():
    size = int(float(sys.argv[1]) * 2**30) if sys.argv[1:] else 4 << 30
    torch.manual_seed(0)
    print_capture_times([32 << 20, size])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, source in MODULES.items():
            (folder / file).write_text(IMPORTS + source)
        outcomes = [record_cases(folder, size)]
        outcomes += [run_command(folder, command, status) for command, status in COMMANDS]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
