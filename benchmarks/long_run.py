"""Record a long run under a disk limit, end it with a segfault, and check what is left.

    python benchmarks/long_run.py [--calls 10000000] [--limit 20] [--modes 1 2 3] [--kinds repeated new]

The calls either repeat one signature, with new values each time, or have an ever new one. For each combination this
prints the disk use, the peak memory, the calls that the log lists and counts as missing, and the fatal call's replay.
The exit status is 1 if any of them is wrong.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = """
import ctypes, sys
import numpy as np
import optrace

@optrace.op
def step(x, rate, fatal=False):
    if fatal:
        ctypes.string_at(0)
    return x * rate

if __name__ == "__main__":
    calls = int(sys.argv[1])
    is_new = sys.argv[2] == "new"
    x = np.zeros(16)
    for number in range(1, calls + 1):
        x[0] = number
        step(x, number if is_new else 2)
        if number in (calls // 4, calls):
            # This is the peak memory in KiB. `ru_maxrss` would include the parent's.
            print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], flush=True)
    step(np.ones(7), 2, fatal=True)
"""

MOST_GROWTH = 1.05  # of the peak memory, over the last three quarters of the run


def run(folder, *args, **variables):
    return subprocess.run(args, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False)


def optrace(folder, *args):
    return run(folder, sys.executable, "-m", "optrace", *args)


def count_missing(notes):
    """Return the number of calls that the notes of `optrace log` say are not listed."""
    lines = [line for line in notes.splitlines() if "logged without a case" not in line]
    return sum(int(count.replace(",", "")) for count in re.findall(r"([\d,]+) calls are missing", "\n".join(lines)))


def replay_fatal_call(folder, path):
    """Return the status that replay gives to the fatal call's case. Mode 3 has none."""
    if path is None:
        return None
    (row,) = json.loads(optrace(folder, "replay", path, "--impl", "program.py", "--json").stdout)
    return row["status"]


def check_run(folder, mode, kind, calls, limit_mib):
    """Record one run in an empty folder, print a line about it, and return whether all is as it should be."""
    (folder / "program.py").write_text(PROGRAM)
    variables = {"GEN_CASE": mode, "GEN_CASE_DIR": "out", "GEN_CASE_MAX_BYTES": f"{limit_mib}M"}
    log_path = "out"
    if mode == "3":
        log_path = variables["GEN_CASE_LOG"] = "out/events.jsonl"
    program = run(folder, sys.executable, "program.py", str(calls), kind, **variables)
    early_kib, late_kib = map(int, program.stdout.split())
    disk_kib = int(run(folder, "du", "-sk", "out").stdout.split()[0])
    log = optrace(folder, "log", log_path, "--json")
    listed = json.loads(log.stdout)
    missing = count_missing(log.stderr)
    unfinished = [row for row in listed if row["status"] == "unfinished"]
    replayed = replay_fatal_call(folder, listed[-1]["path"])
    checks = [
        program.returncode == -signal.SIGSEGV,
        disk_kib <= limit_mib * 1024,
        late_kib <= early_kib * MOST_GROWTH,
        len(listed) + missing == calls + 1,
        [row["call"] for row in unfinished] == [calls + 1],
        replayed == (None if mode == "3" else "crash"),
    ]
    print(
        f"mode {mode}, {kind}, {calls:,} calls: {disk_kib / 1024:.1f} MiB on disk; "
        f"memory {early_kib / 1024:.1f} MiB at a quarter, {late_kib / 1024:.1f} at the end; "
        f"{len(listed):,} listed + {missing:,} missing; replay: {replayed}; {'ok' if all(checks) else 'WRONG'}",
        flush=True,
    )
    return all(checks)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=10_000_000)
    parser.add_argument("--limit", type=int, default=20, help="in MiB")
    parser.add_argument("--modes", nargs="+", choices=["1", "2", "3"], default=["1", "2", "3"])
    parser.add_argument("--kinds", nargs="+", choices=["repeated", "new"], default=["repeated", "new"])
    options = parser.parse_args()
    results = []
    for kind in options.kinds:
        for mode in options.modes:
            with tempfile.TemporaryDirectory() as folder:
                results.append(check_run(Path(folder), mode, kind, options.calls, options.limit))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
