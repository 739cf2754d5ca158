"""Replaying a recorded call of an `nn.Module` with the `forward` of the module's class."""

from functools import wraps
from typing import Any

import torch

from optrace import Unsupported
from optrace.model.protocols import Function

from .random_draws import random_states


def forward_of(cls: type, is_random: bool) -> Function:
    """Return the `forward` of a class of modules, as a function whose first argument is a module.

    `is_random` says that the recorded call drew random numbers. If it did not, the replayed call may still draw some,
    as can happen on generated inputs. No particular result can then be expected, so the function raises `Unsupported`,
    which makes optrace skip the call.
    """
    forward: Function = cls.forward  # type: ignore[attr-defined]
    if is_random:
        return forward

    @wraps(forward)
    def forward_without_randomness(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        states_before = random_states()
        result = forward(*args, **kwargs)
        if random_states() != states_before:
            raise Unsupported(f"{cls.__name__} draws random numbers, so its result cannot be repeated")
        return result

    return forward_without_randomness
