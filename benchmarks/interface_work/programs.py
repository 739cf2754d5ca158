"""The programs that are timed: `python -m benchmarks.interface_work.programs FUNCTION [ARGUMENTS]`."""

import json
import sys

import torch

import optrace
from benchmarks.interface_work import kernels, model
from benchmarks.interface_work.model import run_mixer  # noqa: F401 (one of the programs)

SHAPES_FILE = "stressed_shapes.jsonl"


def watch_mixer(size):
    with optrace.watch(impl=kernels, hooks=["torch"]) as results:
        model.run_mixer(size)
    assert results, results


def capture_mixer(size):
    with optrace.capture(2, hooks=["modules"], dir="from_python"):
        model.run_mixer(size)


def record_norms(size, calls):
    with optrace.capture(2):
        for _ in range(int(calls)):
            model.gated_norm(*model.make_norm_arguments(size))


def compare_norm(arguments):
    """Compare the kernel's result and gradients with the reference's, as a test without optrace would."""
    results = [function(*arguments) for function in (kernels.gated_norm, model.gated_norm)]
    incoming_gradient = torch.randn_like(results[0])
    gradients = [torch.autograd.grad(result, arguments, incoming_gradient) for result in results]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-2)


def compare_norms(size, calls):
    for _ in range(int(calls)):
        compare_norm(model.make_norm_arguments(size))


def compare_norms_on_stressed_shapes():
    with open(SHAPES_FILE) as file:
        for line in file:
            compare_norm([torch.randn(shape, requires_grad=True) for shape in json.loads(line)])


def check_norms():
    for case in optrace.load():
        verdict = optrace.check(case, kernels.gated_norm, ref=model.gated_norm, grad=True)
        assert verdict, verdict


def stress_norm():
    """Stress the kernel, and write down the shapes of each of its calls."""

    def gated_norm(x, gate, weight):
        result = kernels.gated_norm(x, gate, weight)
        with open(SHAPES_FILE, "a") as file:  # Some calls are made in a forked process.
            print(json.dumps([x.shape, gate.shape, weight.shape]), file=file)
        return result

    (case,) = optrace.load()
    verdict = optrace.stress(case, gated_norm, ref=model.gated_norm)
    assert verdict, verdict


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
