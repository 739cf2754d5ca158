"""`optrace show`: printing everything that a test case says, and statistics of its values.

A case is one saved call of an op. Its *usage* is how often the recorded program made that call, and from which *site*
(file and line), as the program's logs say. A *gap* is a group of calls that are missing from those logs.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from typer import Exit

from optrace.cli.gap_notes import complain_of_gaps
from optrace.cli.options import Json, OneCase
from optrace.cli.output import complain, print_json, say
from optrace.cli.selection import read_cases_by_path_or_id
from optrace.metrics.statistics import summarise_array
from optrace.model.descriptor import INT32_LIMIT
from optrace.model.elements import apply_conj_and_neg_flags, in_memory_order
from optrace.model.errors import CaseError
from optrace.model.nodes import format_node
from optrace.model.record import CallOutcome, Tensor
from optrace.replay.checking.verdict import verdict_on_unreadable
from optrace.store.case import Case
from optrace.store.log.call_log import open_call_logs
from optrace.store.log.case_usage import CaseUsage, count_usage
from optrace.store.log.logged_call import shorten_site
from optrace.store.log.runs import find_log_folder

# The fields of a case, and of a tensor, that the text shows only if they are set.
_OPTIONAL_CASE_FIELDS = (
    "source",  # the function that was recorded
    "state",  # each framework's settings, such as autocast
    "criteria",  # limits on the error
    "meta",  # free-form notes
    "random",  # whether the op draws random numbers
    "uninitialised",  # whether the op returns uninitialised memory
    "world_size",  # how many processes make the call together
)
_OPTIONAL_TENSOR_FIELDS = (
    "offset",  # in bytes
    "group",  # the tensor whose storage it shares
    "layout",  # the names of its axes, such as "NCHW"
    "onchip_dtype",  # the dtype in which a kernel computes
    "quantisation",
    "role",  # whether the call reads it, writes it, or uses it as scratch space
    "real",  # whether it needs its recorded values, because random ones would be invalid, as with indices
    "traits",  # the framework's flags, such as "requires_grad"
    "distribution",  # how to draw random values for it
    "criteria",
)


def command(case: OneCase, json: Json = False) -> None:
    """Show a case's tensors, arguments, call site and value statistics."""
    cases = read_cases_by_path_or_id(case, json=json)
    errors: list[CaseError] = []
    usage = count_usage(open_call_logs(find_log_folder(cases[0].path), errors.append))
    rows = [_row_or_error(each_case, usage, errors) for each_case in cases]
    if json:
        print_json(rows)
    else:
        _print_readable_cases(cases, rows)
    for error in errors:
        complain(error)
    complain_of_gaps(usage.gaps)  # A case may have had more calls than were counted, and one may have crashed.
    has_damaged_log = any(gap.is_damage for gap in usage.gaps)
    if errors or has_damaged_log:
        raise Exit(2)


def _print_readable_cases(cases: list[Case], rows: list[dict[str, Any]]) -> None:
    """Print a paragraph for each case. `rows` are their JSON rows, in the same order."""
    paragraphs = []
    for case, row in zip(cases, rows, strict=True):
        if "reason" not in row:  # Only the row of an unreadable case has a reason.
            paragraphs.append("\n".join(_format_case(case, row)))
    say("\n\n".join(paragraphs))


def _row_or_error(case: Case, usage: CaseUsage, errors: list[CaseError]) -> dict[str, Any]:
    """Return the case's JSON row. If its values cannot be read, the row says so, and the error is added to `errors`."""
    try:
        return _json_row(case, usage)
    except CaseError as error:
        errors.append(error)
        return verdict_on_unreadable(error, case.path).json_row()


def _tensors_by_heading(case: Case) -> dict[str, dict[str, Tensor]]:
    """Return the call's inputs, the inputs that it changed, and its outputs. An unfinished call has only inputs."""
    outcome = case.record.outcome or CallOutcome()
    return {"inputs": case.record.tensors, "changed": outcome.changed, "outputs": outcome.tensors}


def _json_row(case: Case, usage: CaseUsage) -> dict[str, Any]:
    first_call = usage.first_call.get(case.id)
    outcome = case.record.outcome or CallOutcome()
    row = {
        "op": case.op,
        "id": case.id,
        "path": str(case.path),
        "status": usage.status(case),
        "calls": usage.calls[case.id],
        "site": None if first_call is None else first_call.site,
        "module": None if first_call is None else first_call.module,
        **{name: getattr(case.record, name) for name in ("args", "kwargs", "params", *_OPTIONAL_CASE_FIELDS)},
        "result": outcome.result,
        "raised": outcome.raised,
    }
    for heading, tensors in _tensors_by_heading(case).items():
        row[heading] = [_tensor_row(case, name, tensor) for name, tensor in tensors.items()]
    return row


def _tensor_row(case: Case, name: str, tensor: Tensor) -> dict[str, Any]:
    """Return the tensor's fields for JSON, with statistics in place of its values."""
    row = {"name": name, **msgspec.to_builtins(msgspec.structs.replace(tensor, values=None))}
    # msgspec leaves out fields that have their default values, but these four are always wanted.
    row |= {"dtype": tensor.dtype, "shape": tensor.shape, "strides": tensor.element_strides, "device": tensor.device}
    if tensor.has_values:
        # A case may keep only the rows that its call touches. `cut_to_touched_rows` describes the part that is kept.
        # `in_memory_order` shrinks each broadcast axis to size 1, so the statistics count each element only once.
        stored_elements = in_memory_order(case.read_tensor(name, tensor), tensor.cut_to_touched_rows)
        # PyTorch can flag a tensor as conjugated or negated without changing its memory.
        row["statistics"] = summarise_array(apply_conj_and_neg_flags(stored_elements, tensor))
    else:
        row["omitted"] = tensor.stored_values.omitted  # the reason why the values were not kept
    return row


def _format_case(case: Case, row: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of text for a case. `row` is its JSON row, which has the statistics."""
    returns = "" if row["result"] is None else f" -> {format_node(row['result'])}"
    yield case.format_call() + returns
    fields = {name: row[name] for name in ("path", "status", "raised", "calls", "site", "module")}
    fields |= {name: row[name] for name in _OPTIONAL_CASE_FIELDS}
    fields["site"] = shorten_site(row["site"] or "")
    fields["params"] = ", ".join(f"{name}={format_node(value)}" for name, value in case.record.params.items())
    for name, value in fields.items():
        if value:
            yield f"  {name + ':':<9} {value}"
    for heading, tensors in _tensors_by_heading(case).items():
        if tensors:
            yield f"{heading}:"
        for tensor, tensor_row in zip(tensors.values(), row[heading], strict=True):
            yield from _format_tensor(tensor, tensor_row)


def _format_tensor(tensor: Tensor, row: dict[str, Any]) -> Iterator[str]:
    details = [f"{name}={row[name]}" for name in _OPTIONAL_TENSOR_FIELDS if name in row]
    yield f"  {row['name']}: {' '.join([str(tensor), *details])}"
    if tensor.count >= INT32_LIMIT:
        yield "      2^31 elements or more: too many for 32-bit indices"
    if tensor.touched_rows is not None:
        yield f"      only the {len(tensor.touched_rows):,} rows that Arg(rows=...) names are kept"
    if tensor.unsupported:  # This is the reason why optrace cannot build such a tensor.
        yield f"      cannot be replayed: it is {tensor.unsupported}"
    if tensor.has_values:
        yield "      " + "  ".join(f"{name} {_format_number(value)}" for name, value in row["statistics"].items())
    else:
        yield f"      no values: {tensor.stored_values.omitted}"


def _format_number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
