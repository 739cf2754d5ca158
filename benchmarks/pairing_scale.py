"""Time `optrace diff` on two runs that share no names, and count the pairs of tensors that its search looks at.

    python -m benchmarks.pairing_scale [TENSORS ...]

The runs are residual streams of one shape, so that neighbours look alike. B is transposed, and is rounded to bfloat16.
The exit status is 1 if 10,000 tensors take a minute or more.
"""

import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import optrace
from optrace.diagnose.compact_calls import select_run
from optrace.diagnose.pairing.comparison import compare_tensors
from optrace.recording import summary


def record(folder, count):
    random = np.random.default_rng(0)
    stream = [random.standard_normal((16, 64), np.float32)]
    for _ in range(count - 1):
        stream.append(0.99 * stream[-1] + 0.14 * random.standard_normal((16, 64), np.float32))
    with optrace.capture(2, dir=folder / "a"):
        for number, value in enumerate(stream):
            optrace.tap(f"layers.{number % 50}", value)
    with optrace.capture(2, dir=folder / "b"):
        for number, value in enumerate(stream):
            optrace.tap(f"block{number % 50}", value.T.astype(ml_dtypes.bfloat16))


def pair(folder, count):
    """Pair the recorded runs, check that each tensor found its own partner, and return the number of tries."""
    calls = [list(select_run(folder / run, None, None).read()) for run in "ab"]
    comparison = compare_tensors(*calls, [], {})
    assert [(point.pair.a.position_in_run, point.pair.b.position_in_run) for point in comparison.points] == [
        (n, n) for n in range(count)
    ]
    assert {point.status for point in comparison.points} == {"close"}
    return comparison.tries


def count_tries(folder, count):
    record(folder, count)
    return pair(folder, count)


def main():
    print("| Tensors a side | Seconds | CPU seconds | Tries for each tensor |\n|---|---|---|---|")
    is_met = True
    for count in map(int, sys.argv[1:] or (1_000, 10_000)):
        with tempfile.TemporaryDirectory() as folder:
            record(Path(folder), count)
            start = time.perf_counter()
            start_of_cpu = time.process_time()
            tries = pair(Path(folder), count)
            seconds = time.perf_counter() - start
            print(f"| {count:,} | {seconds:.1f} | {time.process_time() - start_of_cpu:.1f} | {tries / count:.1f} |")
            is_met = is_met and (count > 10_000 or seconds < 60)
    summary.cancel()
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
