"""Finding where a module was called: the line of the user's code, and the module's path, such as `layers.0.mlp`."""

from types import FrameType

import torch

from optrace.model.protocols import BACKWARD_MARK

from ..origin import find_caller_and_module, module_path


def caller_and_path_of_module(frame: FrameType) -> tuple[FrameType | None, str]:
    """Return the caller and the path of the module whose call `frame` is part of.

    A checkpointed module runs again in the backward pass. Its path then ends with the text "(backward)".
    """
    # the innermost frame of the user's code, and the innermost module's path
    caller, path = find_caller_and_module(frame.f_back)
    if torch._C._current_autograd_node() is None:  # No backward pass is running.
        return caller, path
    return caller, f"{module_path(frame)} {BACKWARD_MARK}"
