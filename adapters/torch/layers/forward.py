"""Running a recorded call of a module on the module's class, and counting the writes to a module's weights.

A case is one recorded call. Raising `Unsupported` declines it, so that it is skipped.
"""

from functools import wraps
from typing import Any

import torch

from optrace import Unsupported
from optrace.model.protocols import Function


def forward_of(cls: type, is_random: bool) -> Function:
    """Return the `forward` of a class of modules, as a function whose first argument is a module.

    Unless the case `is_random`, the function declines it if it draws random numbers: no result could be expected.
    """
    forward: Function = cls.forward  # type: ignore[attr-defined]
    if is_random:
        return forward

    @wraps(forward)
    def forward_without_randomness(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        states_before = _random_states()
        result = forward(*args, **kwargs)
        if any(map(bytes.__ne__, states_before, _random_states())):
            raise Unsupported(f"{cls.__name__} draws random numbers, so its result cannot be repeated")
        return result

    return forward_without_randomness


def _random_states() -> list[bytes]:
    """Return the states of the default generators: the CPU's, and the current GPU's if that is in use."""
    with torch._C._DisableTorchDispatch():
        states = [torch.get_rng_state()]
        if torch.cuda.is_initialized():
            states.append(torch.cuda.get_rng_state())
        return [state.numpy().tobytes() for state in states]


def write_count(weight: torch.Tensor) -> int:
    """Return how often PyTorch has seen the tensor changed in place. It keeps no count for an inference tensor."""
    return 0 if weight.is_inference() else weight._version
