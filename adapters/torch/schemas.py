"""Describing a PyTorch op to optrace, from the op's schema and from a few facts that schemas leave out.

An *overload* is one signature of an op, such as `aten.add.Tensor`. ATen is the namespace of PyTorch's built-in ops.

The description is an `Op`. Its `hints` give arguments and results a *role*, as `Arg(role=...)`: the op reads an "in",
writes an "out", and does both to an "inout". The values of a "scratch" mean nothing. A "context", such as a process
group, is not recorded.
"""

import re
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from optrace import Arg
from optrace.model.protocols import Op

from .namespaces import COLLECTIVE_NAMESPACES

_RETURNS_UNINITIALISED = re.compile(
    r"(new_|_)?empty(_like|_strided|_permuted|_quantized|_affine_quantized)?|resize(_as)?_"
)
# These ops compute nothing, like a view, but their schemas do not say so.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "record_stream")
# These ops are views by their schemas, but may copy. Under inference mode they are not split into simpler ops.
_MAY_COPY = ("to", "contiguous")
# These ops return no tensor, and yet compute.
_COMPARISONS = ("equal", "allclose")
# The ops in these namespaces do no work for the model.
_BOOKKEEPING_NAMESPACES = ("prim", "profiler", "optrace")
# These ignore the old values of `self`, which are often uninitialised memory.
_OVERWRITES_SELF = (
    *("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"),
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_"),
)

# The schemas of the collectives do not say which tensors have no meaningful values when the op is called. Those are the
# arguments whose names begin with "out", and all the tensors of the ops below. A broadcast is listed because only one
# of its ranks has values.
_COLLECTIVES_THAT_READ_NOTHING = re.compile(
    r"(monitored_)?barrier_?|broadcast_?|i?recv.*|batch_p2p_ops|wait_tensor|_wrap_tensor_autograd"
)
# For each op of FSDP, which shards a model's parameters, the argument that the op only writes.
_FSDP_OUTPUT_BUFFERS = {
    "all_gather_copy_in": "all_gather_output",
    "chunk_cat": "out",
    "copy_": "tensor",
    "split_with_sizes_copy": "out",
}
# An argument of one of these types gets the role "context".
_CONTEXT_TYPES = re.compile(r"Generator|c10d\.(ProcessGroup|ReduceOp)")

# These results get the role "scratch": they are partly uninitialised, or hold a seed or a workspace. They are listed by
# their name in the schema, or by op and position.
_SCRATCH_RESULT_NAMES = ("philox_seed", "philox_offset", "rng_state", "unused", "debug_attn_mask")
_SCRATCH_RESULT_POSITIONS = {
    "_ctc_loss": [1],
    "_cudnn_rnn": [3, 4],
    "cudnn_batch_norm": [3],
    "mkldnn_rnn_layer": [3],
}


class RandomnessSwitch(NamedTuple):
    """An argument, such as `dropout_p` or `train`, that turns an op's randomness off when it is zero or false."""

    position: int
    name: str
    default: Any


def name_of(overload: OpOverload) -> str:
    """Return the op's name without its namespace and overload: `add` for `aten.add.Tensor`."""
    return overload._schema.name.partition("::")[2]


def op_of(overload: OpOverload, random: bool) -> Op:
    """Return the `Op` under which calls of the overload are recorded.

    `random` says that their results depend on a random generator, so that they are not compared at replay.
    """
    arguments = overload._schema.arguments
    is_aten = overload.namespace == "aten"
    return Op(
        str(overload),
        source=f"{overload.namespace}:{name_of(overload)}",
        parameters=tuple(argument.name for argument in arguments if not argument.kwarg_only),
        defaults={argument.name: argument.default_value for argument in arguments if _has_usable_default(argument)},
        hints=_argument_hints(overload) | _result_hints(overload),
        random=random,
        uninitialised=_has_uninitialised_outputs(overload),  # If so, their values are not compared.
        # Replay must not generate values for integer tensors, since they are often indices.
        real_integers=True,
        # This says that the hints name every input that the op writes. That is not so for normalisations, whose schemas
        # leave out that they update their running statistics.
        declares_writes=is_aten and "norm" not in name_of(overload),
        # An op that is `on_request` is recorded only if the user selects it by name.
        on_request=overload.namespace in _BOOKKEEPING_NAMESPACES or (is_aten and _computes_nothing(overload)),
        framework="torch",
    )


