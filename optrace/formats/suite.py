"""JSON suites, as PyPTO writes them: many cases in a file, each with shapes and ranges but no values."""

import json
import math
from collections.abc import Container, Iterator
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from optrace.formats.suite_json import Document, Object
from optrace.model.distributions import Constant, Distribution, Uniform
from optrace.model.dtypes import DTYPES, DType, dtype_named
from optrace.model.errors import CaseError, UsageError
from optrace.model.record import FORMAT, MAX_WORLD_SIZE, Node, Outcome, Record, Tensor
from optrace.runtime.flatten import ArgumentWalk, to_node
from optrace.store.case import Case
from optrace.store.case_file import check_tensor

_WorldSize = Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)]
_FILLS: dict[str, Literal["nan", "inf", "-inf"]] = {"nan": "nan", "inf": "inf", "-inf": "-inf"}
_USUAL = {"format": "ND", "tensor_format": "ND", "need_trans": False}


def read_suite(text: bytes, path: Path) -> list[Case | CaseError] | None:
    """A case that makes no sense gives its error, and stops no other. None if the file is not a suite."""
    if b'"test_cases"' not in text:
        return None
    root = Document(text, path).root
    if not isinstance(root, Object) or "test_cases" not in root:
        return None
    if not root["test_cases"]:
        raise root.error("test_cases", "the suite is empty: it has no cases")
    return list(_cases(root.objects("test_cases"), path))


def _cases(entries: list[Object], path: Path) -> Iterator[Case | CaseError]:
    ids: set[str] = set()
    for position, entry in enumerate(entries):
        try:
            parts = (entry.field("case_index", int, position), entry.field("case_name", str | int, "case"))
            ids.add(name := _unused("_".join(map(str, parts)), ids))
            with entry.blamed(None):
                json.dumps(entry, ensure_ascii=False).encode()  # JSON can spell half a character; no file name can
                case = Case(_record(entry), path, name, in_suite=True)
        except CaseError as error:
            yield error
        else:
            yield case


def _unused(name: str, taken: Container[str]) -> str:
    return name if name not in taken else next(f"{name}-{n}" for n in count(2) if f"{name}-{n}" not in taken)


def _record(entry: Object) -> Record:
    op, sources = entry.field("operation", str).strip(), entry.objects("input_tensors")
    inputs = _tensors(sources, "input", {})
    outputs = _tensors(entry.objects("output_tensors", required=False), "output", inputs)
    results = [{"tensor": name} for name in outputs]
    world_size = entry.object("params").field("world_size", _WorldSize, 0)
    return Record(
        FORMAT,
        op,
        names=tuple(inputs),
        args=[{"tensor": name} for name in inputs],
        params={name: _node(value) for name, value in _params(entry, sources, world_size).items()},
        flat=True,
        world_size=world_size,
        tensors=inputs,
        outcome=Outcome(results[0] if len(results) == 1 else {"tuple": results}, outputs) if outputs else None,
    )


def _params(entry: Object, inputs: list[Object], world_size: int) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for key, usual in _USUAL.items():  # what these ask for is the kernel's business, so it is told of them
        values = [source.field(key, type(usual), usual) for source in inputs]
        if any(value != usual for value in values):
            params[key] = values
    for key in ("view_shape", "tile_shape"):
        if (sizes := entry.field(key, list, None)) is not None:
            params[key] = [None if size == "" else size for size in sizes]
    return params | entry.object("params") | ({"world_size": world_size} if world_size else {})


def _node(value: Any) -> Node:
    plain = json.loads(json.dumps(value))  # with dicts in place of objects
    return to_node(ArgumentWalk().keys([plain])[0])


def _tensors(sources: list[Object], side: str, taken: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for position, source in enumerate(sources):
        name = _unused(source.field("name", str, f"{side}{position}"), taken.keys() | tensors.keys())
        with source.blamed("dtype"):
            dtype = dtype_named(source.field("dtype", str))
        if "" in source.field("shape", list):
            raise source.error("shape", f"the shape of {name} is left blank; write its sizes")
        with source.blamed("shape"):
            check_tensor(name, tensor := Tensor(dtype.name, source.field("shape", tuple[int, ...])))
        with source.blamed("data_range"):
            distribution = _distribution(source.object("data_range"), dtype) if side == "input" else None
        tensors[name] = replace(tensor, distribution=distribution)
    return tensors


def _distribution(bounds: Object, dtype: DType) -> Distribution | None:
    low, high = (bounds.field(key, int | float, None) for key in ("min", "max"))
    if fill := _FILLS.get(str(low)):
        if not dtype.inexact:
            raise UsageError(f"{dtype.name} cannot hold {fill}")
        return Constant(fill)
    if low is not None and low == high:
        return Constant(low)
    if dtype.kind == "bool" or (low is None and high is None):
        return None  # booleans drawn from [0, 1) would all be false
    usual = usual_range(dtype.name)
    width = usual.high - usual.low
    if low is None:
        low = usual.low if usual.low < high else high - width
    if high is None:
        high = usual.high if low < usual.high else low + width
    if not low < high < math.inf:
        raise UsageError(f"data_range: there is nothing to draw from min {low} to max {high}")
    return Uniform(low, high) if dtype.inexact else _integers(low, high, dtype)


def _integers(low: float, high: float, dtype: DType) -> Uniform:
    """Only those that the dtype holds, since others would wrap around to outside the range."""
    span = 2 ** (8 * dtype.size)
    least = 0 if dtype.kind == "uint" else -span // 2
    low, high = max(low, least), min(high, least + span)
    if low >= high:
        raise UsageError(f"data_range: {dtype.name} holds none of these numbers")
    return Uniform(low, high)


def usual_range(dtype: str) -> Uniform:
    """Where a case gives none."""
    return Uniform(-1, 1) if DTYPES[dtype].inexact else Uniform(0, 2 if dtype == "bool" else 100)
