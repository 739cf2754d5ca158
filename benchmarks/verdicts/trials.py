"""Families of kernels, the trials that they give, and tools to make kernels and inputs.

A *family* is one op with several *honest* (correct) kernels and several faulty ones. A *trial* is one kernel's output
beside the reference's, which a judge must pass or fail.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial

import torch
from optrace_adapters.torch.rounding import SimulatedRounding
from torch import Tensor

from optrace.metrics.default.nudges import InputNudge
from optrace.model.elements import Array

Kernel = Callable[..., Tensor]
MakeInputs = Callable[[torch.dtype], tuple[Tensor, ...]]

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class OpFamily:
    """An op with its reference, inputs to try, correct kernels and faulty ones. Each dict's keys are descriptions."""

    name: str
    reference: Kernel
    inputs: dict[str, MakeInputs]
    honest: dict[str, Kernel]
    faults: dict[str, Kernel]


@dataclass(frozen=True)
class KernelTrial:
    """One kernel's output and the reference's, on the same inputs."""

    kernel_name: str
    inputs_name: str
    is_faulty: bool
    actual: Tensor
    expected: Tensor
    run_in_float64: Callable[[InputNudge | None], Array]  # runs the reference on float64 inputs

    def __str__(self) -> str:
        return f"{self.kernel_name} on {self.inputs_name} in {str(self.actual.dtype).removeprefix('torch.')}"

    @property
    def is_negligible_fault(self) -> bool:
        """Whether this is a fault that its dtype cannot show: under 1 eps overall, and under 8 eps at every element."""
        if not self.is_faulty:
            return False
        is_equal = self.actual == self.expected
        distances = (self.actual.double() - self.expected.double()).abs().masked_fill(is_equal, 0)
        limits = torch.finfo(self.actual.dtype)
        sizes = self.expected.double().abs().nan_to_num(posinf=0).clamp(min=limits.tiny)
        size_or_row_median = sizes.maximum(sizes.median(-1, keepdim=True).values)
        is_small_overall = distances.norm() <= limits.eps * sizes.norm()
        return bool(is_small_overall and (distances <= 8 * limits.eps * size_or_row_median).all())


def run_trials(family: OpFamily, seed: int = 0) -> Iterator[KernelTrial]:
    """Run each of a family's kernels on each of its inputs, in each dtype."""
    for inputs_name, make_inputs in family.inputs.items():
        for dtype in DTYPES:
            torch.manual_seed(zlib.crc32(f"{family.name} {inputs_name} {seed}".encode()))
            args = [tensor.to(dtype) for tensor in make_inputs(dtype)]
            expected = family.reference(*args)
            run_in_float64 = cache(partial(_run_in_float64, family.reference, args))
            for is_faulty, kernels in ((False, family.honest), (True, family.faults)):
                for name, kernel in kernels.items():
                    kernel_name = f"{family.name}: {name}"
                    yield KernelTrial(kernel_name, inputs_name, is_faulty, kernel(*args), expected, run_in_float64)


def _run_in_float64(reference: Kernel, args: list[Tensor], nudge: InputNudge | None) -> Array:
    """Return the reference's result from float64 inputs. A nudge changes them first by tiny random factors."""
    arrays = [arg.double().numpy() for arg in args]
    if nudge:
        arrays = [nudge.apply(str(position), array) for position, array in enumerate(arrays)]
    is_simulated = nudge is not None and nudge.kind == "rounding"
    with SimulatedRounding(args[0].dtype, nudge.seed) if is_simulated else nullcontext():
        return reference(*map(torch.from_numpy, arrays)).numpy()


def fused(kernel: Kernel) -> Kernel:
    """Return the kernel changed to compute in at least float32 and round once, as a fused GPU kernel does."""
    return lambda *args: kernel(*(arg.to(torch.promote_types(arg.dtype, torch.float32)) for arg in args)).to(
        args[0].dtype
    )


def in_double(kernel: Kernel) -> Kernel:
    """Return the kernel changed to compute in float64 and round once."""
    return lambda *args: kernel(*(arg.double() for arg in args)).to(args[0].dtype)


def with_inputs_through(narrow: torch.dtype, kernel: Kernel) -> Kernel:
    """Return the kernel changed to round its inputs to a narrower dtype first."""
    return lambda *args: kernel(*(arg.to(narrow).to(arg.dtype) for arg in args))


def scaled(factor: float, kernel: Kernel) -> Kernel:
    """Return the kernel, fused, with its result multiplied by `factor`."""
    return fused(lambda *args: kernel(*args) * factor)


def overwritten(kernel: Kernel, where: object, value: Callable[[Tensor], Tensor | float]) -> Kernel:
    """Return the kernel changed to replace `out[where]` by `value(out[where])`."""

    def faulty(*args: Tensor) -> Tensor:
        out = kernel(*args).clone()
        out[where] = value(out[where])
        return out

    return faulty


def with_stale_element(kernel: Kernel) -> Kernel:
    """Return the kernel changed to leave, in one random element, the result of a call on other inputs."""

    def faulty(*args: Tensor) -> Tensor:
        out = kernel(*args).contiguous().clone()
        earlier = kernel(args[0].flip(-1), *args[1:])
        differing = (out != earlier).flatten().nonzero().flatten()
        if len(differing):
            place = differing[torch.randint(len(differing), ())]
            out.view(-1)[place] = earlier.flatten()[place]
        return out

    return faulty


def running_sum(values: Tensor) -> Tensor:
    """Return the cumulative sum of the last axis, added strictly in turn. PyTorch's own adds in float64 on a CPU."""
    return torch.from_numpy(values.numpy().cumsum(-1))


def tiny_factor(dtype: torch.dtype) -> float:
    """Return a factor that brings values of about 1 near the bottom of the dtype's range."""
    return 1e-5 if dtype == torch.float16 else 1e-30


def huge_factor(dtype: torch.dtype) -> float:
    """Return a large factor that leaves the dtype enough range for products and sums."""
    return 1e2 if dtype == torch.float16 else 1e15


def wide_factors(count: int, dtype: torch.dtype) -> Tensor:
    """Return factors from 1e-6 to 1e6 in random order, or over as many decades as float16 can take."""
    decades = 2 if dtype == torch.float16 else 6
    return torch.logspace(-decades, decades, count)[torch.randperm(count)]


def outlier_channels(*shape: int, factor: float = 100.0) -> Tensor:
    """Return normal values in which one channel of the last axis in 64 is `factor` times larger."""
    values = torch.randn(shape)
    values[..., torch.randperm(shape[-1])[: max(1, shape[-1] // 64)]] *= factor
    return values
