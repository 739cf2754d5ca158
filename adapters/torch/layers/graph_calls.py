"""Sending a call's values from a graph of `torch.compile` to Python, so that the call can be recorded.

The values pass through the custom op `optrace::send`, which takes only tensors and numbers. The rest of their structure
is described by a *template*: a nested tuple that the compiler takes as a constant. Each of its parts starts with a tag,
as in `("list", (("tensor", 0), ("constant", None)))`.

A *key* stands for the place in the program at which a call was traced. A `GraphReceiver` is the function of optrace
that records one run of the call. It gets the key, a function that repeats the call's effects, and the call's arguments.
"""

import enum
from functools import partial
from traceback import FrameSummary
from typing import Any, TypeAlias

import torch

from optrace.model.protocols import Function, GraphCalls, GraphReceiver

_Template: TypeAlias = tuple[Any, ...]

_CONSTANT_CLASSES = (type(None), bool, str, enum.Enum, torch.dtype, torch.device)

_templates: list[_Template] = []  # The op gets an index into this list.
_modules: list[torch.nn.Module] = []  # the modules among the values. Their weights are read when a run is recorded.


def graph_calls(receive: GraphReceiver) -> GraphCalls:
    """Return the object that adds recorded calls to graphs. `receive` gets each run of such a call."""
    return _GraphSender(receive)


class _GraphSender:
    """Adds calls to graphs, and passes each run of one to `receive`. It defines the op `optrace::send`."""

    def __init__(self, receive: GraphReceiver) -> None:
        self._receive = receive
        self._library = torch.library.Library("optrace", "FRAGMENT")
        self._library.define("send(str key, str template, Tensor[] tensors, SymInt[] integers, float[] floats) -> ()")
        self._library.impl("send", self._receive_values, "CompositeExplicitAutograd")
        torch.library.register_fake("optrace::send", lambda *_: None, lib=self._library)
        torch.library.register_vmap("optrace::send", _send_batch, lib=self._library)
        # The op has no result, so compilers would drop it unless it is marked as having a side effect.
        torch.fx.node.has_side_effect(torch.ops.optrace.send.default)

    def traced_frames(self) -> list[FrameSummary]:
        """Return the program's calls that the compiler is tracing at this moment, outermost first."""
        return list(torch._guards.TracingContext.extract_stack())

    def call(self, key: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], may_write: bool) -> Any:
        """Return `function(*args, **kwargs)`, and add the op that sends its values. The compiler traces this.

        `may_write` says that the function may change its arguments, so copies from before the call are sent too.
        """
        if torch.compiler.is_exporting():  # An exported program must run without optrace.
            return function(*args, **kwargs)
        values = _SentValues()
        arguments = values.add((args, kwargs))
        copies = tuple(values.add(tensor.clone()) for tensor in list(values.tensors)) if may_write else ()
        result = function(*args, **kwargs)
        template = _keep_template((arguments, copies, values.add(result)))
        tensors = [tensor.detach() for tensor in values.tensors]
        torch.ops.optrace.send.default(key, template, tensors, values.integers, values.floats)
        return result

    def _receive_values(
        self, key: str, template: str, tensors: list[torch.Tensor], integers: list[int], floats: list[float]
    ) -> None:
        """Run the op `optrace::send`: pass one run of a call to `receive`, with the arguments from before the call."""
        arguments, copies, result = _templates[int(template)]
        sent: dict[str, list[Any]] = {"tensor": list(tensors), "int": integers, "float": floats, "module": _modules}
        changes = []  # each argument that the call wrote, with its new values
        for index, (_, copy_index) in enumerate(copies):  # Each copy has an argument's values from before the call.
            if not torch.equal(tensors[index], tensors[copy_index]):
                sent["tensor"][index] = tensors[copy_index].clone()  # The graph's own tensors must not be written.
                changes.append((sent["tensor"][index], tensors[index]))
        args, kwargs = _rebuild(arguments, sent)
        self._receive(key, partial(_repeat_call, changes, _rebuild(result, sent)), args, kwargs)


