"""Measures each kernel's error on a case, once, and keeps the measurements and the outputs on disk.

An error is the L2 distance of one output from the truth, which is the op's formula in float64. A trial is one kernel on
one case.
"""

import math
from dataclasses import dataclass

import msgspec
import torch
import xxhash

from benchmarks.real_values.kernels import ALWAYS_COUNTED_FLAWS, CaseKernels

# The formula and PyTorch agree this closely in float64. Some layers convert to float32 inside, which sets the limit.
_TRUTH_TOLERANCE = 1e-6
# A kernel that is meant to be correct stops the benchmark if its error exceeds both of these limits.
_MOST_TIMES_RECORDED_ERROR = 32
_MOST_RELATIVE_ERROR = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@dataclass
class Trial:
    """One kernel on one case. `error_ratio` is its error over the noisiest correct kernel's, on its worst output."""

    kernel: str
    outputs_digest: str
    error_ratio: float
    passes_assert_close: bool

    @property
    def counts_as_fault(self):
        return self.error_ratio >= 2 or self.kernel in ALWAYS_COUNTED_FLAWS


@dataclass
class CaseTrials:
    """The trials of a case. `faulty` omits the flaws that change nothing in this case."""

    correct: list[Trial]
    faulty: list[Trial]


class TrialCache:
    """The measurements and kernel outputs of the cases of one model and dtype. Equal outputs share a file."""

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def trials(self, case):
        path = self._folder / f"{case.op}-{case.id}.msgpack"
        if not path.exists():
            path.write_bytes(msgspec.msgpack.encode(self._measure(CaseKernels(case))))
        return msgspec.msgpack.decode(path.read_bytes(), type=CaseTrials)

    def outputs(self, case, trial):
        """Return a trial's outputs. Most faulty ones are never judged, so those are saved when first asked for."""
        path = self._outputs_path(trial.outputs_digest)
        if not path.exists():
            torch.save(CaseKernels(case).outputs_of(trial.kernel), path)
        return torch.load(path)

    def _outputs_path(self, digest):
        return self._folder / f"{digest}.pt"

    def _measure(self, kernels):
        truth = _verified_truth(kernels)
        correct_outputs = kernels.correct_outputs()
        noise = _verified_noise(kernels, correct_outputs, truth)

        def make_trial(name, outputs):
            ratio = (_errors(outputs, truth) / noise).nan_to_num(nan=0, posinf=math.inf).max().item()
            return Trial(name, _digest(outputs), ratio, _passes_assert_close(outputs, kernels.recorded_outputs))

        correct = [make_trial(name, outputs) for name, outputs in correct_outputs.items()]
        for trial in correct:
            torch.save(correct_outputs[trial.kernel], self._outputs_path(trial.outputs_digest))
        faulty = [make_trial(flaw, outputs) for flaw, outputs in _changed_outputs(kernels, correct_outputs["numpy"])]
        return CaseTrials(correct, faulty)


def _changed_outputs(kernels, flawless_outputs):
    """Yield each flaw that changes the outputs, with the outputs that it gives."""
    for flaw in kernels.flaws():
        outputs = kernels.outputs_of(flaw)
        if not all(map(torch.equal, outputs, flawless_outputs)):
            yield flaw, outputs


def _verified_truth(kernels):
    """Return the truth, after checking it against PyTorch in float64."""
    truth = kernels.truth()
    if _errors(kernels.pytorch_truth(), truth).max() > _TRUTH_TOLERANCE * _norms(truth).max():
        raise AssertionError(f"the formula and PyTorch disagree in float64 on {kernels.case.path}")
    return truth


def _verified_noise(kernels, correct_outputs, truth):
    """Return each output's largest error over the correct kernels, after checking that none is far from the truth."""
    errors_by_kernel = {name: _errors(outputs, truth) for name, outputs in correct_outputs.items()}
    limits = _error_limits(kernels, truth)
    for name, errors in errors_by_kernel.items():
        if (errors > limits).any():
            raise AssertionError(f"the correct kernel {name} is far from the truth on {kernels.case.path}")
    return torch.stack(list(errors_by_kernel.values())).amax(0)


def _error_limits(kernels, truth):
    recorded_errors = _errors(kernels.recorded_outputs, truth)
    relative_limit = _MOST_RELATIVE_ERROR[kernels.dtype]
    return torch.maximum(_MOST_TIMES_RECORDED_ERROR * recorded_errors, relative_limit * _norms(truth))


def _norms(outputs):
    return torch.stack([output.nan_to_num(posinf=0, neginf=0).norm() for output in outputs])


def _errors(outputs, truth):
    """Return the error of each output. A NaN makes it infinite, and an infinity that the truth has too is no error."""
    pairs = zip(outputs, truth, strict=True)
    errors = torch.stack([torch.where(output == exact, 0, output.double() - exact).norm() for output, exact in pairs])
    return errors.nan_to_num(nan=math.inf, posinf=math.inf)


def _digest(outputs):
    digest = xxhash.xxh3_128()
    for output in outputs:
        digest.update(f"{output.dtype}{output.shape}".encode())
        digest.update(output.reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def _passes_assert_close(outputs, recorded_outputs):
    try:
        torch.testing.assert_close(outputs, recorded_outputs)
    except AssertionError:
        return False
    return True
