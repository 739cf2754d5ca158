"""Where an op was called: the user's line, and the place in the model.

Both are read off the Python stack. Module hooks would be simpler, but PyTorch's fast paths and its compiler
notice them.
"""

import os
import weakref
from types import FrameType

import torch

import optrace
from optrace.runtime.bounded_cache import BoundedCache

_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, optrace))
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__

_paths: dict[int, str] = {}  # by the module's id, for as long as it lives
_forward: BoundedCache[int, str] = BoundedCache(1 << 16)  # by the sequence number of an autograd node


def origin(frame: FrameType | None) -> tuple[FrameType | None, str]:
    """The innermost frame that is not PyTorch's, and the path of the innermost module."""
    caller = frame
    while caller is not None and caller.f_code.co_filename.startswith(_LIBRARIES):
        caller = caller.f_back
    if (node := torch._C._current_autograd_node()) is not None:
        path = _forward.get(node._sequence_nr())
        return caller, f"{path} (backward)" if path else ""
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    path = "" if frame is None else _paths.get(id(frame.f_locals["self"])) or _learn_paths(frame)
    if torch.is_grad_enabled() and (latest := torch.autograd._get_sequence_nr() - 1) not in _forward:
        _forward.put(latest, path)  # autograd makes an op's node just before it dispatches the op
    return caller, path


def _learn_paths(innermost: FrameType) -> str:
    """Name every module below each one that is running, from the inside out, so that the longest path wins."""
    frame: FrameType | None = innermost
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            for path, module in torch.nn.Module.named_modules(frame.f_locals["self"]):
                if id(module) not in _paths:
                    weakref.finalize(module, _paths.pop, id(module), None)
                if path or id(module) not in _paths:
                    _paths[id(module)] = path or type(module).__name__
        frame = frame.f_back
    return _paths[id(innermost.f_locals["self"])]
