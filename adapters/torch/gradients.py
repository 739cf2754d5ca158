"""Running a function under PyTorch's autograd, and sending gradients back through it.

optrace calls `differentiate` to check an op's gradients. Tensors are passed in mappings, by name. A *graph* is
autograd's record of how a tensor was computed, and has a *node* for each op. An *incoming* gradient is the gradient of
an output, with which the backward pass starts.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from traceback import extract_tb
from typing import Any, TypeAlias

import torch
from torch._library import autograd as custom_op_autograd

Tensors: TypeAlias = Mapping[str, torch.Tensor]

# The nodes that autograd puts into a graph for an op that has no derivative.
_NODES_WITHOUT_DERIVATIVE = {"torch::autograd::NotImplemented", "torch::autograd::WarnNotImplemented"}
_REENTRANT_CHECKPOINT_NODE = "CheckpointFunctionBackward"


def differentiate(
    function: Callable[[Tensors], Tensors], inputs: Tensors
) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
    """Call `function(inputs)`. Return those of its outputs that have a graph, and a function for the backward pass.

    That function takes incoming gradients, and returns the gradients of the inputs.
    """
    with torch.enable_grad():
        leaves = {name: _leaf_for(tensor) for name, tensor in inputs.items()}
        outputs = function(inputs)
    with_graph = {name: out for name, out in outputs.items() if isinstance(out, torch.Tensor) and out.requires_grad}
    return with_graph, partial(_run_backward, with_graph, leaves)


def _leaf_for(tensor: torch.Tensor) -> torch.Tensor:
    """Make an input require a gradient, and return the leaf tensor in whose `grad` that gradient will be."""
    if isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad):
        tensor.grad = None
        return tensor.requires_grad_()
    # The input itself cannot be the leaf, because a leaf refuses in-place ops.
    leaf = tensor.detach_().detach().requires_grad_()
    _DeriveFromLeaf.apply(tensor, leaf)  # type: ignore[no-untyped-call]
    return leaf


class _DeriveFromLeaf(torch.autograd.Function):
    """An op that makes a tensor pass its gradient on to a leaf of the same shape. It changes no memory."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, Any]:
        return None, gradients[0]


def _run_backward(outputs: Tensors, leaves: Tensors, incoming: Tensors) -> Tensors:
    """Return the gradient of each input that gets one. Raises `NotImplementedError` if an op has no derivative."""
    roots = [outputs[name] for name in incoming]
    gradients = [gradient.to(outputs[name]) for name, gradient in incoming.items()]
    node_names = _names_of_nodes(roots)
    if node_names & _NODES_WITHOUT_DERIVATIVE:
        raise NotImplementedError("it calls an op that has no derivative")
    # Passing the leaves as `inputs` keeps gradients out of any other tensors that the function uses. A reentrant
    # activation checkpoint does not allow that argument.
    targets = None if _REENTRANT_CHECKPOINT_NODE in node_names else list(leaves.values())
    try:
        with _without_autocast(roots):
            torch.autograd.backward(roots, gradients, inputs=targets)
    except RuntimeError as error:
        if extract_tb(error.__traceback__)[-1].filename == custom_op_autograd.__file__:
            raise NotImplementedError("it calls a custom op that has no register_autograd") from None
        raise
    return {name: leaf.grad.to_dense() for name, leaf in leaves.items() if leaf.grad is not None}


def _names_of_nodes(roots: Iterable[torch.Tensor]) -> set[str]:
    """Return the name of each kind of node in the graphs of these tensors."""
    pending = [root.grad_fn for root in roots]
    nodes = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [next_node for next_node, _ in node.next_functions]
    return {node.name() for node in nodes}


def _without_autocast(tensors: Iterable[torch.Tensor]) -> ExitStack:
    """Turn autocast off for the tensors' devices, until the returned object is closed.

    A real training step, too, runs only its forward pass under autocast.
    """
    contexts = ExitStack()
    for device_type in {tensor.device.type for tensor in tensors}:
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            contexts.enter_context(torch.autocast(device_type, enabled=False))
    return contexts
