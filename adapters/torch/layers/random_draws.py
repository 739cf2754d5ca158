"""Finding out whether code has drawn random numbers, by comparing the states of the default generators."""

import ctypes
import random
import sys

import torch


def random_states() -> list[object]:
    """Return the states of the default generators: Python's, NumPy's, PyTorch's, and the current GPU's if it is in use.

    Two such lists are equal only if nothing was drawn in between. The program's dispatch modes and function modes do
    not see this call.
    """
    states: list[object] = [random.getstate()]
    if numpy_random := sys.modules.get("numpy.random.mtrand"):
        states.append(_comparable_numpy_state(numpy_random.get_state(legacy=False)))
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        states.append(_bytes_of(torch.get_rng_state()))
        # The state cannot be read while a CUDA graph is being captured.
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            states.append(_bytes_of(torch.cuda.get_rng_state()))
    return states


def _comparable_numpy_state(state: object) -> object:
    """Return NumPy's state, which is a nested dict, with bytes in place of its arrays so that `==` can compare it."""
    if isinstance(state, dict):
        return [_comparable_numpy_state(value) for value in state.values()]
    return state.tobytes() if hasattr(state, "tobytes") else state


def _bytes_of(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.nbytes)  # `.numpy()` would raise under `torch.func.grad`.
