"""Record a training step on the CPU and replay it on a device, and the reverse. Any failure is a false alarm.

    python -m benchmarks.devices cuda
    PYTHONPATH=tests/sim_device python -m benchmarks.devices sim

It downloads the pretrained distilgpt2 and resnet-50.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter

import torch

import optrace
from benchmarks.real_values.models import load_model_and_batch


def record_training_step(name, device, dtype, mode, folder):
    model, batch = load_model_and_batch(name)
    model.train(name != "distilgpt2").to(device, dtype)  # With dropout, the CPU would not use its fused attention.
    batch = {key: value.to(device, dtype if value.is_floating_point() else None) for key, value in batch.items()}
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    with optrace.capture(mode, dir=folder, hooks=["torch"]):
        model(**batch).loss.backward()
        optimiser.step()


def count_false_alarms(name, source, target, dtype, mode):
    """Record on `source`, replay on `target`, print the verdicts, and return how many of them are failures."""
    with tempfile.TemporaryDirectory() as folder:
        record_training_step(name, source, getattr(torch, dtype), mode, folder)
        command = [sys.executable, "-m", "optrace", "replay", folder, "--device", target, "--json"]
        rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    counts = Counter(row["status"] for row in rows)
    print(f"{name}, {dtype}, mode {mode}, {source} to {target}: {dict(counts)}", flush=True)
    for row in rows:
        if row["status"] != "pass":
            print(" ", row["status"], row["id"], row["reason"], flush=True)
    return counts["fail"] + counts["error"] + counts["crash"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--models", nargs="+", default=["distilgpt2", "resnet-50"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--mode", type=int, default=2)
    options = parser.parse_args()
    false_alarms = 0
    for name in options.models:
        for source, target in (("cpu", options.device), (options.device, "cpu")):
            false_alarms += count_false_alarms(name, source, target, options.dtype, options.mode)
    sys.exit(false_alarms > 0)


if __name__ == "__main__":
    main()
