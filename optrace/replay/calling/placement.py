"""Describing a case's tensors in the framework, and on the device, in which an implementation wants them.

An `Implementation` is a kernel or a reference. A `Tensor` is only a description. Its *traits* are flags, such as
`requires_grad`. The trait `host` means that it must be on the CPU, whatever device the call runs on.
"""

from msgspec.structs import replace

from optrace.model.record import Tensor
from optrace.replay.binding.implementation import Implementation

# "conj" and "neg" mark PyTorch views whose values are the conjugates or the negatives of what their memory holds.
_UNPORTABLE_TRAITS = {"big_endian", "conj", "neg"}


def place_for_implementation(
    tensors: dict[str, Tensor], implementation: Implementation, device: str | None
) -> dict[str, Tensor]:
    """Return the tensors as the implementation will get them. With no `device`, each stays on its recorded one."""
    is_host_call = all(tensor.device == "cpu" for tensor in tensors.values())
    placed = {}
    for name, tensor in tensors.items():
        # Take the framework that the function asks for, or else the recorded one, or else the one that its code uses.
        framework = implementation.wanted_framework or tensor.framework or implementation.likely_framework
        # In a call on an accelerator, a host tensor (a scalar, a list of lengths) has to stay on the host.
        stays_on_host = "host" in tensor.traits or (tensor.device == "cpu" and not is_host_call)
        if framework == "numpy":
            placed[name] = _in_framework_on_device(tensor, framework, "cpu")
        else:
            new_device = tensor.device if stays_on_host else device or tensor.device
            placed[name] = _in_framework_on_device(tensor, framework, new_device)
    return placed


def _in_framework_on_device(tensor: Tensor, framework: str, device: str) -> Tensor:
    if framework == tensor.framework:
        return tensor if device == tensor.device else replace(tensor, device=device)
    moved = replace(tensor, framework=framework, device=device, traits=(), sharding=None)
    return moved if _has_portable_layout(tensor) else with_plain_layout(moved)


def _has_portable_layout(tensor: Tensor) -> bool:
    """Return whether every framework can lay a tensor out like this one."""
    has_negative_stride = any(stride < 0 for stride in tensor.strides or ())
    # `stride_unit` is set only if the strides are not whole numbers of elements.
    return not (tensor.stride_unit or has_negative_stride or _UNPORTABLE_TRAITS.intersection(tensor.traits))


def with_plain_layout(tensor: Tensor) -> Tensor:
    """Return the tensor as a row-major, aligned one in a storage of its own, with no trait but `host`."""
    traits = tuple(trait for trait in tensor.traits if trait == "host")
    return replace(tensor, strides=None, stride_unit=None, offset=0, group=None, traits=traits)
