"""Recording the gradient that comes back to each output of an `nn.Module`.

A *node* is the part of the backward pass that autograd makes for one forward op. The hook that records a gradient is
put on the node that made the output. On the tensor, the program could see the hook, and pickle would warn of it.

A `Recorder` is the object of optrace that runs a call and records it. A gradient is recorded as a call of
`return_unchanged`, a function that only returns its argument.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import torch

from optrace.adapter_api import paused, return_unchanged
from optrace.model.protocols import BACKWARD_MARK, Op, Recorder

from ..origin import SavedFrame

_MAX_OUTPUT_DEPTH = 8  # A result that nests more deeply may contain itself.


class GradientHooks:
    """Records the gradient of each output of one call of a module.

    `op` has the name under which the gradients are recorded. `caller` is the frame that called the module, and `path`
    is the module's place in the model, such as "layers.0.mlp".
    """

    def __init__(self, recorder: Recorder, op: Op, caller: FrameType | None, path: str) -> None:
        self._recorder = recorder
        self._op = op
        # Only the frame's code and line are kept. The frame itself would keep its tensors alive.
        self._caller: Any = None if caller is None else SavedFrame(caller.f_code, caller.f_lineno)
        self._path = path if path.endswith(BACKWARD_MARK) else f"{path} {BACKWARD_MARK}"  # the text "(backward)"
        # the id of the backward pass in which each output's gradient last arrived, by the output's name
        self._latest_passes: dict[str, int] = {}

    def add_to(self, result: Any, first_node_number: int) -> None:
        """Add a hook for each tensor in the module's result.

        Autograd numbers its nodes as it makes them. Those that the module's call made start at `first_node_number`.
        """
        for name, output in _tensors_in(result, "result", _MAX_OUTPUT_DEPTH):
            with suppress(RuntimeError):  # PyTorch gives no node for some views whose base has been changed.
                if output.grad_fn is None:
                    continue
                output.grad_fn.register_prehook(partial(self._record, name, output.output_nr, None))
                # If the program changes a view in place, as `ReLU(inplace=True)` does after `Linear`, the gradient
                # bypasses the view's node and goes straight to that of its base.
                base: Any = output._base
                if base is not None and _is_reshaped_by_call(base, output, first_node_number):
                    base.grad_fn.register_prehook(partial(self._record, name, base.output_nr, output.shape))

    def _record(self, name: str, position: int, shape: torch.Size | None, gradients: tuple[Any, ...]) -> None:
        """Record the gradient of the output with this name, at most once in each backward pass.

        `gradients` are those that the node receives, and the output's is at `position`. If the output is a view and the
        node belongs to its base, `shape` is the view's shape, to which the gradient is reshaped. Otherwise it is None.
        """
        gradient = gradients[position]
        if gradient is None or torch.compiler.is_compiling():
            return
        backward_pass = torch._C._current_graph_task_id()
        if self._latest_passes.get(name) != backward_pass:
            self._latest_passes[name] = backward_pass
            if shape is not None:
                with paused():  # The ops that reshape it must not be recorded.
                    gradient = gradient.detach().reshape(shape)
            self._recorder.call(self._op, return_unchanged, (gradient,), {}, self._caller, self._path, {"output": name})


def _is_reshaped_by_call(base: Any, view: torch.Tensor, first_node_number: int) -> bool:
    """Return whether the module's call has made `base`, and `view` is all of it in another shape."""
    is_new = base.grad_fn is not None and base.grad_fn._sequence_nr() >= first_node_number
    is_whole = base.numel() == view.numel() and base.dtype == view.dtype
    return is_new and is_whole and base.is_contiguous() and view.is_contiguous()


def _tensors_in(value: Any, name: str, depth_left: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor in a result, with its name in the recording, such as `result[0]` or `result.logits`."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif depth_left:
        for suffix, item in _items_of(value):
            yield from _tensors_in(item, name + suffix, depth_left - 1)


def _items_of(container: Any) -> list[tuple[str, Any]]:
    """Return the items of a container, each with the suffix that it adds to the container's name, such as `[0]`.

    A value that is not a container has no items.
    """
    if isinstance(container, dict):
        return [(f".{key}" if isinstance(key, str) else f"[{key}]", item) for key, item in dict.items(container)]
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return [(f".{field}", item) for field, item in zip(container._fields, container, strict=True)]
    if isinstance(container, tuple | list):
        return [(f"[{index}]", item) for index, item in enumerate(container)]
    if dataclasses.is_dataclass(container):
        return [(f".{field.name}", getattr(container, field.name, None)) for field in dataclasses.fields(container)]
    return []
