"""Running the forward and the backward pass of one kernel or reference, on arguments that are already built.

A `GradientRequest` says which inputs get a gradient, and into which outputs (`sent_to`) an *incoming* gradient is sent.
An output has a *graph* if its framework can send a gradient back from it. A *live* tensor is a framework's own object.
A `Record` is the content of a case file.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from optrace.model.errors import OptraceError, Unsupported
from optrace.model.nodes import leaf_nodes, tag_of
from optrace.model.protocols import Function
from optrace.model.record import Record
from optrace.replay.binding.arguments import bind_arguments
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.prepared_call import await_if_async
from optrace.replay.gradients.incoming import incoming_name
from optrace.replay.gradients.request import GradientRequest
from optrace.runtime import adapters
from optrace.runtime.flatten import ArgumentScanner
from optrace.runtime.key_to_json import to_node
from optrace.runtime.unflatten import ArgumentBuilder

LiveTensors: TypeAlias = Mapping[str, Any]  # by name


class NoBackwardPass(OptraceError):
    """The error for a function that cannot be differentiated. Its message says why, in words that follow "since"."""


@dataclass
class BothPasses:
    """One call of a function, which is made by `forward` and differentiated by `backward`."""

    record: Record
    request: GradientRequest
    implementation: Implementation
    function: Function  # the implementation's function, or a compiled version of it
    device: str | None
    live: LiveTensors  # the case's inputs and the incoming gradients
    args: list[Any]
    kwargs: dict[str, Any]
    _incoming: LiveTensors = field(init=False)
    _run_backward: Function = field(init=False)

    def forward(self) -> LiveTensors:
        """Run the forward pass, and return those of the request's outputs that have a graph."""
        inputs = {name: self.live[name] for name in self.request.inputs}
        outputs, self._run_backward = _differentiating_function(inputs)(self._call_with, inputs)
        self._incoming = {name: self.live[incoming_name(name)] for name in self.request.sent_to if name in outputs}
        return dict(outputs)

    def backward(self) -> LiveTensors:
        """Run the backward pass, and return the gradient of each input that gets one."""
        gradients: LiveTensors = self._run_backward(self._incoming) if self._incoming else {}
        return gradients

    def _call_with(self, inputs: LiveTensors) -> LiveTensors:
        """Call the function with `inputs` in place of the tensors of those names, and return its outputs by name."""
        args, kwargs = self.args, self.kwargs
        if any(tensor is not self.live[name] for name, tensor in inputs.items()):
            args, kwargs = self._build_arguments({**self.live, **inputs})
        result = await_if_async(self.function(*args, **kwargs))
        # A function may write its results into buffers that it is given as `outputs=`.
        if result is None and self.implementation.wants_output_buffers(self.record):
            result = kwargs["outputs"]
        tensors = {**self.live, **_tensors_by_path(result, self.request.result_paths)}
        return {name: tensors[name] for name in self.request.outputs if name in tensors}

    def _build_arguments(self, live: LiveTensors) -> tuple[list[Any], dict[str, Any]]:
        # `build` turns an argument from the case's JSON into the Python object that it stands for.
        build = ArgumentBuilder(
            live, self.implementation.modules_with_classes, self.implementation.wanted_framework, self.device
        )
        arguments = [build(node) for _, node in self.record.named_arguments]
        return bind_arguments(self.implementation, self.record, arguments, build)


def _differentiating_function(inputs: LiveTensors) -> Function:
    """Return the function `differentiate` of the adapter, optrace's interface to the framework of the inputs.

    It takes a function and its inputs, and returns the outputs and a function that runs the backward pass. Raises
    `NoBackwardPass` if the adapter lacks it.
    """
    first, *others = inputs.values()
    adapter = adapters.adapter_of(type(first))
    if any(adapters.adapter_of(type(other)) is not adapter for other in others):
        raise NoBackwardPass("it takes tensors of several frameworks")
    differentiate: Function | None = getattr(adapter, "differentiate", None)
    if differentiate is None:
        raise NoBackwardPass(f"it works in {adapters.describe(first).framework}, which has no gradients")
    return differentiate


def _tensors_by_path(result: Any, kernel_paths: tuple[str, ...]) -> dict[str, Any]:
    """Return the tensors in a live result, by the paths that their counterparts have in the kernel's result.

    This result may be the reference's. If it has the same paths as the kernel's, they are kept. Otherwise its values
    get the kernel's paths by position.
    """
    if result is None or not kernel_paths:
        return {}
    # `ArgumentScanner` collects the result's tensors in order, and describes the structure around them.
    # `to_node` turns that into JSON. Its leaves, the values that are not containers, have paths like `result[0]`.
    scanner = ArgumentScanner()
    (structure,) = scanner.scan([result])
    nodes = dict(leaf_nodes(to_node(structure), "result"))
    if len(nodes) != len(kernel_paths):
        raise Unsupported(f"it returns {len(nodes)} values when it is differentiated, and not {len(kernel_paths)}")
    paths = nodes.keys() if nodes.keys() == set(kernel_paths) else kernel_paths
    tensor_paths = [path for path, node in zip(paths, nodes.values(), strict=True) if tag_of(node) == "tensor"]
    return dict(zip(tensor_paths, scanner.tensors, strict=False))
