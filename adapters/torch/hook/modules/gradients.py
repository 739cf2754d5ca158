"""Recording the gradient that comes back to each output of a module.

A node is the step of the backward pass that autograd makes for one forward op. The hook goes on the node that made the
output, and not on the tensor, where the program could see it and pickle would warn of it.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch

from optrace.adapter_api import return_unchanged
from optrace.model.protocols import BACKWARD_MARK, Op, Recorder

_DEEPEST_OUTPUT = 8  # A result that nests more deeply may contain itself.


def record_gradients(recorder: Recorder, op: Op, result: Any, caller: FrameType | None, path: str) -> None:
    """Have the gradient of each tensor in a module's result recorded as a call of `op`, when it arrives.

    `caller` is the line that called the module, and `path` is the module's place in the model.
    """
    backward_path = f"{path} {BACKWARD_MARK}"  # The mark is the text "(backward)".

    def record(output_name: str, position: int, gradients: tuple[torch.Tensor | None, ...]) -> None:
        gradient = gradients[position]
        if gradient is not None and not torch.compiler.is_compiling():
            recorder.call(op, return_unchanged, (gradient,), {}, caller, backward_path, {"output": output_name})

    for name, output in _tensors_in(result, "result", _DEEPEST_OUTPUT):
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(partial(record, name, output.output_nr))


def _tensors_in(value: Any, name: str, depth_left: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor in a result, with the name that it has in a case, such as `result[0]` or `result.logits`."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif depth_left:
        for step, item in _items_of(value):
            yield from _tensors_in(item, name + step, depth_left - 1)


def _items_of(container: Any) -> list[tuple[str, Any]]:
    """Return the items of a container, each with what it adds to the container's name. Other values have none."""
    if isinstance(container, dict):
        return [(f".{key}" if isinstance(key, str) else f"[{key}]", item) for key, item in dict.items(container)]
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return [(f".{field}", item) for field, item in zip(container._fields, container, strict=True)]
    if isinstance(container, tuple | list):
        return [(f"[{index}]", item) for index, item in enumerate(container)]
    if dataclasses.is_dataclass(container):
        return [(f".{field.name}", getattr(container, field.name, None)) for field in dataclasses.fields(container)]
    return []
