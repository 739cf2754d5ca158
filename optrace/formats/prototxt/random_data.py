"""Reading and writing the `random_data { ... }` block, which says how a tensor's random values are drawn.

The block is part of a prototxt, which is a test case of Cambricon's mlu-ops library. optrace supports two of its
distributions. `UNIFORM` becomes `MluOpsUniform`, which draws exactly the same values as the test program of mlu-ops.
`GAUSSIAN` becomes `Gaussian`, which has the same mean and deviation, but draws other values than that program.

A `TextBlock` is a parsed `name { fields }`. Its `value(field, parse, default)` reads one field.
"""

import math
from typing import Any

import numpy as np

from optrace.formats.prototxt import schema
from optrace.formats.prototxt.literals import parse_boolean, parse_float, parse_integer
from optrace.formats.prototxt.syntax import TextBlock, block_lines
from optrace.formats.prototxt.value_fields import scalar_type
from optrace.model.distributions import Gaussian, MluOpsUniform

_DEFAULT_SEED = 23  # the default in mlu-ops' schema


def read_distribution(
    tensor_block: TextBlock, dtype: str, needs_random_values: bool
) -> MluOpsUniform | Gaussian | None:
    """Return a tensor's distribution, or None if it has none that optrace can draw.

    `tensor_block` is the parsed `input` or `output`. An unsupported distribution is an error only if the tensor
    `needs_random_values`. For any other tensor, the distribution only tells where its stored values came from.
    """
    if "random_data" not in tensor_block:
        return None
    block = tensor_block.child("random_data")
    block.reject_unknown_fields(schema.RANDOM_FIELDS)
    kind = block.value("distribution", schema.parse_distribution, "UNIFORM")
    seed = block.value("seed", parse_integer, _DEFAULT_SEED)
    if kind == "UNIFORM":
        low = _read_parameter(block, "lower_bound", -1.0, dtype)
        high = _read_parameter(block, "upper_bound", 1.0, dtype)
        rounds_integers_down = block.value("convert_dtype", parse_boolean, False)
        return MluOpsUniform(low, high, seed, floor=rounds_integers_down)
    mean = _read_parameter(block, "mu", 0.0, dtype)
    std = _read_parameter(block, "sigma", 1.0, dtype)
    is_finite = isinstance(mean, float) and isinstance(std, float)
    if kind == "GAUSSIAN" and is_finite:
        return Gaussian(mean, std, seed)
    if needs_random_values:
        raise block.error(f"cannot draw this {kind}; use UNIFORM, or a finite GAUSSIAN", "distribution")
    return None


def _read_parameter(block: TextBlock, field: str, default: float, dtype: str) -> Any:
    """Return the number in `<field>_double`, or else in `field`. It is a float if finite, or else a string: `"inf"`."""
    number = block.value(field, parse_float, default)
    if scalar_type(dtype) == "float64":  # for float64 and complex128
        # mlu-ops reads the field without `_double` as a float32. That rounding matters only for these wider dtypes.
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    number = block.value(f"{field}_double", parse_float, number)
    return number if math.isfinite(number) else str(number)


def random_data_lines(distribution: MluOpsUniform | Gaussian) -> list[str]:
    """Return the lines of the `random_data` block for a distribution."""
    body = [f"seed: {distribution.seed}"]
    if isinstance(distribution, Gaussian):
        body.append("distribution: GAUSSIAN")
        body.append(f"mu_double: {distribution.mean}")
        body.append(f"sigma_double: {distribution.std}")
    else:
        body.append("distribution: UNIFORM")
        body.append(f"lower_bound_double: {distribution.low}")
        body.append(f"upper_bound_double: {distribution.high}")
        if distribution.floor:
            body.append("convert_dtype: true")
    return block_lines("random_data", body)
