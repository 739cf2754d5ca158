"""Stress PyTorch's own kernels, on the ATen calls that real models make.

These kernels are widely used, so each fault that stress reports is either a false alarm or a bug in PyTorch. A training
step of each model is recorded once, into CACHE. The kernels are then judged against `--ref float64`, or with
`--compile` the compiled ops are judged against the eager ones.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

import optrace
from benchmarks.real_values.models import load_model_and_batch
from optrace.diagnose.stress.kinds import sort_into_kinds

# Two of the models run in 16 bits, so that those kernels are tried too.
MODELS = {
    "distilgpt2": torch.float32,
    "distilbert": torch.bfloat16,
    "resnet-50": torch.float32,
    "t5-small": torch.float32,
    "dinov2-small": torch.bfloat16,
}
KINDS_PER_OP_AND_MODEL = 2
MOST_ELEMENTS = 3_000_000
MOST_ELEMENTS_OF_TRAINED_PARAMETER = 10_000
FAULT_STATUSES = ("fail", "error", "crash")


def load_step(name):
    """Return a function that makes a training step with AdamW, and generates a few tokens if the model can."""
    model, batch = load_model_and_batch(name)
    model.to(MODELS[name]).eval()  # Dropout is off, because random ops have no truth to compare with.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train()
    batch = {key: tensor.to(MODELS[name]) if tensor.is_floating_point() else tensor for key, tensor in batch.items()}
    trained = [weights for weights in model.parameters() if weights.numel() <= MOST_ELEMENTS_OF_TRAINED_PARAMETER][:4]
    optimiser = torch.optim.AdamW(trained)

    def step():
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        if model.can_generate():
            options = {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}
            model.generate(batch["input_ids"][:, :9], max_new_tokens=2, **options)

    return step


def record(name, cache):
    """Record a model, and keep a case for each of the first few kinds of call of each op."""
    step = load_step(name)
    with tempfile.TemporaryDirectory() as scratch:
        with optrace.capture(2, dir=scratch, hooks=["torch"]):
            step()
        by_op = {}
        for case in optrace.load(scratch):
            if sum(tensor.count for _, tensor in case.record.all_tensors) <= MOST_ELEMENTS:
                by_op.setdefault(case.op, []).append(case)
        for cases in by_op.values():
            for first, *_ in sort_into_kinds(cases)[:KINDS_PER_OP_AND_MODEL]:
                first.save(cache / "gen_case")


def stress(cache, options):
    """Run optrace stress on the cached cases, and return its JSON rows."""
    command = [sys.executable, "-m", "optrace", "stress", cache / "gen_case", "--json", *options]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout)


def print_results(rows):
    faults = {(row["op"], row["path"], row["reason"]): row for row in rows if row["status"] in FAULT_STATUSES}
    for row in faults.values():
        print(f"{row['status'].upper()} {row['op']} ({row['family']}) {row['path']}\n  {row['reason']}")
    for row in rows:
        for limit in row["limits"]:
            print(f"Limit of {row['op']} ({row['family']}): {limit.splitlines()[0]}")
    tries = Counter()
    for row in rows:
        tries[row["op"]] += row["tries"]
    untried = sorted(op for op, count in tries.items() if not count)
    print(f"{tries.total():,} tries on {len(tries) - len(untried)} ops: {len(faults)} faults.")
    print(f"Not tried: {', '.join(untried) or 'none'}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to optrace stress.")
    parser.add_argument("cache", type=Path, help="the folder for the recorded cases, and for the faults")
    parser.add_argument("--compile", action="store_true", help="judge the compiled ops against the eager ones")
    arguments, options = parser.parse_known_args()
    if not (arguments.cache / "gen_case").exists():
        for name in MODELS:
            record(name, arguments.cache)
    judged_by = ["--compile"] if arguments.compile else ["--ref", "float64"]
    print_results(stress(arguments.cache, [*judged_by, "-o", arguments.cache / "faults", *options]))


if __name__ == "__main__":
    main()
