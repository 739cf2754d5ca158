"""Changing a kernel's answer to the equally correct form that is nearest to the expected answer.

Some of PyTorch's built-in ops have several right answers. For example, an eigenvector may have either sign. Each change
keeps a right answer right, and a wrong answer wrong. The changed answer is then compared as usual. A `Record` describes
one recorded call, and `actual` holds the kernel's results.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from optrace.model.protocols import Array, Record

from . import factorisations


@np.errstate(all="ignore")  # A kernel's results may hold NaN or Inf.
def nearest(record: Record, inputs: Callable[[str], Array], actual: list[Array], expected: list[Array]) -> list[Array]:
    """Return the kernel's results for a built-in op, changed towards the expected ones as far as the op allows.

    `inputs` returns the values of an input tensor, given its name.
    """
    # The call may not have asked for some result, such as eigenvectors. Only `qr` leaves the other result free then.
    if not all(array.size for array in actual[1 if "linalg_qr" in record.op else 0 :]):
        return actual
    arguments = record.params | dict(record.named_arguments)  # `params` has the defaults that the call did not pass.
    short_name = record.op.split(".")[1].removeprefix("_")  # such as "linalg_svd" for "aten._linalg_svd.default"
    match short_name, actual:
        case "linalg_eig", [values, vectors]:
            return [values, vectors * factorisations.nearest_phases(vectors, expected[1])]
        case "linalg_eigh", [_, _]:
            return factorisations.nearest_eigh(actual, expected)
        case "linalg_svd", [_, _, _]:
            return factorisations.nearest_svd(actual, expected)
        case "linalg_qr", [_, _]:
            return factorisations.nearest_qr(actual, expected)
        case "topk", [_, _] if arguments.get("sorted") is False:
            return _in_order_of(expected[0], actual, arguments.get("dim", -1))
        case "max_pool2d_with_indices" | "max_pool3d_with_indices" as name, [values, indices]:
            pool_input = inputs(arguments["self"]["tensor"])  # A record has a tensor argument as `{"tensor": name}`.
            is_tied = _is_tied_in_window(indices, expected[1], pool_input, arguments, dims=2 if "2d" in name else 3)
            return [values, np.where(is_tied, expected[1], indices)]
    return actual


def _in_order_of(expected_values: Array, actual: list[Array], axis: int) -> list[Array]:
    """Return the values and the indices of `topk`, reordered so that the values rank as the expected ones do."""
    ascending = np.argsort(actual[0].astype(float), axis, kind="stable")
    expected_ranks = np.argsort(np.argsort(expected_values.astype(float), axis, kind="stable"), axis)
    order = np.take_along_axis(ascending, expected_ranks, axis)
    return [np.take_along_axis(array, order, axis) for array in actual]


def _is_tied_in_window(
    indices: Array, expected: Array, pool_input: Array, arguments: dict[str, Any], dims: int
) -> Array:
    """Return, for each output of a max pool, whether the kernel's index is as right as the expected one.

    That is so if the index points at an equal value, and lies within that output's pooling window. `dims` is the number
    of pooled axes.
    """
    plane_shape = pool_input.shape[-dims:]
    planes = pool_input.reshape(*pool_input.shape[:-dims], -1)
    clipped_indices = indices.clip(0, planes.shape[-1] - 1)

    def values_at(places: Array) -> Array:
        return np.take_along_axis(planes, places.reshape(*planes.shape[:-1], -1), -1).reshape(places.shape)

    def setting(name: str, default: Any) -> Array:
        return np.broadcast_to(arguments.get(name) or default, dims)

    sizes = setting("kernel_size", 1)
    strides, paddings, dilations = setting("stride", sizes), setting("padding", 0), setting("dilation", 1)
    is_tied: Array = (clipped_indices == indices) & (values_at(clipped_indices) == values_at(expected))
    output_places = np.indices(indices.shape[-dims:])
    for axis, coordinates in enumerate(np.unravel_index(clipped_indices, plane_shape)):
        window_start = output_places[axis] * strides[axis] - paddings[axis]
        steps, remainders = np.divmod(coordinates - window_start, dilations[axis])
        is_tied &= (remainders == 0) & (steps >= 0) & (steps < sizes[axis])
    return is_tied
