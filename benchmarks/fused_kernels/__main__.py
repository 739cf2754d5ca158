"""This command records the cases if they are not cached, judges one half of the kernels, and prints the totals."""

import argparse
from pathlib import Path

import torch

import optrace

from . import attention, losses, norms, pointwise  # noqa: F401 (Importing these modules registers their kernels.)
from .recording import record
from .registry import HALVES, KERNELS
from .scoring import JUDGES, counted_faults, escapes, false_alarms, judge_case


def print_totals(trials):
    correct = sum(trial.kernel.correct for trial in trials)
    faults = len(counted_faults(trials))
    print("| Judge | False alarms | Escaped faults |\n|---|---|---|")
    for judge in JUDGES:
        alarms, escaped = len(false_alarms(trials, judge)), len(escapes(trials, judge))
        print(f"| {judge} | {alarms} of {correct} | {escaped} of {faults} |")


def describe(trial):
    return f"{trial.kernel.op}/{trial.kernel.name}, {trial.dtype}, case {trial.case}, error ratio {trial.ratio:.3g}"


def print_mistakes(trials):
    for judge in JUDGES:
        print(f"\nMistakes of {judge}:\n")
        for trial in false_alarms(trials, judge):
            reason = " ".join(trial.failures[judge].split())
            print(f"- False alarm: {describe(trial)}: {reason}")
        for trial in escapes(trials, judge):
            print(f"- Escape: {describe(trial)}: every case passed")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fused_kernels", description=__doc__)
    parser.add_argument("cache", type=Path, help="the folder that keeps the recorded cases")
    parser.add_argument("--half", choices=HALVES, default=HALVES[0], help="the half of the kernels to judge")
    parser.add_argument("--list", action="store_true", help="print each mistake, with its reason and error ratio")
    parser.add_argument("--ops", nargs="+", choices=sorted({kernel.op for kernel in KERNELS}), metavar="OP")
    options = parser.parse_args()

    torch.set_num_threads(1)
    record(options.cache)
    cases = optrace.load(options.cache, ops=options.ops)
    trials = []
    for case in cases:
        trials.extend(judge_case(case, KERNELS, options.half))
    kernels = {trial.kernel for trial in trials}
    print(f"The {options.half} half: {len(kernels)} model-labelled kernels on {len(cases)} cases.\n")
    print_totals(trials)
    if options.list:
        print_mistakes(trials)


if __name__ == "__main__":
    main()
