"""Rules for generating inputs that a built-in PyTorch op accepts: indices in range, divisors that are not zero, etc.

They apply to the inputs of a recorded call whose values were not recorded. A `Record` describes that call. A rule
changes an `AtenInputs`, which holds the call's arguments and tensors: its `draw_*` methods choose a distribution for a
tensor, and `set_values` gives a tensor exact values.

Arguments go by their names in the op's schema, in which `self` is the first tensor. A `JsonNode` is an argument as
JSON, which may refer to a tensor. `Uniform(low, high)` leaves `high` out.
"""

import math
import re
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch._ops import OpOverload

from optrace.adapter_api import Constant, JsonNode, Uniform, replace
from optrace.model.protocols import Array, Record

from .aten_inputs import AtenInputs, Shape

_POSITIVE_FLOATS = Uniform(0.05, 0.95)  # These are valid probabilities too.
_SMALL_INTEGERS = Uniform(1, 7)  # Each is a valid divisor, exponent and shift in any integer dtype.

_OPS_NEEDING_POSITIVE_FLOATS = re.compile(
    r"(_foreach_)?(r?sqrt|log(2|10|1p|it)?|pow|bernoulli|multinomial|poisson|normal|binary_cross_entropy.*|_fused_adam.*)"
)
# Reductions are known by their names, because PyTorch 2.9 has no tag that marks them.
_REDUCTIONS = re.compile(
    r"all|any|(a|arg)?(min|max)|aminmax|count_nonzero|linalg__powsum|(linalg_vector_)?norm|logsumexp|mean|prod"
    r"|(nan)?sum|(std|var)(_mean)?"
)
_POSITIVE_ARGUMENTS = ("running_var", "save_invstd", "rstd", "total_weight")


def with_valid_inputs(record: Record, overload: OpOverload) -> Record:
    """Return the record with values or a distribution for each input that the op would otherwise refuse."""
    inputs = AtenInputs(record, overload)
    for pattern, rule in _RULES_BY_OP_NAME.items():
        if re.fullmatch(pattern, inputs.op_name):
            rule(inputs)
    is_arithmetic = torch.Tag.pointwise in overload.tags or _REDUCTIONS.fullmatch(inputs.op_name)
    for argument in inputs.arguments:
        if argument in _POSITIVE_ARGUMENTS or _OPS_NEEDING_POSITIVE_FLOATS.fullmatch(inputs.op_name):
            inputs.draw_floats(argument, _POSITIVE_FLOATS)
        if is_arithmetic:
            inputs.draw_integers(argument, _SMALL_INTEGERS)
    return replace(record, tensors=inputs.tensors)


def _distinct_indices(size: int, shape: Shape, axis: int | None = None) -> Array:
    """Return indices below `size` that repeat as little as they can, in an array that broadcasts to `shape`.

    With an `axis`, they differ only along that axis. Repeats are avoided because an op that writes one place twice has
    no single right result.
    """
    if axis is not None and shape:
        shape = tuple(length if i == axis % len(shape) else 1 for i, length in enumerate(shape))
    count = math.prod(shape)
    size = max(size, 1)
    indices = np.random.default_rng(0).choice(size, min(count, size), replace=False)
    return np.resize(indices, count).reshape(shape)


def _random_mask(true_count: float, shape: Shape) -> Array:
    """Return a boolean array in which this many elements are true."""
    return _distinct_indices(math.prod(shape), shape) < true_count


def _set_embedding_indices(inputs: AtenInputs) -> None:
    row_count = inputs.arguments.get("num_weights")
    if not row_count:
        table = "weight" if "weight" in inputs.arguments else "self"
        row_count = inputs.shape(table)[0]
    inputs.draw_integers("indices", Uniform(0, row_count))
    if "offsets" in inputs.arguments:
        _set_bag_offsets(inputs)


def _set_bag_offsets(inputs: AtenInputs) -> None:
    """Split the indices of an `embedding_bag` into bags of about equal size."""
    index_count = inputs.shape("indices")[0]
    has_last_offset = bool(inputs.arguments.get("include_last_offset"))
    inputs.set_values(
        inputs.arguments["offsets"],
        lambda shape: np.linspace(0, index_count, math.prod(shape), endpoint=has_last_offset),
    )


def _draw_indices_along_dim(inputs: AtenInputs) -> None:
    size = inputs.shape("self")[inputs.arguments["dim"]]
    inputs.draw_integers("index", Uniform(0, size))


def _set_distinct_indices_along_dim(inputs: AtenInputs) -> None:
    dim = inputs.arguments["dim"]
    size = inputs.shape("self")[dim]
    axis = dim if "scatter" in inputs.op_name else None  # Only scatter's index has the dimensions of `self`.
    inputs.set_values(inputs.arguments["index"], partial(_distinct_indices, size, axis=axis))


def _set_flat_indices(inputs: AtenInputs) -> None:
    """Set distinct indices into the flattened `self`."""
    element_count = math.prod(inputs.shape("self"))
    inputs.set_values(inputs.arguments["index"], partial(_distinct_indices, element_count))


