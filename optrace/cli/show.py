"""`optrace show`."""

from collections.abc import Iterator
from typing import Any

import msgspec

from optrace.cli.options import Json, OneCase
from optrace.cli.output import complain, print_json, say
from optrace.cli.selection import named_cases
from optrace.metrics.statistics import statistics
from optrace.model.descriptor import INT32_LIMIT
from optrace.model.elements import compact, resolve_conj_neg
from optrace.model.nodes import format_node
from optrace.model.record import Outcome, Tensor
from optrace.store.case import Case
from optrace.store.log.call_log import logs_in
from optrace.store.log.calls import Usage, log_folder, short_site, usage_in

_SETTINGS = ("source", "state", "criteria", "meta", "random", "uninitialised", "world_size")
_DETAILS = (
    "offset",
    "group",
    "layout",
    "onchip_dtype",
    "quantisation",
    "role",
    "real",
    "traits",
    "distribution",
    "criteria",
)


def command(case: OneCase, json: Json = False) -> None:
    """Show a case's descriptors, arguments, call site and value statistics."""
    cases = named_cases(case)
    usage = usage_in(logs_in(log_folder(cases[0].path), complain))
    rows = [_row(found, usage) for found in cases]
    if json:
        print_json(rows)
    else:
        say("\n\n".join("\n".join(_lines(found, row)) for found, row in zip(cases, rows, strict=True)))


def _row(case: Case, usage: Usage) -> dict[str, Any]:
    record, first, outcome = case.record, usage.first.get(case.id), case.record.outcome or Outcome()
    tables = {"inputs": record.tensors, "changed": outcome.changed, "outputs": outcome.tensors}
    return {
        "op": case.op,
        "id": case.id,
        "path": str(case.path),
        "status": usage.status(case),
        "calls": usage.calls[case.id],
        "site": first and first.site,
        "module": first and first.module,
        **{name: getattr(record, name) for name in ("args", "kwargs", "params", *_SETTINGS)},
        "result": outcome.result,
        "raised": outcome.raised,
        **{side: [_tensor(case, *item) for item in tensors.items()] for side, tensors in tables.items()},
    }


def _tensor(case: Case, name: str, tensor: Tensor) -> dict[str, Any]:
    facts = msgspec.to_builtins(msgspec.structs.replace(tensor, values=None))
    facts |= {"dtype": tensor.dtype, "shape": tensor.shape, "strides": tensor.element_strides, "device": tensor.device}
    if not tensor.has_values:
        return {"name": name, **facts, "omitted": tensor.encoded.omitted}
    return {
        "name": name,
        **facts,
        "statistics": statistics(resolve_conj_neg(compact(case.read_tensor(name, tensor), tensor), tensor)),
    }


def _lines(case: Case, row: dict[str, Any]) -> Iterator[str]:
    record, outcome = case.record, case.record.outcome or Outcome()
    yield case.format_call() + (f" -> {format_node(outcome.result)}" if outcome.result is not None else "")
    facts = {name: row[name] for name in ("path", "status", "raised", "calls", "site", "module", *_SETTINGS)}
    facts["site"] = short_site(row["site"] or "")
    facts["params"] = ", ".join(f"{name}={format_node(node)}" for name, node in record.params.items())
    yield from (f"  {name + ':':<9} {value}" for name, value in facts.items() if value)
    for side, tensors in (("inputs", record.tensors), ("changed", outcome.changed), ("outputs", outcome.tensors)):
        yield from [f"{side}:"] * bool(tensors)
        for tensor, shown in zip(tensors.values(), row[side], strict=True):
            yield from _tensor_lines(tensor, shown)


def _tensor_lines(tensor: Tensor, shown: dict[str, Any]) -> Iterator[str]:
    details = [f"{name}={shown[name]}" for name in _DETAILS if name in shown]
    yield f"  {shown['name']}: {' '.join([str(tensor), *details])}"
    if tensor.count >= INT32_LIMIT:
        yield "      2^31 elements or more: too many for 32-bit indices"
    if tensor.unsupported:
        yield f"      cannot be replayed: it is {tensor.unsupported}"
    if tensor.has_values:
        yield "      " + "  ".join(
            f"{name} {value:{',' if isinstance(value, int) else '.6g'}}" for name, value in shown["statistics"].items()
        )
    else:
        yield f"      no values: {tensor.encoded.omitted}"