def randomness_switches(overload: OpOverload) -> list[RandomnessSwitch] | None:
    """Return the arguments that can turn the op's randomness off, or None if the op is never random."""
    if torch.Tag.nondeterministic_seeded not in overload.tags:
        return None
    names = ["dropout_p", "dropout", "train", "training"]
    if "dropout" in name_of(overload):
        names.append("p")
    return [
        RandomnessSwitch(position, argument.name, argument.default_value)
        for position, argument in enumerate(overload._schema.arguments)
        if argument.name in names
    ]


def _has_usable_default(argument: Any) -> bool:
    """Return whether the schema gives a default that the op would accept as an argument."""
    if not argument.has_default_value():
        return False
    # A schema gives a default dtype, layout or memory format as a bare number.
    is_enum = re.search("ScalarType|Layout|MemoryFormat", str(argument.real_type))
    return argument.default_value is None or not is_enum


def _has_uninitialised_outputs(overload: OpOverload) -> bool:
    if overload.namespace in COLLECTIVE_NAMESPACES:
        return True  # A collective returns before it has filled its buffers.
    if overload.namespace == "fsdp":
        return name_of(overload) == "all_gather_copy_in"  # It fills only this rank's part of the buffer.
    return overload.namespace == "aten" and bool(_RETURNS_UNINITIALISED.fullmatch(name_of(overload)))


def _computes_nothing(overload: OpOverload) -> bool:
    """Return whether an ATen op only makes a view, reads a tensor's metadata or allocates memory."""
    name = name_of(overload)
    if name in _MAY_COPY or name in _COMPARISONS:
        return False
    schema = overload._schema
    is_view = overload.is_view or torch.Tag.inplace_view in overload.tags or name in _UNDECLARED_VIEWS
    is_query = not schema.is_mutable and not any("Tensor" in str(result.type) for result in schema.returns)
    return is_view or is_query or bool(_RETURNS_UNINITIALISED.fullmatch(name))


def _argument_hints(overload: OpOverload) -> dict[str, Arg]:
    """Return the role of each argument whose role the schema tells."""
    is_aten = overload.namespace == "aten"
    hints = {}
    for argument in overload._schema.arguments:
        if _CONTEXT_TYPES.search(str(argument.type)):
            hints[argument.name] = Arg(role="context")
        elif _is_never_read(overload, argument):
            hints[argument.name] = Arg(role="out")
        elif _is_written(argument):
            hints[argument.name] = Arg(role="inout")
        elif not is_aten and "Tensor" in str(argument.type):
            hints[argument.name] = Arg(role="in")
    return hints


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def _is_never_read(overload: OpOverload, argument: Any) -> bool:
    """Return whether an argument is a buffer whose values before the call mean nothing."""
    name = name_of(overload)
    if overload.namespace == "aten":  # Only ATen promises that an `out=` argument is never read.
        return _is_written(argument) and (argument.is_out or name in _OVERWRITES_SELF)
    if overload.namespace == "fsdp":
        return bool(argument.name == _FSDP_OUTPUT_BUFFERS.get(name))
    if overload.namespace in COLLECTIVE_NAMESPACES and "Tensor" in str(argument.type):
        return argument.name.startswith("out") or bool(_COLLECTIVES_THAT_READ_NOTHING.fullmatch(name))
    return False


def _result_hints(overload: OpOverload) -> dict[str, Arg]:
    """Return the role `scratch` for each result whose values must not be compared."""
    if overload.namespace != "aten":
        return {}
    positions = [i for i, result in enumerate(overload._schema.returns) if result.name in _SCRATCH_RESULT_NAMES]
    positions += _SCRATCH_RESULT_POSITIONS.get(name_of(overload), [])
    return {f"result[{position}]": Arg(role="scratch") for position in positions}
