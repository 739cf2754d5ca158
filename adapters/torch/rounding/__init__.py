"""Running a reference function with a correct kernel's rounding errors, to learn how far they can move its result."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .float32 import PlainFloat32Kernel
from .sixteen_bits import SimulatedRounding
from .thresholds import NoisyThresholds
from .variances import WrongVarianceDivisor


def simulation_mode(request: Mapping[str, Any]) -> TorchDispatchMode:
    """Return a context manager in which PyTorch's ops have the errors that `request` asks for, drawn from its `seed`.

    If the request's `kind` is "rounding", intermediate values get the rounding errors of its `dtype`. If the kind is
    "thresholds", only the values that are compared or rounded get errors, and those errors are large. If it is
    "variances", there is no rounding, and each variance is divided by one fewer than its number of values.
    """
    if request["kind"] == "variances":
        return WrongVarianceDivisor(getattr(torch, request["dtype"]))
    if request["kind"] == "thresholds":
        return NoisyThresholds(request["seed"])
    if request["dtype"] == "float32":
        return PlainFloat32Kernel(request["seed"])
    return SimulatedRounding(getattr(torch, request["dtype"]), request["seed"])
