"""The table of `optrace diff`, with a row for each pair of tensors: as JSON, as text, and for an HTML page.

`diff` compares two recorded runs of a program, A and B. A *point* is a pair of tensors, one from each run, with their
errors and a status. The HTML page draws the points as a curve. A point's `incoming_error` is the largest error among
the tensors that it was computed from, and its *growth* is its own error divided by that. Its `reported_tensor` is A's
tensor, named after the call in which a new error would have arisen.

A pair's *layout* is what is done to the tensors before they are compared, such as a reshape. *Fingerprints* are a few
numbers that a run can log in place of a tensor's values. They give only an estimate of the error.
"""

import math
from typing import Any

from optrace.cli.output import print_table
from optrace.diagnose.pairing.curve import CurvePoint
from optrace.diagnose.pairing.tensors import RunTensor
from optrace.report.curve import CurveRow

TABLE_HEADER = ("module", "step", "error", "cosine", "max diff", "growth", "status", "B", "paired by")


def point_json_row(point: CurvePoint) -> dict[str, Any]:
    """Return a point's row for `--json`. An infinite error becomes null in JSON.

    Some values appear under two keys, so that the row also has the keys that `diff` prints when it compares calls.
    """
    pair = point.pair
    errors = point.errors
    return {
        "status": point.status,
        "op": point.reported_tensor.call.context.op,
        "module": point.reported_tensor.module,
        "step": pair.a.call.step,
        "site": pair.b.call.context.site,
        "rank": max(pair.b.rank, pair.a.rank),
        "reason": describe_errors(point),
        "error": errors.relative_error,
        "cosine": errors.cosine,
        "max_difference": errors.largest_difference,
        "growth": point.growth,
        "estimated": errors.is_from_fingerprints,
        "paired_by": pair.paired_by,
        "layout": pair.describe_layout(),
        "input_error": point.incoming_error,
        "output_error": errors.relative_error,
        "a": tensor_json(point.reported_tensor),
        "b": tensor_json(pair.b),
    }


def tensor_json(tensor: RunTensor) -> dict[str, Any]:
    """Return the value of a row's key `a` or `b`: the tensor's call, with the tensor's name, dtype and shape."""
    return tensor.call.json_row() | {"tensor": tensor.name, "dtype": tensor.dtype, "shape": tensor.shape}


def describe_errors(point: CurvePoint) -> str:
    """Return a phrase that gives the errors, or says why they are infinite. It is empty if the tensors are equal."""
    errors = point.errors
    if errors.why_infinite or not errors.relative_error:
        return errors.why_infinite
    if errors.largest_difference is None:
        return f"relative error about {errors.relative_error:.1e}"
    return f"relative error {errors.relative_error:.1e}, largest difference {errors.largest_difference:.1e}"


def describe_pairing(point: CurvePoint) -> str:
    """Return how the tensors were matched, and their layout. `values, reshaped` means by their similar values."""
    method = "--pair" if point.pair.paired_by == "option" else point.pair.paired_by
    layout = point.pair.describe_layout()
    return f"{method}, {layout}" if layout else method


def name_with_rank(tensor: RunTensor) -> str:
    """Return the tensor's name, with the number of its process in a distributed job unless that is 0."""
    return f"{tensor.name} on rank {tensor.rank}" if tensor.rank else tensor.name


def _format_cells(point: CurvePoint) -> tuple[object, ...]:
    """Return a pair's cells in the table. A `~` marks an estimate from fingerprints."""
    errors = point.errors
    error = f"{errors.relative_error:.1e}" if errors.relative_error else "0"
    return (
        name_with_rank(point.reported_tensor),
        point.pair.a.call.step,
        f"~{error}" if errors.is_from_fingerprints and math.isfinite(errors.relative_error) else error,
        "-" if errors.cosine is None else f"{errors.cosine:.6f}",
        "-" if errors.largest_difference is None else f"{errors.largest_difference:.1e}",
        f"{point.growth:.1f}" if point.growth < 1e4 else f"{point.growth:.0e}",
        point.status,
        name_with_rank(point.pair.b),
        describe_pairing(point),
    )


def print_points(points: list[CurvePoint]) -> None:
    print_table(TABLE_HEADER, map(_format_cells, points))


def point_page_row(point: CurvePoint) -> CurveRow:
    cells = tuple(map(str, _format_cells(point)))
    return CurveRow(point.errors.relative_error, point.growth, point.status, point.pair.a.call.step, cells)
