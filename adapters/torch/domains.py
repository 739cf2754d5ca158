"""Generating inputs that an ATen op accepts: indices in range, divisors that are not zero, variances above it."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch._ops import OpOverload

from optrace.model.distributions import Constant, Uniform
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.inline import with_inline_values
from optrace.model.nodes import find_tagged
from optrace.model.record import Record, Tensor

from .schemas import name_of

_POSITIVE = Uniform(0.05, 0.95)
_POSITIVE_OPS = re.compile(
    r"(_foreach_)?(r?sqrt|log(2|10|1p|it)?|pow|bernoulli|multinomial|poisson|normal|binary_cross_entropy.*|_fused_adam.*)"
)
_POSITIVE_ARGUMENTS = ("running_var", "save_invstd", "rstd", "total_weight")


class _Call:
    """A record's arguments by their names in the schema, and its tensors as they are made valid."""

    def __init__(self, record: Record, overload: OpOverload) -> None:
        schema = overload._schema.arguments
        defaults = {argument.name: argument.default_value for argument in schema}
        self.nodes: dict[str, Any] = defaults | dict(zip(defaults, record.args, strict=False)) | record.kwargs
        self.name = name_of(overload).removesuffix("_")
        self.tensors = dict(record.tensors)

    def shape(self, argument: str) -> tuple[int, ...]:
        return self.tensors[self.nodes[argument]["tensor"]].shape or (1,)

    def open(self, node: Any) -> dict[str, Tensor]:
        """The tensors in this argument whose values are yet to be decided."""
        found = {name: self.tensors[name] for name in find_tagged(node, "tensor")}
        return {name: t for name, t in found.items() if not (t.has_values or t.distribution or t.unsupported)}

    def draw(self, argument: str, distribution: Uniform | Constant, inexact: bool = False) -> None:
        for name, tensor in self.open(self.nodes.get(argument)).items():
            if DTYPES[tensor.dtype].inexact == inexact and tensor.dtype != "bool":
                self.tensors[name] = replace(tensor, distribution=distribution)

    def fix(self, node: Any, make: Callable[[tuple[int, ...]], Array]) -> None:
        for name, tensor in self.open(node).items():
            values = np.broadcast_to(make(tensor.shape), tensor.shape).astype(numpy_dtype(tensor.dtype))
            self.tensors[name] = with_inline_values(tensor, values)


def with_valid_inputs(record: Record, overload: OpOverload) -> Record:
    call = _Call(record, overload)
    for pattern, rule in _RULES.items():
        if re.fullmatch(pattern, call.name):
            rule(call)
    for argument in call.nodes:
        if argument in _POSITIVE_ARGUMENTS or _POSITIVE_OPS.fullmatch(call.name):
            call.draw(argument, _POSITIVE, inexact=True)
        if torch.Tag.pointwise in overload.tags or torch.Tag.reduction in overload.tags:
            call.draw(argument, Uniform(1, 7))  # a valid divisor, exponent and shift in any integer dtype
    return replace(record, tensors=call.tensors)


def _distinct(size: int, axis: int | None = None) -> Callable[[tuple[int, ...]], Array]:
    """Indices that repeat as little as they can, along `axis` or at all. With repeats, who wins a write is chance."""

    def make(shape: tuple[int, ...]) -> Array:
        along = (
            shape if axis is None or not shape else [n if i == axis % len(shape) else 1 for i, n in enumerate(shape)]
        )
        count = math.prod(along)
        chosen = np.random.default_rng(0).choice(max(size, 1), min(count, max(size, 1)), replace=False)
        return np.resize(chosen, count).reshape(along)

    return make


def _embedding(call: _Call) -> None:
    table = "weight" if "weight" in call.nodes else "self"
    call.draw("indices", Uniform(0, call.nodes.get("num_weights") or call.shape(table)[0]))
    if "offsets" in call.nodes:
        total, closed = call.shape("indices")[0], bool(call.nodes.get("include_last_offset"))
        call.fix(call.nodes["offsets"], lambda shape: np.linspace(0, total, math.prod(shape), endpoint=closed))