def _set_advanced_indices(inputs: AtenInputs) -> None:
    """Set the indices of `self[a, b, ...]`. Each is None for a whole axis, a mask, or a tensor of integers."""
    sizes = inputs.shape("self")
    integer_indices = []
    axis = 0
    for node in inputs.arguments["indices"]:
        if not node:
            axis += 1
        elif inputs.tensor_at(node).dtype in ("bool", "uint8"):
            _set_index_mask(inputs, node)
            axis += len(inputs.tensor_at(node).shape)
        else:
            integer_indices.append((node, sizes[axis]))
            axis += 1
    _set_integer_indices(inputs, integer_indices)


def _set_index_mask(inputs: AtenInputs, node: JsonNode) -> None:
    """Give a boolean index as many true elements as `index_put` has values. For other ops, make half of them true."""
    value_count = inputs.shape("values")[0] if "values" in inputs.arguments else 1
    true_count = value_count if value_count > 1 else inputs.tensor_at(node).count / 2
    inputs.set_values(node, partial(_random_mask, true_count))


def _set_integer_indices(inputs: AtenInputs, indices: list[tuple[JsonNode, int]]) -> None:
    """Set index tensors so that they name distinct places. Each comes with the size of the axis that it indexes."""
    shapes = {inputs.tensor_at(node).shape for node, _ in indices}
    if len(shapes) != 1:
        # Tensors of different shapes broadcast into a grid, whose places are distinct if each tensor's indices are.
        for node, size in indices:
            inputs.set_values(node, partial(_distinct_indices, size))
        return
    # Tensors of one shape are the coordinates of a list of places.
    place_count = math.prod(size for _, size in indices)
    stride = 1
    for node, size in indices:
        inputs.set_values(node, partial(_coordinates_of_distinct_places, place_count, stride, size))
        stride *= size


def _coordinates_of_distinct_places(place_count: int, stride: int, size: int, shape: Shape) -> Array:
    """Pick distinct places out of `place_count`, and return their coordinates on the axis with this stride and size.

    Every call picks the same places, so the coordinates for different axes belong together.
    """
    places = _distinct_indices(place_count, shape)
    return np.asarray(places // max(stride, 1) % max(size, 1))


def _draw_class_targets(inputs: AtenInputs) -> None:
    shape = inputs.shape("self")
    class_count = shape[1] if len(shape) > 1 else shape[0]  # The first of several axes is the batch.
    inputs.draw_integers("target", Uniform(0, class_count))


def _set_pooling_indices(inputs: AtenInputs) -> None:
    """Set the indices of a max pool's maxima. Each is a flat index into one *plane*: the pooled axes together."""
    pooled_dims = int(inputs.op_name.partition("pool")[2][0])  # the 2 of `max_pool2d`
    is_unpooling = "unpool" in inputs.op_name
    plane_shape = inputs.arguments["output_size"] if is_unpooling else inputs.shape("self")[-pooled_dims:]
    plane_size = math.prod(plane_shape)
    inputs.set_values(inputs.arguments["indices"], lambda shape: _distinct_indices(plane_size, shape[-pooled_dims:]))


def _draw_ctc_targets(inputs: AtenInputs) -> None:
    shape = inputs.shape("log_probs")
    step_count = shape[0]
    class_count = shape[-1]
    inputs.draw_integers("targets", Uniform(1, max(class_count, 1)))  # Class 0 is CTC's blank symbol.
    inputs.draw_integers("input_lengths", Constant(step_count))
    inputs.draw_integers("target_lengths", Constant(1))


def _draw_one_hot_classes(inputs: AtenInputs) -> None:
    inputs.draw_integers("self", Uniform(0, max(inputs.arguments["num_classes"], 1)))


def _set_scatter_mask(inputs: AtenInputs) -> None:
    """Make the mask select no more elements than `source` has, once it is broadcast to the shape of `self`."""

    def make_mask(shape: Shape) -> Array:
        source_count = math.prod(inputs.shape("source"))
        target_count = max(math.prod(inputs.shape("self")), 1)
        return _random_mask(source_count * math.prod(shape) // target_count, shape)

    inputs.set_values(inputs.arguments["mask"], make_mask)


# Each key is a regular expression for an op's short name, such as `add` for `aten.add_.Tensor`.
_RULES_BY_OP_NAME: dict[str, Callable[[AtenInputs], None]] = {
    r"_?embedding(_dense_backward|_backward|_renorm|_bag|_bag_forward_only)?": _set_embedding_indices,
    r"gather|index_select|index_add|index_fill|index_reduce|scatter_add|scatter_reduce": _draw_indices_along_dim,
    r"scatter|index_copy": _set_distinct_indices_along_dim,
    r"(_unsafe_)?index(_put)?|_index_put_impl": _set_advanced_indices,
    r"take|put": _set_flat_indices,
    r"nll_loss.*|cross_entropy_loss|multi(label)?_margin_loss.*": _draw_class_targets,
    r".*max_pool\dd(_with_indices)?_backward|max_unpool\dd": _set_pooling_indices,
    r"_?ctc_loss(_backward)?": _draw_ctc_targets,
    r"one_hot": _draw_one_hot_classes,
    r"linalg_lu_solve|linalg_ldl_solve": lambda inputs: inputs.draw_integers("pivots", Constant(1)),
    r"lu_unpack": lambda inputs: inputs.draw_integers("LU_pivots", Constant(1)),
    r"masked_scatter": _set_scatter_mask,
}