def _repeat_call(changes: list[tuple[torch.Tensor, torch.Tensor]], result: Any, /, *_: Any, **__: Any) -> Any:
    """Write to each argument what the call wrote to it, and return the call's result."""
    for argument, new_values in changes:
        argument.copy_(new_values)
    return result


def _send_batch(batch: Any, batch_axes: Any, key: str, template: str, tensors: Any, *numbers: Any) -> tuple[None, None]:
    """Send the values under `torch.vmap`.

    A call that may write its arguments is sent once for each item of the batch. A call that cannot, which is a use of
    `optrace.tap` to record a value, is sent once, with the batch as the first axis.
    """
    _, _, tensor_axes, *_ = batch_axes
    _, copies, _ = _templates[int(template)]  # Only a call that may write has copies of its arguments.
    items = range(batch.batch_size) if copies else [slice(None)]
    for item in items:
        pairs = zip(tensors, tensor_axes, strict=True)
        parts = [tensor if axis is None else tensor.movedim(axis, 0)[item] for tensor, axis in pairs]
        torch.ops.optrace.send.default(key, template, parts, *numbers)
    return None, None


class _SentValues:
    """The tensors and numbers that one call sends.

    Numbers cannot be constants in the template, because the compiler may treat them as symbols, whose values vary.
    """

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.integers: list[int] = []
        self.floats: list[float] = []

    def add(self, value: Any) -> _Template:
        """Collect the tensors and numbers in a value, and return its template."""
        if isinstance(value, torch.Tensor):
            # Of a `DTensor`, only this rank's part is sent.
            return self._add_tensor(value.to_local() if hasattr(value, "to_local") else value)
        if isinstance(value, _CONSTANT_CLASSES):
            return ("constant", value)
        if isinstance(value, int):
            self.integers.append(value)
            return ("int", len(self.integers) - 1)
        if isinstance(value, float):
            self.floats.append(value)
            return ("float", len(self.floats) - 1)
        if isinstance(value, tuple | list):
            return ("list" if isinstance(value, list) else "tuple", tuple(self.add(item) for item in value))
        if isinstance(value, dict):
            return ("dict", tuple(self.add(pair) for pair in value.items()))
        if isinstance(value, torch.nn.Module):
            return ("module", _keep_module(value))
        return ("unknown", None)

    def _add_tensor(self, tensor: torch.Tensor) -> _Template:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):  # A subclass may not support the custom op.
            return ("unknown", None)
        for index, earlier in enumerate(self.tensors):
            if earlier is tensor:
                return ("tensor", index)
        self.tensors.append(tensor)
        return ("tensor", len(self.tensors) - 1)


def _rebuild(template: _Template, sent: dict[str, list[Any]]) -> Any:
    """Return the value that a template describes. `sent` has the values that it refers to, by their tag."""
    tag, content = template
    if tag in sent:
        return sent[tag][content]
    if tag == "constant":
        return content
    if tag == "unknown":
        return object()  # optrace records a bare object as a value that is unknown.
    items = [_rebuild(item, sent) for item in content]
    if tag == "dict":
        return dict(items)
    return items if tag == "list" else tuple(items)


def _keep_template(template: _Template) -> str:
    """Keep a template for when the graph runs, and return its index.

    The index is returned as text, because the compiler might turn an integer into a symbol.
    """
    _templates.append(template)
    return str(len(_templates) - 1)


def _keep_module(module: torch.nn.Module) -> int:
    """Keep a module for when the graph runs, and return its index."""
    _modules.append(module)
    return len(_modules) - 1


# This is what `torch.compiler.assume_constant_result` does, without the slow import of the compiler.
vars(_keep_template)["_dynamo_marked_constant"] = True
vars(_keep_module)["_dynamo_marked_constant"] = True
