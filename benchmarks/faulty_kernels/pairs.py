"""The form that all kernels of the collection have.

A kernel is one function with a keyword `faulty`. With `faulty=True` it has its fault. With `faulty=False` it is the
fixed twin, which is right on every call that the reference accepts, or raises to refuse the call. A twin may rely only
on what `optrace stress` promises: indices are in range, sorted offsets stay sorted, and no slot is written twice.
"""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable

import numpy as np

from benchmarks.faulty_kernels import kernels


@dataclasses.dataclass(frozen=True)
class KernelPair:
    """A faulty kernel and its fixed twin, with their reference and two kinds of call."""

    kernel: Callable
    family: str | None  # The family of `optrace stress` that should find the fault. None if there is no fault.
    reference: Callable
    friendly: Callable  # Returns the arguments of a call such as a model makes, on which the fault does not show.
    revealing: Callable | None  # Calls the function that it is given so that the fault shows in what it returns.
    hints: dict | None = None  # The `args` of `optrace.op`.
    flags: tuple[str, ...] = ()  # More options for `optrace replay` and `optrace stress`.

    @property
    def name(self):
        return self.kernel.__name__

    @property
    def faulty(self):
        return functools.partial(self.kernel, faulty=True)

    @property
    def fixed(self):
        return functools.partial(self.kernel, faulty=False) if self.family else self.kernel


def pair(family, *, reference, friendly, revealing, **options):
    """Return a decorator that makes a `KernelPair` of a function with a keyword `faulty`."""
    return lambda kernel: KernelPair(kernel, family, reference, friendly, revealing, **options)


def load_pairs():
    """Import every module of kernels, and return all their pairs by name."""
    pairs = {}
    for module_info in pkgutil.iter_modules(kernels.__path__):
        module = importlib.import_module(f"{kernels.__name__}.{module_info.name}")
        for name, value in vars(module).items():
            if isinstance(value, KernelPair):
                require(name not in pairs, f"two kernels are called {name}")
                pairs[name] = value
    return pairs


def require(condition, message):
    """Raise `ValueError` unless the condition is true. This is how a kernel or a reference refuses a call."""
    if not condition:
        raise ValueError(message)


def normal(*shape):
    """Return float32 normal values from NumPy's global generator, which the runner seeds before each call."""
    return np.random.standard_normal(shape).astype(np.float32)
