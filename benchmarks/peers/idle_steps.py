"""What `--hook torch` costs outside the chosen steps, as a multiple of the bare run.

Each row is a function that takes an empty folder and yields `Result`s.
"""

import optrace
from benchmarks.peers.fingerprints import generate, train
from benchmarks.peers.timing import Result, interleaved

TARGET = 1.02  # times the bare run
LATE_STEP = 900  # no run here gets that far


def compare(title, work, folder, rounds):
    """Time the work bare, and while capture waits for a later step. The start and the end of capture are included."""

    def waiting():
        with optrace.capture(2, dir=folder, hooks=["torch"], steps=LATE_STEP):
            work()

    times = interleaved(rounds, plain=work, waiting=waiting)
    yield Result(f"{title}, outside the chosen steps", times["waiting"], "the bare run", times["plain"], 1 / TARGET)


def generating(folder, rounds=41):
    yield from compare("GPT-2, 8 tokens", generate, folder, rounds)


def training(folder, rounds=21):
    yield from compare("ResNet-18, a training step", train, folder, rounds)
