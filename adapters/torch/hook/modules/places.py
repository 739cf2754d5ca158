"""Finding where an `nn.Module` was called: the line of the user's code, and the module's path in the model."""

from types import FrameType

import torch

from optrace.model.protocols import BACKWARD_MARK

from ..origin import find_caller_and_module, module_path


def find_caller_and_path(frame: FrameType) -> tuple[FrameType | None, str]:
    """Return the innermost frame of the user's code, and the path of the running module, such as `layers.0.mlp`.

    `frame` lies inside the module's call. With activation checkpointing, a module runs again in the backward pass. Its
    path then ends with `BACKWARD_MARK`, which is the text "(backward)".
    """
    caller, path = find_caller_and_module(frame.f_back)
    if torch._C._current_autograd_node() is None:  # No backward pass is running.
        return caller, path
    return caller, f"{module_path(frame)} {BACKWARD_MARK}"
