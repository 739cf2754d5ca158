"""This module measures each kernel's true error, and finds the mistakes of each judge."""

import math
from collections import namedtuple

import torch

import optrace

from . import references

# `ratio` is the kernel's error over that of the noisiest correct kernel. `failures` has a reason or None by judge.
Trial = namedtuple("Trial", "kernel dtype case ratio failures")
JUDGES = ("optrace.check with ref", "optrace.check", "torch.testing.assert_close")
LEAST_FAULT_RATIO = 2


class KeepFloat64(torch.overrides.TorchFunctionMode):
    """This mode makes `.float()` return float64, so that a reference cannot lower the precision of the truth."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.float:
            function = torch.Tensor.double
        return function(*args, **(kwargs or {}))


def run(function, case):
    args, kwargs = case.arguments()
    return function(*args, **kwargs)


def true_result(case):
    args, _ = case.arguments()
    wide = [value.double() if torch.is_tensor(value) and value.is_floating_point() else value for value in args]
    with KeepFloat64():
        return getattr(references, case.op)(*wide)


def l2_errors(result, truth):
    """Return a tensor with the L2 error of each output. An output with a NaN has an infinite error."""
    if torch.is_tensor(truth):
        result, truth = [result], [truth]
    errors = torch.stack([(actual.double() - exact).norm() for actual, exact in zip(result, truth, strict=True)])
    return errors.masked_fill(errors.isnan(), math.inf)


def error_ratios(case, kernels):
    """Return each kernel's largest ratio, over the outputs, of its error to that of the noisiest correct kernel."""
    truth = true_result(case)
    errors = {kernel: l2_errors(run(kernel.function, case), truth) for kernel in kernels}
    correct_errors = [errors[kernel] for kernel in kernels if kernel.correct]
    noise = torch.stack([l2_errors(case.result(), truth), *correct_errors]).amax(0)
    if not noise.isfinite().all():
        raise RuntimeError(f"A correct kernel or the reference has a result that is not finite on {case}.")
    return {kernel: torch.where(error == 0, 0, error / noise).max().item() for kernel, error in errors.items()}


def optrace_failure(case, function, reference):
    verdict = optrace.check(case, function, ref=reference)
    if verdict.status not in ("pass", "fail"):
        raise RuntimeError(f"optrace did not judge {case}: {verdict}")
    return None if verdict.passed else verdict.reason


def assert_close_failure(case, function):
    try:
        torch.testing.assert_close(run(function, case), case.result())
    except AssertionError as error:
        return str(error)
    return None


def judge_case(case, kernels, half):
    """Yield a trial for each kernel of one half. The correct kernels of both halves set the level of noise."""
    args, _ = case.arguments()
    dtype = str(args[0].dtype).removeprefix("torch.")
    needed = [kernel for kernel in kernels if kernel.op == case.op and (kernel.correct or kernel.half == half)]
    for kernel, ratio in error_ratios(case, needed).items():
        if kernel.half == half:
            reasons = (
                optrace_failure(case, kernel.function, getattr(references, case.op)),
                optrace_failure(case, kernel.function, None),
                assert_close_failure(case, kernel.function),
            )
            yield Trial(kernel, dtype, case.id, ratio, dict(zip(JUDGES, reasons, strict=True)))


def counted_faults(trials):
    """Return the faults that are large enough to count. Each is the list of one faulty kernel's trials in one dtype."""
    faults = {}
    for trial in trials:
        if not trial.kernel.correct:
            faults.setdefault((trial.kernel, trial.dtype), []).append(trial)
    return [fault for fault in faults.values() if any(trial.ratio >= LEAST_FAULT_RATIO for trial in fault)]


def false_alarms(trials, judge):
    return [trial for trial in trials if trial.kernel.correct and trial.failures[judge] is not None]


def escapes(trials, judge):
    """Return the trial with the largest error of each fault that counts and that the judge never fails."""
    escaped = [fault for fault in counted_faults(trials) if all(trial.failures[judge] is None for trial in fault)]
    return [max(fault, key=lambda trial: trial.ratio) for fault in escaped]
