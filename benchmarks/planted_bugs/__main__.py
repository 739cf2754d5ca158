"""Reduce each planted bug, and run its repro script where only NumPy is installed, before and after the fix."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import optrace
from benchmarks.planted_bugs import reference
from benchmarks.planted_bugs.bugs import BUGS, Bug

KERNELS = Path(__file__).with_name("kernels.py").read_text()
FLAGS = ("--impl", "kernels.py", "--ref", reference.__file__, "--json")
ROW = "{:<10} {:>10} {:>8} {:>9} {:>6} {:>8}  {:<11} {}"
FACTOR, SECONDS = 4, 30


def command(*args: Any) -> dict[str, Any]:
    done = subprocess.run([sys.executable, "-m", "optrace", *map(str, args), *FLAGS], capture_output=True, check=False)
    (row,) = json.loads(done.stdout or sys.exit(done.stderr.decode()))
    return dict(row)


def recorded(bug: Bug, sizes: tuple[int, ...], folder: str) -> optrace.Case:
    with optrace.capture(2, dir=folder):
        optrace.op(args=bug.hints)(getattr(reference, bug.op))(*bug.arguments(*sizes))
    (case,) = optrace.load(folder)
    return case


def bare_python(*args: str) -> int:
    """The exit status of a Python that can import NumPy, and no other package."""
    if not os.path.exists("site"):
        os.mkdir("site")
        for path in Path(np.__file__).parent.parent.glob("numpy*"):
            Path("site", path.name).symlink_to(path)
    environ = os.environ | {"PYTHONPATH": os.path.abspath("site")}
    return subprocess.run([sys.executable, "-SB", *args], env=environ, capture_output=True, check=False).returncode


def measure(bug: Bug) -> tuple[bool, bool]:
    """Prints a row. Returns whether `reduce` met its targets, and whether the script did."""
    Path("kernels.py").write_text(KERNELS)
    large, smallest = recorded(bug, bug.large, f"{bug.op}_large"), recorded(bug, bug.smallest, f"{bug.op}_smallest")
    assert command("replay", smallest.path)["status"] in ("fail", "crash"), f"the smallest {bug.op} does not fail"
    least = sum(tensor.count for tensor in smallest.record.tensors.values())
    start = time.perf_counter()
    found = command("reduce", large.path, "-o", "reduced")
    seconds, ratio = time.perf_counter() - start, found["elements"] / least
    script = command("repro", found["path"], "-o", f"{bug.op}_repro")["path"]
    before = bare_python(script)
    Path("kernels.py").write_text(KERNELS.replace("FIXED = False", "FIXED = True"))
    after = bare_python(script)
    sizes = (f"{size:,}" for size in (found["elements_before"], found["elements"], least))
    statuses, needs = f"{before}, then {after}", "; ".join(found["needs"])
    print(ROW.format(bug.kind, *sizes, f"{ratio:.2f}", f"{seconds:.1f}", statuses, needs), flush=True)
    return ratio <= FACTOR and seconds < SECONDS, (before, after) == (1, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[bug.kind for bug in BUGS], help="these kinds of bug")
    only = parser.parse_args().only
    print(ROW.format("bug", "elements", "reduced", "smallest", "ratio", "seconds", "repro exits", "what mattered"))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        assert bare_python("-c", "import optrace") and not bare_python("-c", "import numpy")
        reduced, shown = zip(*(measure(bug) for bug in BUGS if not only or bug.kind in only), strict=True)
    print(f"\n{sum(reduced)} of {len(reduced)} came within {FACTOR}x of the smallest in under {SECONDS} s.")
    print(f"{sum(shown)} of {len(shown)} scripts failed without optrace, and passed once the kernel was fixed.")


if __name__ == "__main__":
    main()
