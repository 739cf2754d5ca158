"""Capture and replay PyTorch's own operator samples.

    python -m benchmarks.op_db [--ops N] [--samples N] [--mode 1|2] [--dir DIR]

Each sample runs with capture off and on, and the results are compared bit for bit. Then a new process replays
the cases. The exit status is 1 if capture raised or changed a result, if any case fails, or if too few pass.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import optrace

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.complex64)

UNREPEATABLE = ("empty", "new_empty", "resize_", "resize_as_", "linalg.lstsq")  # even without capture


class EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def samples_of(op, dtype, limit):
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype))
    return random.Random(0).sample(samples, limit) if limit and limit < len(samples) else samples


def run(op, sample):
    torch.manual_seed(0)
    return tree_leaves(op(sample.input, *sample.args, **sample.kwargs))


def bits(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    dense = value.to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.flatten())
    return dense.shape, flat.view(torch.uint8).numpy().tobytes()


def outcome_under_capture(op, sample, twin, mode, folder):
    try:
        plain = run(op, sample)
    except Exception:  # noqa: BLE001 - a sample that PyTorch itself refuses tests nothing
        return "refused by PyTorch"
    try:
        with optrace.capture(mode, dir=folder, hooks=["torch"]):
            captured = run(op, twin)
    except Exception:  # noqa: BLE001 - this is what is being counted
        return "RAISED"
    if op.name.startswith(UNREPEATABLE):
        return "not repeatable"
    if list(map(bits, plain)) == list(map(bits, captured)):
        return "identical"
    with EmptyMode():
        is_pytorchs_doing = list(map(bits, run(op, sample))) != list(map(bits, plain))
    return "last digits" if is_pytorchs_doing and optrace.compare(captured, plain) else "CHANGED"


def capture(ops, limit, mode, folder):
    outcomes, culprits = Counter(), Counter()
    for op in ops:
        for dtype in [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")]:
            for sample, twin in zip(samples_of(op, dtype, limit), samples_of(op, dtype, limit), strict=True):
                outcomes[outcome := outcome_under_capture(op, sample, twin, mode, folder)] += 1
                culprits[outcome, op.name, str(dtype)] += outcome.isupper() or outcome == "last digits"
    print(f"{len(ops)} ops, {outcomes.total():,} samples: {dict(outcomes)}")
    for culprit, count in (+culprits).items():
        print(" ", *culprit, count)
    return not (outcomes["RAISED"] or outcomes["CHANGED"])


def replay(folder, needed):
    command = [sys.executable, "-m", "optrace", "replay", folder, "--json", "-j", "2"]
    rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    deterministic = [row for row in rows if not row["reason"].startswith("its result is")]
    statuses = Counter(row["status"] for row in deterministic)
    share = statuses["pass"] / len(deterministic)
    print(f"{len(rows):,} cases, {len(deterministic):,} deterministic: {dict(statuses)}; {share:.2%} pass")
    others = {(row["status"], row["op"]): row for row in deterministic if row["status"] != "pass"}
    counts = Counter((row["status"], row["op"]) for row in deterministic)
    for key, row in sorted(others.items()):
        print(" ", *key, counts[key], row["id"][-16:], row["reason"][:160])
    return share >= needed and not statuses.keys() & {"fail", "error", "crash"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, help="a seeded choice of this many ops")
    parser.add_argument("--samples", type=int, help="at most this many of each op and dtype")
    parser.add_argument("--mode", type=int, default=2, choices=(1, 2))
    parser.add_argument("--needed", type=float, default=0.995, help="the share of cases that must pass")
    parser.add_argument("--dir", help="keep the cases here")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # for the replay, where many samples draw a warning
    ops = random.Random(0).sample(op_db, options.ops) if options.ops else op_db
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.dir or scratch
        invisible = capture(ops, options.samples, options.mode, folder)
        sys.exit(not (replay(folder, options.needed) and invisible))


if __name__ == "__main__":
    main()
