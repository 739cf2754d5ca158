"""Families of kernels, and the pairs of outputs that they give."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from optrace.metrics.default.cancellation import Nudge
from optrace.model.elements import Array

Kernel = Callable[..., Tensor]
Inputs = Callable[[torch.dtype], tuple[Tensor, ...]]

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Family:
    """An op: its reference, inputs to try, other right ways to compute it, and wrong ways."""

    name: str
    reference: Kernel
    inputs: dict[str, Inputs]
    honest: dict[str, Kernel]
    faults: dict[str, Kernel]


@dataclass(frozen=True)
class Trial:
    kind: str
    inputs: str
    faulty: bool
    actual: Tensor
    expected: Tensor
    precise: Callable[[Nudge | None], Array]  # the reference on float64 inputs

    def __str__(self) -> str:
        return f"{self.kind} on {self.inputs} in {str(self.actual.dtype).removeprefix('torch.')}"

    @property
    def negligible(self) -> bool:
        """A fault that this dtype cannot show: under 1 eps overall, and under 8 eps at every element."""
        if not self.faulty:
            return False
        same = self.actual == self.expected
        distance = (self.actual.double() - self.expected.double()).abs().masked_fill(same, 0)
        size = self.expected.double().abs().nan_to_num(posinf=0)
        info = torch.finfo(self.actual.dtype)
        size = size.clamp(min=info.tiny)
        local = size.maximum(size.median(-1, keepdim=True).values)
        return bool(distance.norm() <= info.eps * size.norm() and (distance <= 8 * info.eps * local).all())


def trials(family: Family, seed: int = 0) -> Iterator[Trial]:
    for label, make in family.inputs.items():
        for dtype in DTYPES:
            torch.manual_seed(zlib.crc32(f"{family.name} {label} {seed}".encode()))
            args = [tensor.to(dtype) for tensor in make(dtype)]
            expected, precise = family.reference(*args), cache(partial(widened, family.reference, args))
            for faulty, kernels in ((False, family.honest), (True, family.faults)):
                for name, kernel in kernels.items():
                    yield Trial(f"{family.name}: {name}", label, faulty, kernel(*args), expected, precise)


def widened(reference: Kernel, args: list[Tensor], nudge: Nudge | None) -> Array:
    arrays = [arg.double().numpy() for arg in args]
    arrays = [nudge.applied(str(i), array) if nudge else array for i, array in enumerate(arrays)]
    return reference(*map(torch.from_numpy, arrays)).numpy()


def fused(kernel: Kernel) -> Kernel:
    """Compute in at least float32 and round once, as a fused GPU kernel does."""
    return lambda *args: kernel(*(arg.to(wide(arg)) for arg in args)).to(args[0].dtype)


def in_double(kernel: Kernel) -> Kernel:
    return lambda *args: kernel(*(arg.double() for arg in args)).to(args[0].dtype)


def through(narrow: torch.dtype, kernel: Kernel) -> Kernel:
    """Round the inputs to a narrower type on the way in."""
    return lambda *args: kernel(*(arg.to(narrow).to(arg.dtype) for arg in args))


def scaled(factor: float, kernel: Kernel) -> Kernel:
    return fused(lambda *args: kernel(*args) * factor)


def overwritten(kernel: Kernel, where: object, value: Callable[[Tensor], Tensor | float]) -> Kernel:
    """Replace part of the output with a function of what it should have held."""

    def faulty(*args: Tensor) -> Tensor:
        out = kernel(*args).clone()
        out[where] = value(out[where])
        return out

    return faulty


def stale(kernel: Kernel) -> Kernel:
    """Leave one element, chosen at random, holding the result of a call on other inputs."""

    def faulty(*args: Tensor) -> Tensor:
        out, earlier = (
            kernel(*args).contiguous().clone(),
            kernel(*(arg.flip(-1) for arg in args[:1]), *args[1:]),
        )
        changed = (out != earlier).flatten().nonzero().flatten()
        if len(changed):
            place = changed[torch.randint(len(changed), ())]
            out.view(-1)[place] = earlier.flatten()[place]
        return out

    return faulty


def wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def running_sum(values: Tensor) -> Tensor:
    """Add along the last axis strictly in turn. PyTorch's own cumsum works in double precision on a CPU."""
    return torch.from_numpy(values.numpy().cumsum(-1))


def tiny(dtype: torch.dtype) -> float:
    return 1e-5 if dtype == torch.float16 else 1e-30


def huge(dtype: torch.dtype) -> float:
    return 1e2 if dtype == torch.float16 else 1e15


def magnitudes(count: int, dtype: torch.dtype) -> Tensor:
    """Factors from 1e-6 to 1e6 in random order, or as many decades as float16 has room for."""
    decades = 2 if dtype == torch.float16 else 6
    return torch.logspace(-decades, decades, count)[torch.randperm(count)]


def outlier_channels(*shape: int, factor: float = 100.0) -> Tensor:
    values = torch.randn(shape)
    values[..., torch.randperm(shape[-1])[: max(1, shape[-1] // 64)]] *= factor
    return values
