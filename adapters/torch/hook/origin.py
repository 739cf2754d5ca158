"""Finding where an op was called: the line of the user's code, and the path of the model's layer, such as `layers.0`.

Both are read off the Python stack. Hooks on the layers, which are `nn.Module`s, would be simpler, but they would turn
off PyTorch's fast paths and affect its compiler. `find_caller_and_module` runs for every recorded op, so it usually
calls few helpers.

A *node* is the part of the backward pass that autograd makes for one forward op. Nodes are numbered as they are made.
The path of an op in the backward pass ends with `BACKWARD_MARK`, which is the text "(backward)".
"""

import os
import sys
import weakref
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

import torch

import optrace
from optrace.model.protocols import BACKWARD_MARK

from ..layers.module_tree import modules_below

_THIS_PACKAGE = sys.modules[__name__.partition(".")[0]]  # the top-level package that this file is part of
_LIBRARIES = (torch, optrace, _THIS_PACKAGE)  # Their frames do not count as the user's code.
_LIBRARY_FOLDERS = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in _LIBRARIES)
_MODULE_CALL_CODE = torch.nn.Module._wrapped_call_impl.__code__  # Its frame is a call of the module `self`.
_BACKWARD_CALL_CODE = torch.autograd.graph._engine_run_backward.__code__  # Its frame runs a backward pass.
_NAMES_OF_MODULE_FRAMES = frozenset(["forward", _MODULE_CALL_CODE.co_name])
_REMEMBERED_NODES = 1 << 16

# These run for every op, so they are looked up only once.
_running_node = torch._C._current_autograd_node
_count_nodes = torch._C._autograd._get_sequence_nr


class SavedFrame(NamedTuple):
    """A copy of a frame's code and line. The frame itself would move on to other lines, and keep tensors alive."""

    f_code: CodeType
    f_lineno: int


_path_by_module_id: dict[int, str] = {}  # An entry is removed when its module is freed.
# For each of the latest nodes: its number, and the module's path, the code and the line of its forward op. The key is
# the number modulo `_REMEMBERED_NODES`. These are plain tuples because one is made for every op.
_forward_ops: dict[int, tuple[int, str, CodeType, int]] = {}
_NO_FORWARD_OP = (None, "", None, 0)
_nodes_seen = 0  # how many nodes there were when one was last noted


def find_caller_and_module(frame: FrameType | None) -> tuple[FrameType | None, str]:
    """Return the innermost frame outside PyTorch and optrace, and the path of the innermost module that is running.

    For an op of the backward pass, return those of the forward op that is being differentiated.
    """
    caller = frame
    while caller is not None and caller.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        caller = caller.f_back
    node = _running_node()
    if node is not None:
        return _origin_in_backward(node, frame, caller)

    while frame is not None and frame.f_code.co_name not in _NAMES_OF_MODULE_FRAMES:
        frame = frame.f_back
    path = ""
    if frame is not None:
        # In the usual case the frame is a `forward`, two frames below the call of its module. That is tried first.
        module_call = None if frame.f_back is None else frame.f_back.f_back
        if module_call is not None and module_call.f_code is _MODULE_CALL_CODE:
            path = _path_by_module_id.get(id(module_call.f_locals["self"]), "")
        if not path:
            path = module_path(frame)
    if _count_nodes() != _nodes_seen and caller is not None:
        _note_latest_node(caller, path)
    return caller, path


def running_module(caller: FrameType | None) -> str:
    """Return the path of the module inside which `caller` calls a function that optrace records.

    This is for functions that PyTorch does not dispatch, such as one with `@optrace.op`. Inside the `forward` of an
    `autograd.Function`, it also notes the path for the ops of its `backward`.
    """
    frame = caller if type(caller) is FrameType else sys._getframe()
    node = _running_node()
    if node is not None:
        return _origin_in_backward(node, frame, frame)[1]
    path = module_path(frame)
    if _count_nodes() != _nodes_seen and not torch.is_grad_enabled():
        _note_latest_node(frame, path)
    return path


def _note_latest_node(caller: FrameType, path: str) -> None:
    """Remember where the latest node was made. Autograd makes an op's node just before it dispatches the op."""
    global _nodes_seen
    _nodes_seen = _count_nodes()
    number = _nodes_seen - 1
    slot = number % _REMEMBERED_NODES
    if _forward_ops.get(slot, _NO_FORWARD_OP)[0] != number:  # Two threads may use the same node number.
        _forward_ops[slot] = (number, path, caller.f_code, caller.f_lineno)


