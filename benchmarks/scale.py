"""Time `ls`, `log`, `diff` and `report` on a large corpus and on a tenth of it, and the page in Chromium."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

CALLS_PER_CASE = 10

# Each call feeds the next. Halfway, the second run makes an extra call and a wrong one, and then never agrees again.
PROGRAM = f"""
import sys
import numpy as np
import optrace

cases, faulty = int(sys.argv[1]), sys.argv[2] == "b"

def advance(x, size):
    return np.resize(x, size) + np.float32(1e5 if faulty and step == cases // 2 else 1)

ops = [optrace.op(f"op{{number}}")(advance) for number in range(50)]
x = np.random.default_rng(0).random(16, np.float32)
for step in range(cases):
    if faulty and step == cases // 2 - 1:
        optrace.op("extra")(advance)(x, 1)
    for _ in range({CALLS_PER_CASE}):
        y = ops[step % len(ops)](x, 16 + step % 199)
    x = y
"""

COMMANDS = {  # and the exit status of each
    "ls a": 0,
    "log a": 0,
    "log a --tail 10": 0,
    "log a --nan": 0,
    "diff a b": 1,
    "report a -o report.html": 0,
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.1f} s of CPU), {self.megabytes:.0f} MB"


def run(command: str, status: int, folder: str) -> Cost:
    start, arguments = time.perf_counter(), [sys.executable, "-m", "optrace", *command.split()]
    process = subprocess.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL)
    _, ending, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(ending)
    if process.returncode != status:
        sys.exit(f"optrace {command} exited with {process.returncode}, not {status}")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)


def open_page(file: str) -> dict[str, Cost]:
    """Until the rows are painted, in a browser that is already running. The memory is the script's heap."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_content("<p>A new browser takes a while to find its fonts.")
        page.screenshot()
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def metric(name: str) -> float:
            return next(m["value"] for m in session.send("Performance.getMetrics")["metrics"] if m["name"] == name)

        def painted(action, fresh: bool = False) -> Cost:
            busy, start = 0 if fresh else metric("TaskDuration"), time.perf_counter()
            action()
            page.wait_for_selector("#cases tbody tr")
            page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            return Cost(time.perf_counter() - start, metric("TaskDuration") - busy, metric("JSHeapUsedSize") / 1e6)

        return {
            "open the page": painted(lambda: page.goto(f"file://{file}"), fresh=True),
            "filter it": painted(lambda: page.fill("#filter", "float32")),
            "sort it": painted(lambda: page.click("#cases th >> text=shapes")),
        }


def measure(cases: int) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as folder:
        for side in "ab":
            variables = os.environ | {"GEN_CASE": "2", "GEN_CASE_DIR": f"{folder}/{side}"}
            subprocess.run([sys.executable, "-c", PROGRAM, str(cases), side], env=variables, check=True)
        os.sync()  # or the first command would share the disk with the recording
        costs = {f"`{command}`": run(command, status, folder) for command, status in COMMANDS.items()}
        return costs | open_page(f"{folder}/report.html")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000, help="each is called ten times, and takes 8 kB of disk")
    cases = parser.parse_args().cases
    small, large = measure(cases // 10), measure(cases)
    titles = (f"{n:,} cases, {n * CALLS_PER_CASE:,} calls" for n in (cases // 10, cases))
    print(f"| | {' | '.join(titles)} | Growth in time |\n|---|---|---|---|")
    for name in small:
        print(f"| {name} | {small[name]} | {large[name]} | {large[name].seconds / small[name].seconds:.1f}x |")


if __name__ == "__main__":
    main()
