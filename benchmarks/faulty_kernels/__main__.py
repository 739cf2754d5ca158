"""Run `optrace stress` on kernels whose faults an ordinary replay misses, and on their fixed twins.

Each kernel's friendly call, which is one such as a model makes, is recorded and must pass `optrace replay`.
Its revealing call, which was written to show the fault, must fail without optrace, and be right on the twin.
"""

import argparse
import collections
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import optrace
from benchmarks.faulty_kernels.direct_check import run_revealing_calls
from benchmarks.faulty_kernels.pairs import load_pairs

ROOT = Path(__file__).resolve().parents[2]
FAULT_STATUSES = ("fail", "error", "crash")
SHARE_TO_FIND = 0.9
ROW = "{:<22} {:<8} {:<7} {:<12} {:<8} {:>5} {:>7}  {}"


def record(pair):
    """Record a kernel's friendly call, and write a module for each version of it: NAME_faulty.py and so on."""
    np.random.seed(0)
    arguments = pair.friendly()
    with optrace.capture(2, dir="."):
        optrace.op(pair.name, args=pair.hints)(pair.reference)(*arguments)
    for version in (*versions_of(pair), "reference"):
        source = f"import {pair.kernel.__module__} as kernels\n\n{pair.name} = kernels.{pair.name}.{version}\n"
        Path(f"{pair.name}_{version}.py").write_text(source)


def versions_of(pair):
    """Return the versions that a kernel has. One with no family of fault is only a right kernel."""
    return ("faulty", "fixed") if pair.family else ("fixed",)


def run_optrace(command, pairs, version, *options):
    """Run an optrace command on one version of these kernels, and return its JSON rows."""
    arguments = [command, "--ops", ";".join(pair.name for pair in pairs), *options, "--json"]
    for pair in pairs:
        arguments += ["--impl", f"{pair.name}_{version}.py", "--ref", f"{pair.name}_reference.py"]
    environ = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-m", "optrace", *arguments], env=environ, capture_output=True, text=True)
    if not done.stdout:
        sys.exit(f"optrace {' '.join(arguments)} printed no rows:\n{done.stderr}")
    return json.loads(done.stdout)


def check_replay(pairs):
    """Exit unless every version of every kernel passes replay of its friendly call."""
    batches = collections.defaultdict(list)
    for pair in pairs:
        for version in versions_of(pair):
            batches[version, pair.flags].append(pair)
    for (version, flags), batch in batches.items():
        rows = run_optrace("replay", batch, version, *flags)
        failures = [f"{row['op']}: {row['status']}: {row['reason']}" for row in rows if row["status"] != "pass"]
        if failures or len(rows) != len(batch):
            sys.exit("\n".join([f"Not all of {len(batch)} {version} kernels pass replay.", *failures]))
    print(f"All {len(pairs)} kernels pass replay of their friendly calls.", flush=True)


def check_faults(pairs):
    """Exit unless each revealing call shows the fault, and is right on the fixed twin."""
    names = [pair.name for pair in pairs if pair.family]
    faulty, fixed = run_revealing_calls(names, "faulty"), run_revealing_calls(names, "fixed")
    problems = [name for name in names if faulty[name] == "right" or fixed[name] != "right"]
    if problems:
        sys.exit("\n".join(f"{name}: faulty is {faulty[name]}, and fixed is {fixed[name]}" for name in problems))
    print(f"All {len(names)} faults show on their revealing calls, where the twins are right.", flush=True)


def stress(pair, version, options):
    """Stress one version of a kernel, print a line about it, and return "fault", "pass" or "not tried".

    The line's tries are those of the family that found the fault, or of all families if none did.
    """
    start = time.perf_counter()
    rows = run_optrace("stress", [pair], version, *pair.flags, *options, "-o", f"found/{version}")
    seconds = f"{time.perf_counter() - start:.1f}"
    faults = [row for row in rows if row["status"] in FAULT_STATUSES]
    if faults:
        row = next((row for row in faults if row["family"] == pair.family), faults[0])
        outcome, family, tries, reason = "fault", row["family"], row["tries"], " ".join(row["reason"].split())
    else:
        outcome = "pass" if any(row["status"] == "pass" for row in rows) else "not tried"
        family, tries, reason = "", sum(row["tries"] for row in rows), ""
    wording = {("faulty", "fault"): "found", ("faulty", "pass"): "MISSED", ("fixed", "fault"): "FALSE ALARM"}
    result = wording.get((version, outcome), outcome)
    print(ROW.format(pair.name, pair.family or "", version, result, family, tries, seconds, reason), flush=True)
    return outcome


def stress_all(pairs, versions, options):
    """Stress these versions of the kernels, print the totals, and return whether the targets were met."""
    print("\n" + ROW.format("kernel", "label", "version", "result", "family", "tries", "seconds", "reason"))
    outcomes = {"faulty": {}, "fixed": {}}
    for pair in pairs:
        for version in versions_of(pair):
            if version in versions:
                outcomes[version][pair.name] = stress(pair, version, options)
    faulty, fixed = outcomes["faulty"], outcomes["fixed"]
    missed = [name for name, outcome in faulty.items() if outcome != "fault"]
    not_passed = [name for name, outcome in fixed.items() if outcome != "pass"]
    found = len(faulty) - len(missed)
    print(f"\n{found} of {len(faulty)} faults were found. Missed: {', '.join(missed) or 'none'}.")
    print(
        f"{len(fixed) - len(not_passed)} of {len(fixed)} right kernels passed. Not: {', '.join(not_passed) or 'none'}."
    )
    return found >= SHARE_TO_FIND * len(faulty) and not not_passed


def choose_pairs(only):
    """Return the kernels whose name, family or module is in the comma-separated list `only`, or all if it is None."""
    pairs = list(load_pairs().values())
    if only is None:
        return pairs
    chosen = {}
    for word in only.split(","):
        matches = [pair for pair in pairs if word in (pair.name, pair.family, pair.kernel.__module__.split(".")[-1])]
        if not matches:
            sys.exit(f"No kernel, family or module is called {word}.")
        chosen |= {pair.name: pair for pair in matches}
    return list(chosen.values())


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="8", help="seconds of stress for each kernel; 8 by default")
    parser.add_argument("--seed", default="0", help="the seed of stress")
    parser.add_argument("--only", metavar="NAME,...", help="kernels, families, or modules such as in_c")
    parser.add_argument("--version", choices=["faulty", "fixed"], help="stress only this version of each kernel")
    parser.add_argument("--step", choices=["check", "stress"], help="only check the collection, or only stress it")
    parser.add_argument("--keep", metavar="DIR", type=Path, help="work in this new folder, and leave the cases there")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    pairs = choose_pairs(arguments.only)
    if arguments.keep:
        arguments.keep.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(arguments.keep or temporary):
        for pair in pairs:
            record(pair)
        if arguments.step != "stress":
            check_faults(pairs)
            check_replay(pairs)
        if arguments.step != "check":
            versions = [arguments.version] if arguments.version else ["faulty", "fixed"]
            has_met_targets = stress_all(pairs, versions, ["--budget", arguments.budget, "--seed", arguments.seed])
            sys.exit(0 if has_met_targets else 1)


if __name__ == "__main__":
    main()
