"""Time stress, watch, diff --table, --hook modules and gradients through the command line, Python and pytest.

    python -m benchmarks.interfaces [stress] [watch] [diff] [modules] [gradients]

Each time is that of one whole process, so it includes starting Python and importing PyTorch. The *bare work* is the
same work with no optrace. benchmarks/interface_work has the model, the kernels and the programs.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.timing import duration

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
KERNELS = "benchmarks.interface_work.kernels"
MODEL = "benchmarks.interface_work.model"
PROGRAM = ("-m", "benchmarks.interface_work.programs")
OPTRACE = ("-m", "optrace")
PYTEST = ("-m", "pytest", "-q", f"--optrace-impl={KERNELS}", f"--optrace-ref={MODEL}")
KERNELS_AND_REFERENCE = ("--impl", KERNELS, "--ref", MODEL)

NORM_INPUTS = {"small": "2x12x24", "large": "8x196x256"}
MIXER_INPUTS = {"small": "a Mixer of 2 blocks, on 2x12x24", "large": "a Mixer of 8 blocks, on 8x196x256"}
GRADIENT_CASES = {"small": 200, "large": 20}
READ_ALL_FILES = """
import numpy, pathlib
for file in filter(pathlib.Path.is_file, pathlib.Path().rglob("*")):
    numpy.fromfile(file, numpy.uint8).max(initial=0)
"""


class Times(NamedTuple):
    """The seconds that one job takes by each interface. They are None for an interface that does not offer the job."""

    job: str
    bare: float
    command_line: float
    python: float | None = None
    pytest: float | None = None


def run_python(*arguments):
    """Run Python, which must succeed, and return what it printed."""
    done = subprocess.run([sys.executable, *map(str, arguments)], env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def time_python(*arguments):
    start = time.perf_counter()
    run_python(*arguments)
    return time.perf_counter() - start


def stress(size):
    """The bare work compares results and gradients with `assert_close`, on the shapes of each call that stress made."""
    run_python(*PROGRAM, "record_norms", size, 1)
    start = time.perf_counter()
    rows = json.loads(run_python(*OPTRACE, "stress", *KERNELS_AND_REFERENCE, "--json"))
    command_line = time.perf_counter() - start
    tries = sum(row["tries"] for row in rows)
    python = time_python(*PROGRAM, "stress_norm")
    return Times(
        f"`stress`: {tries:,} tries of a gated norm on {NORM_INPUTS[size]}",
        bare=time_python(*PROGRAM, "compare_norms_on_stressed_shapes"),
        command_line=command_line,
        python=python,
        pytest=time_python(*PYTEST, "--optrace-stress"),
    )


def watch(size):
    """The bare work is the program alone."""
    program = (*PROGRAM, "run_mixer", size)
    return Times(
        f"`watch` of `addmm` and `silu`: {MIXER_INPUTS[size]}",
        bare=time_python(*program),
        command_line=time_python(*OPTRACE, "watch", "--hook", "torch", "--impl", KERNELS, *program),
        python=time_python(*PROGRAM, "watch_mixer", size),
    )


def diff(size):
    """The bare work reads each file of the two runs once."""
    for dtype in ("float32", "float64"):
        options = ("--mode", 2, "--hook", "modules", "--dir", dtype)
        run_python(*OPTRACE, "run", *options, *PROGRAM, "run_mixer", size, dtype)
    return Times(
        f"`diff --table` of float32 and float64: {MIXER_INPUTS[size]}",
        bare=time_python("-c", READ_ALL_FILES),
        command_line=time_python(*OPTRACE, "diff", "float32", "float64", "--table"),
    )


def modules(size):
    """The bare work is the program alone."""
    program = (*PROGRAM, "run_mixer", size)
    return Times(
        f"`--hook modules` in mode 2: {MIXER_INPUTS[size]}",
        bare=time_python(*program),
        command_line=time_python(*OPTRACE, "run", "--mode", 2, "--hook", "modules", *program),
        python=time_python(*PROGRAM, "capture_mixer", size),
    )


def gradients(size):
    """The bare work compares results and gradients with `assert_close`, once for each case."""
    cases = GRADIENT_CASES[size]
    run_python(*PROGRAM, "record_norms", size, cases)
    return Times(
        f"Gradients: {cases} cases of a gated norm on {NORM_INPUTS[size]}",
        bare=time_python(*PROGRAM, "compare_norms", size, cases),
        command_line=time_python(*OPTRACE, "replay", *KERNELS_AND_REFERENCE, "--grad"),
        python=time_python(*PROGRAM, "check_norms"),
        pytest=time_python(*PYTEST, "--optrace-grad"),
    )


def format_row(times):
    cells = [times.job, duration(times.bare)]
    for seconds in (times.command_line, times.python, times.pytest):
        cells.append("" if seconds is None else f"{duration(seconds)}, {seconds / times.bare:.1f}x")
    return f"| {' | '.join(cells)} |"


def main():
    features = {feature.__name__: feature for feature in (stress, watch, diff, modules, gradients)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="*")
    names = parser.parse_args().features or features
    for package in ("optrace", "adapters"):  # Installing does this too. Otherwise each process might compile them.
        compileall.compile_dir(ROOT / package, quiet=2)
    print("| Job | Bare work | Command line | Python | pytest |\n|---|---|---|---|---|")
    for name in names:
        for size in ("small", "large"):
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                print(format_row(features[name](size)), flush=True)


if __name__ == "__main__":
    main()
