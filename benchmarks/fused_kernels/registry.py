"""This module lists the kernels and their labels.

Each op has one template, whose first argument names a variant. A variant changes a line or two, as a real bug does.
The variant "plain" takes none of the branches: it is the simplest correct form of the kernel.
"""

import inspect
import zlib
from collections import namedtuple

Kernel = namedtuple("Kernel", "op name function correct half")
HALVES = ("development", "held-out")
KERNELS = []


def bind_variant(template, name, reference):
    """Return one variant of a template, as a plain function with the reference's signature."""

    def kernel(*args, **kwargs):
        return template(name, *args, **kwargs)

    kernel.__name__ = name
    kernel.__signature__ = inspect.signature(reference)
    return kernel


def variants(reference, correct, faulty):
    """Register the variants of the decorated template. Both labels take names that are separated by spaces."""

    def register(template):
        op = reference.__name__
        for name in correct.split() + faulty.split():
            half = HALVES[zlib.crc32(f"{op}/{name}".encode()) % 2]
            KERNELS.append(Kernel(op, name, bind_variant(template, name, reference), name in correct.split(), half))
        return template

    return register
