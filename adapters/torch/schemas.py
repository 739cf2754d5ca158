"""What a dispatcher op's schema says about it, and the few things that schemas leave out."""

import re
from typing import Any

import torch
from torch._ops import OpOverload

from optrace.model.op import Arg, Op

from .builtins import COLLECTIVE_NAMESPACES

_UNINITIALISED = re.compile(r"(new_|_)?empty(_like|_strided|_permuted|_quantized|_affine_quantized)?|resize(_as)?_")
_ALSO_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "record_stream")
_MAY_COPY = ("to", "contiguous")  # views by their schemas; the dispatcher sees them under inference mode
_RETURN_VERDICTS = ("equal", "allclose")
_BOOKKEEPING = ("prim", "profiler")
# These ignore what `self` held, which is often uninitialised memory.
_OVERWRITE = ("copy_", "fill_", "zero_", "uniform_", "normal_", "random_", "bernoulli_", "exponential_")

# Outputs that are partly uninitialised, or hold a seed or a workspace.
_SCRATCH_NAMES = ("philox_seed", "philox_offset", "rng_state", "unused", "debug_attn_mask")
_SCRATCH_RESULTS = {
    "_ctc_loss": [1],
    "_cudnn_rnn": [3, 4],
    "cudnn_batch_norm": [3],
    "mkldnn_rnn_layer": [3],
}


def name_of(func: OpOverload) -> str:
    return func._schema.name.partition("::")[2]


def op_of(func: OpOverload, random: bool) -> Op:
    schema, is_aten = func._schema, func.namespace == "aten"
    return Op(
        str(func),
        source=f"{func.namespace}:{name_of(func)}",
        parameters=tuple(argument.name for argument in schema.arguments if not argument.kwarg_only),
        defaults={a.name: a.default_value for a in schema.arguments if _has_plain_default(a)},
        hints=_hints(func),
        random=random,
        # A collective returns before it has filled its buffers.
        uninitialised=func.namespace in COLLECTIVE_NAMESPACES
        or (is_aten and bool(_UNINITIALISED.fullmatch(name_of(func)))),
        real_integers=True,
        declares_writes=is_aten and "norm" not in name_of(func),
        on_request=func.namespace in _BOOKKEEPING or (is_aten and _computes_nothing(func)),
        framework="torch",
    )


def _has_plain_default(argument: Any) -> bool:
    # A schema gives a default dtype, layout or memory format as a bare number.
    is_enum = re.search("ScalarType|Layout|MemoryFormat", str(argument.real_type))
    return bool(argument.has_default_value()) and (argument.default_value is None or not is_enum)


def _computes_nothing(func: OpOverload) -> bool:
    schema, name = func._schema, name_of(func)
    if name in _MAY_COPY or name in _RETURN_VERDICTS:
        return False
    is_view = func.is_view or torch.Tag.inplace_view in func.tags or name in _ALSO_VIEWS
    is_query = not schema.is_mutable and not any("Tensor" in str(result.type) for result in schema.returns)
    return is_view or is_query or bool(_UNINITIALISED.fullmatch(name))


def _hints(func: OpOverload) -> dict[str, Arg]:
    hints, is_aten = {}, func.namespace == "aten"
    for argument in func._schema.arguments:
        if "Generator" in str(argument.type):
            hints[argument.name] = Arg(role="context")
        elif argument.alias_info and argument.alias_info.is_write:
            # Only ATen promises that a keyword-only buffer is never read.
            is_output = is_aten and (argument.is_out or name_of(func) in _OVERWRITE)
            hints[argument.name] = Arg(role="out" if is_output else "inout")
        elif not is_aten and "Tensor" in str(argument.type):
            hints[argument.name] = Arg(role="in")
    scratch = [i for i, result in enumerate(func._schema.returns) if result.name in _SCRATCH_NAMES]
    scratch += _SCRATCH_RESULTS.get(name_of(func), [])
    return hints | {f"result[{i}]": Arg(role="scratch") for i in scratch if is_aten}


def randomness_switches(func: OpOverload) -> list[tuple[int, str, Any]] | None:
    """None for an op that is never random. Else the arguments, such as `dropout_p`, that make it exact when zero.

    Each is a position, a name and a default.
    """
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return None
    names = ("dropout_p", "dropout", "train", "training", *["p"] * ("dropout" in name_of(func)))
    return [(i, a.name, a.default_value) for i, a in enumerate(func._schema.arguments) if a.name in names]
