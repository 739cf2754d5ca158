"""The table of `optrace diff`, with a row for each pair of tensors: as JSON, as text, and as a page with a curve.

A *point* is a pair of tensors, one from run A and one from run B, with their errors and a status. Its *growth* is its
error over that of the tensors it was computed from. The pair's *layout* is what is done to the tensors before they are
compared, such as a reshape. *Fingerprints* are the few numbers that `--stats` logs in place of values.
"""

import math
from typing import Any

from optrace.cli.output import print_table
from optrace.diagnose.pairing.curve import CurvePoint
from optrace.diagnose.pairing.tensors import RunTensor
from optrace.report.curve import CurveRow

TABLE_HEADER = ("module", "step", "error", "cosine", "max diff", "growth", "status", "B", "paired by")


def describe_point(point: CurvePoint) -> dict[str, Any]:
    """Return a pair's `--json` row. It has the keys of a call's row too. An infinite error becomes null in JSON."""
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
        "a": describe_tensor(point.reported_tensor),
        "b": describe_tensor(pair.b),
    }


def describe_tensor(tensor: RunTensor) -> dict[str, Any]:
    """Return the `a` or `b` of a row: the call, with the name, dtype and shape of its tensor."""
    return tensor.call.json_row() | {"tensor": tensor.name, "dtype": tensor.dtype, "shape": tensor.shape}


def describe_errors(point: CurvePoint) -> str:
    errors = point.errors
    if errors.why_infinite or not errors.relative_error:
        return errors.why_infinite
    if errors.largest_difference is None:
        return f"relative error about {errors.relative_error:.1e}"
    return f"relative error {errors.relative_error:.1e}, largest difference {errors.largest_difference:.1e}"


def describe_pairing(point: CurvePoint) -> str:
    """Return how the tensors were paired, such as `values, reshaped`."""
    method = "--pair" if point.pair.paired_by == "option" else point.pair.paired_by
    layout = point.pair.describe_layout()
    return f"{method}, {layout}" if layout else method


def name_with_rank(tensor: RunTensor) -> str:
    return f"{tensor.name} on rank {tensor.rank}" if tensor.rank else tensor.name


def format_cells(point: CurvePoint) -> tuple[object, ...]:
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
    print_table(TABLE_HEADER, map(format_cells, points))


def describe_for_page(point: CurvePoint) -> CurveRow:
    cells = tuple(map(str, format_cells(point)))
    return CurveRow(point.errors.relative_error, point.growth, point.status, point.pair.a.call.step, cells)