def _read_along_dim(call: _Call) -> None:
    call.draw("index", Uniform(0, call.shape("self")[call.nodes["dim"]]))


def _write_along_dim(call: _Call) -> None:
    dim = call.nodes["dim"]
    call.fix(call.nodes["index"], _distinct(call.shape("self")[dim], dim if "scatter" in call.name else None))


def _advanced_index(call: _Call) -> None:
    sizes, indexed, axis = call.shape("self"), [], 0
    for node in call.nodes["indices"]:
        tensor = node and call.tensors[node["tensor"]]
        if tensor and tensor.dtype in ("bool", "uint8"):
            _mask(call, node)
            axis += len(tensor.shape)
        else:
            indexed += [(node, sizes[axis])] if node else []
            axis += 1
    # Index tensors of one shape name places together; those of different shapes span a grid.
    together = len({call.tensors[node["tensor"]].shape for node, _ in indexed}) == 1
    for i, (node, size) in enumerate(indexed):
        before = math.prod(n for _, n in indexed[:i]) if together else 1
        places = _distinct(math.prod(n for _, n in indexed) if together else size)
        call.fix(node, lambda shape, p=places, b=before, n=size: p(shape) // max(b, 1) % max(n, 1))  # type: ignore[misc]


def _mask(call: _Call, node: Any) -> None:
    """As many true elements as there are values to put, or else half of them."""
    rows = call.shape("values")[0] if "values" in call.nodes else 1
    call.fix(node, lambda shape: _distinct(math.prod(shape))(shape) < (rows if rows > 1 else math.prod(shape) / 2))


def _classes(call: _Call) -> None:
    shape = call.shape("self")
    call.draw("target", Uniform(0, shape[min(1, len(shape) - 1)]))


def _pooled(call: _Call) -> None:
    dims = int(call.name[call.name.index("pool") + 4])
    plane = math.prod(call.nodes["output_size"] if "unpool" in call.name else call.shape("self")[-dims:])
    call.fix(call.nodes["indices"], lambda shape: _distinct(plane)(shape[-dims:]))


def _sequences(call: _Call) -> None:
    steps, classes = call.shape("log_probs")[0], call.shape("log_probs")[-1]
    call.draw("targets", Uniform(1, max(classes, 1)))
    call.draw("input_lengths", Constant(steps))
    call.draw("target_lengths", Constant(1))


_RULES: dict[str, Callable[[_Call], None]] = {
    r"_?embedding(_dense_backward|_backward|_renorm|_bag|_bag_forward_only)?": _embedding,
    r"gather|index_select|index_add|index_fill|index_reduce|scatter_add|scatter_reduce": _read_along_dim,
    r"scatter|index_copy": _write_along_dim,
    r"(_unsafe_)?index(_put)?|_index_put_impl": _advanced_index,
    r"take|put": lambda call: call.fix(call.nodes["index"], _distinct(math.prod(call.shape("self")))),
    r"nll_loss.*|cross_entropy_loss|multi(label)?_margin_loss.*": _classes,
    r".*max_pool\dd(_with_indices)?_backward|max_unpool\dd": _pooled,
    r"_?ctc_loss(_backward)?": _sequences,
    r"one_hot": lambda call: call.draw("self", Uniform(0, max(call.nodes["num_classes"], 1))),
    r"linalg_lu_solve|linalg_ldl_solve": lambda call: call.draw("pivots", Constant(1)),
    r"lu_unpack": lambda call: call.draw("LU_pivots", Constant(1)),
    r"masked_scatter": lambda call: call.fix(
        call.nodes["mask"],
        lambda shape: (
            _distinct(math.prod(shape))(shape)
            < math.prod(call.shape("source")) * math.prod(shape) // max(math.prod(call.shape("self")), 1)
        ),
    ),
}
