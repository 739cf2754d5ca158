"""Time optrace on a GPU: what capture adds to a training step in each mode, and the replay of that step's cases.

    python benchmarks/gpu.py [--device cuda] [--width 512] [--layers 4] [--rounds 5]

The model is a transformer with random weights, so nothing is downloaded. This prints a table in Markdown. The exit
status is 1 if a case fails its replay.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import optrace

SMALL_CALLS = 200
BATCH = 4
TOKENS = 128


@optrace.op
def add(a, b):
    return a + b


def small_calls(device):
    """Return a function that calls a decorated op many times, on tensors so small that only the overhead counts."""
    pairs = torch.randn(SMALL_CALLS, 2, 8, 16, device=device)
    operands = [tuple(pair) for pair in pairs]

    def work():
        for a, b in operands:
            add(a, b)

    return work


def training_step(device, width, layers):
    """Return a function that runs the forward and the backward pass of a transformer."""
    blocks = [torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True) for _ in range(layers)]
    model = torch.nn.Sequential(*blocks).to(device)
    tokens, target = torch.randn(2, BATCH, TOKENS, width, device=device)

    def work():
        model.zero_grad()
        torch.nn.functional.mse_loss(model(tokens), target).backward()

    return work


def median_seconds(work, mode, hooks, folders, options):
    """Return the median time of the work in this mode of capture, after one run to warm up. Mode 0 is off.

    Each run records into the next of `folders`, so that it finds none of its files already written.
    """
    seconds = []
    for folder in itertools.islice(folders, options.rounds + 1):
        wait_for(options.device)
        start = time.perf_counter()
        with optrace.capture(mode, dir=folder, hooks=hooks if mode else []):
            work()
        wait_for(options.device)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def wait_for(device):
    if device != "cpu":
        torch.accelerator.synchronize(device)


def print_capture_row(title, work, hooks, calls, options):
    """Print the time of the work in each mode, divided by `calls`."""
    cells = []
    for mode in (0, 1, 3, 2):
        with tempfile.TemporaryDirectory() as root:
            folders = (Path(root, str(number)) for number in itertools.count())
            cells.append(f"{1000 * median_seconds(work, mode, hooks, folders, options) / calls:.3g} ms")
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def print_replay(work, folder):
    """Record the work and replay it. Print the time and the verdicts, and return whether nothing failed."""
    with optrace.capture(2, dir=folder, hooks=["torch"]):
        work()
    start = time.perf_counter()
    command = [sys.executable, "-m", "optrace", "replay", folder, "--json"]
    replay = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    seconds = time.perf_counter() - start
    rows = json.loads(replay.stdout)
    counts = ", ".join(f"{count} {status}" for status, count in Counter(row["status"] for row in rows).items())
    print(f"\nReplaying the step's {len(rows)} cases took {seconds:.1f} s, the workers' start included: {counts}.")
    for row in rows:
        if row["status"] not in ("pass", "ran"):
            print(f"- {row['op']}: {row['status']}: {row['reason']}")
    return replay.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    hardware = torch.cuda.get_device_name(options.device) if options.device.startswith("cuda") else options.device
    print(f"{hardware}, PyTorch {torch.__version__}\n\n| Work | Capture off | Mode 1 | Mode 3 | Mode 2 |")
    print("|---|---|---|---|---|")
    step = training_step(options.device, options.width, options.layers)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GEN_CASE_LOG"] = os.path.join(folder, "log")  # Mode 3 would otherwise write to the terminal.
        print_capture_row("A decorated call on two 8x16 tensors", small_calls(options.device), [], SMALL_CALLS, options)
        title = f"A training step of {options.layers} layers of width {options.width}, under the hook"
        print_capture_row(title, step, ["torch"], 1, options)
        return 0 if print_replay(step, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
