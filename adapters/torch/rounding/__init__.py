"""Running a reference as a correct kernel might, to learn how much error rounding can make in its result."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .float32 import PlainFloat32Kernel
from .sixteen_bits import SimulatedRounding
from .thresholds import NoisyThresholds


def simulation_mode(request: Mapping[str, Any]) -> TorchDispatchMode:
    """Return the context in which to run the reference. The request has a `kind`, a `dtype` and a `seed`."""
    if request["kind"] == "thresholds":
        return NoisyThresholds(request["seed"])
    if request["dtype"] == "float32":
        return PlainFloat32Kernel(request["seed"])
    return SimulatedRounding(getattr(torch, request["dtype"]), request["seed"])
