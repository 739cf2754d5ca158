"""Finding where an op was called: the line of the user's code, and the path of the model's layer, such as `layers.0`.

Both are read off the Python stack. Hooks on the modules would be simpler, but PyTorch's fast paths and its compiler
would notice them. `origin` runs for every recorded op, so it walks the stack without calling helpers.
"""

import os
import weakref
from types import FrameType

import torch

import optrace
from optrace.adapter_api import BoundedCache

_LIBRARY_FOLDERS = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, optrace))
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__  # a frame with this code is a call of the module `self`

_path_by_module_id: dict[int, str] = {}  # an entry lasts as long as its module
_path_by_autograd_node: BoundedCache[int, str] = BoundedCache(1 << 16)  # by the node's sequence number


def origin(frame: FrameType | None) -> tuple[FrameType | None, str]:
    """Return the innermost frame outside PyTorch and optrace, and the path of the innermost module that is running.

    In the backward pass, the path is that of the module whose forward op is being differentiated.
    """
    caller = frame
    while caller is not None and caller.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        caller = caller.f_back

    backward_node = torch._C._current_autograd_node()
    if backward_node is not None:
        forward_path = _path_by_autograd_node.get(backward_node._sequence_nr())
        return caller, f"{forward_path} (backward)" if forward_path else ""

    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    path = ""
    if frame is not None:
        path = _path_by_module_id.get(id(frame.f_locals["self"])) or _learn_paths(frame)

    if torch.is_grad_enabled():
        latest_node = torch.autograd._get_sequence_nr() - 1  # autograd makes an op's node just before it dispatches
        if latest_node not in _path_by_autograd_node:
            _path_by_autograd_node.put(latest_node, path)
    return caller, path


def _learn_paths(innermost_call: FrameType) -> str:
    """Store the paths of all modules below those that are running, and return the path of the innermost one.

    The outermost module comes last, so the full paths from there replace the shorter ones.
    """
    frame: FrameType | None = innermost_call
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            _store_paths_below(frame.f_locals["self"])
        frame = frame.f_back
    return _path_by_module_id[id(innermost_call.f_locals["self"])]


def _store_paths_below(root: torch.nn.Module) -> None:
    """Store the path from `root` to each of its descendants. A root that has no path yet is named after its class."""
    for path, module in torch.nn.Module.named_modules(root):
        if id(module) not in _path_by_module_id:
            weakref.finalize(module, _path_by_module_id.pop, id(module), None)
            _path_by_module_id[id(module)] = path or type(module).__name__
        elif path:
            _path_by_module_id[id(module)] = path
