"""Print the score of each judge as a Markdown table, then every pair that optrace got wrong."""

import argparse
from collections import Counter
from dataclasses import dataclass, field

import torch

from benchmarks.verdicts import assorted, attention, hard, linear, norms
from benchmarks.verdicts.judges import ALL_JUDGES, OPTRACE_JUDGES, compare_arrays
from benchmarks.verdicts.trials import KernelTrial, run_trials

SETS = {
    "ordinary": (*linear.FAMILIES, *attention.FAMILIES, *norms.FAMILIES, *assorted.FAMILIES),
    "hard": hard.FAMILIES,
}


@dataclass
class TrialCounts:
    """How the judges did on the trials of one kind: those of faulty kernels, or those of correct ones."""

    trial_count: int = 0
    kernel_names: set[str] = field(default_factory=set)
    mistakes_by_judge: Counter[str] = field(default_factory=Counter)


class Scoreboard:
    """The mistakes of every judge. A trial is one kernel's output beside the reference's."""

    def __init__(self) -> None:
        self._faulty = TrialCounts()
        self._honest = TrialCounts()
        self._negligible_count = 0
        self._optrace_mistakes: list[str] = []

    def add(self, trial: KernelTrial) -> None:
        if trial.is_negligible_fault:
            self._negligible_count += 1
            return
        should_pass = not trial.is_faulty
        wrong_judges = [name for name, passes in ALL_JUDGES.items() if passes(trial) != should_pass]
        counts = self._faulty if trial.is_faulty else self._honest
        counts.trial_count += 1
        counts.kernel_names.add(trial.kernel_name)
        counts.mistakes_by_judge.update(wrong_judges)
        if wrong_optrace_judges := [name for name in wrong_judges if name in OPTRACE_JUDGES]:
            kind = "Missed" if trial.is_faulty else "False alarm"
            judges = "; ".join(wrong_optrace_judges)
            self._optrace_mistakes.append(f"{kind} ({judges}): {trial}. {compare_arrays(trial).reason}")

    def print_report(self) -> None:
        faulty, honest = self._faulty, self._honest
        print(f"{len(faulty.kernel_names)} kinds of fault and {len(honest.kernel_names)} honest variants;", end=" ")
        print(f"{self._negligible_count} faulty pairs left out as too small for their dtype\n")
        print(f"| Judge | Faults missed, of {faulty.trial_count:,} | False alarms, of {honest.trial_count:,} |")
        print("|---|---|---|")
        for name in ALL_JUDGES:
            print(f"| {name} | {faulty.mistakes_by_judge[name]} | {honest.mistakes_by_judge[name]} |")
        print("", *self._optrace_mistakes, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("--set", choices=SETS, default="ordinary", help="hard: the ill-conditioned ops")
    parser.add_argument("--ops", nargs="+", help="only the ops of these names")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    torch.set_num_threads(1)
    families = [family for family in SETS[options.set] if not options.ops or family.name in options.ops]
    scoreboard = Scoreboard()
    for seed in options.seeds:
        for family in families:
            for trial in run_trials(family, seed):
                scoreboard.add(trial)
    scoreboard.print_report()


if __name__ == "__main__":
    main()
