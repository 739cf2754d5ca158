"""Print the score of each judge as a Markdown table, then every pair that optrace got wrong."""

import argparse
from collections import Counter
from collections.abc import Iterable

import torch

from benchmarks.verdicts import assorted, attention, hard, linear, norms
from benchmarks.verdicts.judges import OURS, PEERS, compare
from benchmarks.verdicts.trials import Family, trials

SETS = {
    "ordinary": (*linear.FAMILIES, *attention.FAMILIES, *norms.FAMILIES, *assorted.FAMILIES),
    "hard": hard.FAMILIES,
}


def score(families: Iterable[Family], seeds: Iterable[int]) -> None:
    pairs, errors, kinds, mistakes = Counter(), Counter(), {True: set(), False: set()}, []
    for trial in (trial for seed in seeds for family in families for trial in trials(family, seed)):
        if trial.negligible:
            pairs["negligible"] += 1
            continue
        pairs[trial.faulty] += 1
        kinds[trial.faulty].add(trial.kind)
        wrong = [name for name, passes in (OURS | PEERS).items() if passes(trial) == trial.faulty]
        errors.update((name, trial.faulty) for name in wrong)
        if ours := [name for name in wrong if name in OURS]:
            what = "Missed" if trial.faulty else "False alarm"
            mistakes.append(f"{what} ({'; '.join(ours)}): {trial}. {compare(trial).reason}")
    print(f"{len(kinds[True])} kinds of fault and {len(kinds[False])} honest variants;", end=" ")
    print(f"{pairs['negligible']} faulty pairs left out as too small for their dtype\n")
    print(f"| Judge | Faults missed, of {pairs[True]:,} | False alarms, of {pairs[False]:,} |\n|---|---|---|")
    for name in OURS | PEERS:
        print(f"| {name} | {errors[name, True]} | {errors[name, False]} |")
    print("", *mistakes, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("--set", choices=SETS, default="ordinary", help="hard: the ill-conditioned ops")
    parser.add_argument("--ops", nargs="+", help="only the ops of these names")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    torch.set_num_threads(1)
    families = [family for family in SETS[options.set] if not options.ops or family.name in options.ops]
    score(families, options.seeds)


if __name__ == "__main__":
    main()