def _origin_in_backward(node: Any, frame: FrameType | None, caller: FrameType | None) -> tuple[FrameType | None, str]:
    """Return the caller of the forward op that made the node, and that op's path with `BACKWARD_MARK` added.

    `frame` is the innermost frame, and `caller` is the innermost frame of the user's code. If that code is part of the
    backward pass, as a custom `backward` or a hook is, `caller` itself is returned. With activation checkpointing, a
    module runs again in the backward pass, and its ops get that module's path.
    """
    wanted_number = node._sequence_nr()
    if type(node).__name__ == "CopySlices":  # An in-place op on a view makes this node just after the op's own node.
        wanted_number -= 1
    number, path, code, line = _forward_ops.get(wanted_number % _REMEMBERED_NODES, _NO_FORWARD_OP)
    if number != wanted_number:
        path = ""
        code = None

    is_caller_in_backward = False
    is_module_in_backward = False
    outer = frame
    while outer is not None and outer.f_code is not _BACKWARD_CALL_CODE:
        is_caller_in_backward |= outer is caller
        is_module_in_backward |= outer.f_code is _MODULE_CALL_CODE
        outer = outer.f_back
    if is_module_in_backward:
        path = module_path(frame)
    if code is not None and not is_caller_in_backward:
        caller = cast(FrameType, SavedFrame(code, line))
    # A checkpointed block runs its forward ops again, and they make new nodes.
    if (is_caller_in_backward or is_module_in_backward) and _count_nodes() != _nodes_seen and caller is not None:
        _note_latest_node(caller, path)
    return caller, f"{path} {BACKWARD_MARK}" if path else BACKWARD_MARK


def module_path(frame: FrameType | None) -> str:
    """Return the path of the innermost module that is running, whether as `module(x)` or as `module.forward(x)`."""
    module_frames: list[FrameType] = []  # innermost first
    while frame is not None:
        code = frame.f_code
        if code is _MODULE_CALL_CODE:
            # This frame replaces the last `forward` frame, which belongs to the same module. That saves reading the
            # variables of `forward`, which is slow and keeps them alive.
            module_frames[-1:] = [frame]
            break
        if code.co_name == "forward":
            module_frames.append(frame)
        frame = frame.f_back

    for frame in module_frames:
        module = _first_argument(frame)
        if id(module) in _path_by_module_id:
            return _path_by_module_id[id(module)]
        if isinstance(module, torch.nn.Module):
            _store_paths_of_running_modules(frame)
            return _path_by_module_id[id(module)]
    return ""


def _first_argument(frame: FrameType) -> object:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def _store_paths_of_running_modules(innermost_frame: FrameType) -> None:
    """Store the paths of the modules that are running, and of all their submodules.

    The outermost module is handled last, so that the full paths, which start from it, replace the shorter ones.
    """
    frame: FrameType | None = innermost_frame
    while frame is not None:
        if _may_be_method_of_module(frame):
            module = _first_argument(frame)
            if isinstance(module, torch.nn.Module):
                _store_paths_below(module)
        frame = frame.f_back


def _may_be_method_of_module(frame: FrameType) -> bool:
    """Return whether a frame may run a module: through a call, `forward`, or another method such as `encode`."""
    code = frame.f_code
    if code is _MODULE_CALL_CODE or code.co_name == "forward":
        return True
    owner = frame.f_globals.get(code.co_qualname.partition(".")[0])
    if not isinstance(owner, type) or code.co_name == "__init__":
        return False
    # The owner may be a mixin that is not a module itself, such as the class with `generate` in `transformers`.
    return any(issubclass(cls, torch.nn.Module) for cls in (owner, *type.__subclasses__(owner)))


def _store_paths_below(root: torch.nn.Module) -> None:
    """Store the path from `root` to each of its descendants. A root that has no path yet is named after its class."""
    for path, module in modules_below(root):
        if id(module) not in _path_by_module_id:
            weakref.finalize(module, _path_by_module_id.pop, id(module), None)
            _path_by_module_id[id(module)] = path or type(module).__name__
        elif path:
            _path_by_module_id[id(module)] = path
