"""Running a reference function with a correct kernel's rounding errors, to learn how far they can move its result."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .float32 import PlainFloat32Kernel
from .other_truths import EveryStepInFloat64, Float32Constants
from .products import RoundedProducts, SimulatedAutocast
from .sixteen_bits import SimulatedRounding
from .thresholds import NoisyThresholds
from .variances import WrongVarianceDivisor


def simulation_mode(request: Mapping[str, Any]) -> TorchDispatchMode:
    """Return a context manager in which PyTorch's ops have the errors that `request` asks for, drawn from its `seed`.

    | The request's `kind` | What changes                                                                  |
    |----------------------|-------------------------------------------------------------------------------|
    | "rounding"           | Intermediate values get the rounding errors of the request's `dtype`          |
    | "products"           | Only the factors and the results of matrix products get those errors          |
    | "autocast"           | The values that autocast would keep in that dtype get those errors            |
    | "thresholds"         | Only the values that are compared or rounded get errors, and those are large  |
    | "variances"          | Each variance is divided by one fewer than its number of values               |
    | "no float32"         | Steps that the function makes in float32 are made in float64                  |
    | "float32 constants"  | A constant such as `1 - beta` is computed in float32                          |

    In the first three kinds, the errors of a 16-bit dtype are multiplied by the request's `factor`.
    """
    dtype, seed, factor = getattr(torch, request["dtype"]), request["seed"], request["factor"]
    match request["kind"]:
        case "products":
            return RoundedProducts(dtype, seed, factor)
        case "autocast":
            return SimulatedAutocast(dtype, seed, factor)
        case "thresholds":
            return NoisyThresholds(seed)
        case "variances":
            return WrongVarianceDivisor(dtype)
        case "no float32":
            return EveryStepInFloat64()  # type: ignore[no-untyped-call]
        case "float32 constants":
            return Float32Constants()  # type: ignore[no-untyped-call]
    return PlainFloat32Kernel(seed) if dtype == torch.float32 else SimulatedRounding(dtype, seed, factor)
