"""Recognising the overflows that loss scaling, such as PyTorch's GradScaler, causes on purpose.

A scaler multiplies the loss by as large a number as it can, so that float16 gradients do not underflow. When a gradient
overflows, the scaler skips that step and lowers the scale.
"""

import re
from collections.abc import Iterable

_DIVISION_NAME = re.compile(r"\b(div|reciprocal|rsqrt|pow|log)_?\b")


def is_scale_update(op: str) -> bool:
    """Return whether this is the op with which a scaler updates its scale. That op changes its first input in place."""
    return "update_scale" in op


def has_lowered_scale(before: float, after: float) -> bool:
    """Return whether an update lowered a scale that was above 1. A scale up to 1 cannot cause an overflow."""
    return before > max(after, 1)


def is_division(op: str) -> bool:
    """Return whether the op makes an Inf out of a zero in its last input, as division does."""
    return _DIVISION_NAME.search(op) is not None


def is_float16_overflow(op: str, output_dtypes: Iterable[str], has_inf: bool, divides_by_zero: bool) -> bool:
    """Return whether a smaller scale could have prevented the NaN or Inf that a call made from finite inputs."""
    if divides_by_zero or "float16" not in output_dtypes:
        return False
    # An overflow gives an Inf. Only a fused op, such as attention's backward, can go on to make a NaN of it.
    return has_inf or "backward" in op
