"""Reading a suite: a JSON file of many cases, as the kernel framework PyPTO writes it.

Each *entry* of its `test_cases` list is one case, which is one call of an op. An entry has no values. It gives shapes,
dtypes, and the ranges from which random values are drawn. A *spec* is the object in an entry that describes one tensor.
`world_size` is the number of processes that make a distributed call, and is 0 for an ordinary call.

A `LocatedObject` is a JSON object whose errors name their line. `field(key, type, default)` reads one of its values,
and `child` and `children` read the objects in it.
"""

import json
import math
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from optrace.formats.flat_outcome import flat_outcome
from optrace.formats.located_json import LocatedDocument, LocatedObject
from optrace.formats.suite_keys import check_entry_keys, check_top_level_keys
from optrace.model.distributions import Constant, Distribution, Uniform
from optrace.model.dtypes import DTYPES, DType, dtype_named
from optrace.model.errors import CaseError, UsageError
from optrace.model.record import MAX_WORLD_SIZE, OLDEST_FORMAT_VERSION, JsonNode, Record, Tensor
from optrace.runtime.flatten import ArgumentScanner
from optrace.runtime.key_to_json import to_node
from optrace.store.case import Case
from optrace.store.case_file import check_tensor

_WorldSize = Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)]
# This maps each name to itself, so that a lookup turns any string into one of the three literal types.
_NON_FINITE: dict[str, Literal["nan", "inf", "-inf"]] = {"nan": "nan", "inf": "inf", "-inf": "-inf"}
# PyPTO's options for an input, with their defaults. optrace does not act on them, and only passes them to the kernel.
_INPUT_OPTION_DEFAULTS = {"format": "ND", "tensor_format": "ND", "need_trans": False}


def read_suite(text: bytes, path: Path) -> list[Case | CaseError] | None:
    """Return a suite's cases, with an error in place of each that cannot be read. None if the file is not a suite."""
    if b'"test_cases"' not in text:
        return None
    root = LocatedDocument(text, path).root
    if not isinstance(root, LocatedObject) or "test_cases" not in root:
        return None
    check_top_level_keys(root)
    if not root["test_cases"]:
        raise root.error_at("test_cases", "the suite is empty: it has no cases")
    return list(_read_entries(root.children("test_cases"), path))


def _read_entries(entries: list[LocatedObject], path: Path) -> Iterator[Case | CaseError]:
    used_ids: set[str] = set()
    for position, entry in enumerate(entries):
        try:
            index = entry.field("case_index", int, position)
            name = entry.field("case_name", str | int, "case")
            case_id = _unused_name(f"{index}_{name}", used_ids)
            used_ids.add(case_id)
            # With no key, an error names the line at which the entry starts.
            with entry.locate_errors(key=None):
                _check_encodable(entry)
                check_entry_keys(entry)
                case = Case(record=_read_record(entry), path=path, id=case_id, in_suite=True)
        except CaseError as error:
            yield error
        else:
            yield case


def _check_encodable(entry: LocatedObject) -> None:
    """Raise `UnicodeError` if a string has half of a surrogate pair. JSON allows that, but file names do not."""
    json.dumps(entry, ensure_ascii=False).encode()


def _unused_name(name: str, used: Container[str]) -> str:
    """Return the first of `name`, `name-2`, `name-3` and so on that is not used."""
    candidate = name
    number = 1
    while candidate in used:
        number += 1
        candidate = f"{name}-{number}"
    return candidate


def _read_record(entry: LocatedObject) -> Record:
    """Return the call that an entry describes, as a `Record`: the content of a case in optrace's own file format."""
    op = entry.field("operation", str).strip()
    input_specs = entry.children("input_tensors")
    inputs = _read_tensors(input_specs, "input", used_names=set())
    outputs = _read_tensors(entry.children("output_tensors", required=False), "output", used_names=set(inputs))
    world_size = entry.child("params").field("world_size", _WorldSize, default=0)
    params = _read_params(entry, input_specs, world_size)
    return Record(
        format=OLDEST_FORMAT_VERSION,  # A suite needs nothing that later versions of optrace's file format added.
        op=op,
        names=tuple(inputs),  # the names of the positional arguments
        args=[{"tensor": name} for name in inputs],  # Each argument refers to one of `tensors` by its name.
        params={name: _to_stored_form(value) for name, value in params.items()},
        flat=True,  # The call is known only as lists of inputs, outputs and params, and not as a Python call.
        world_size=world_size,
        tensors=inputs,
        outcome=flat_outcome(outputs),  # This says that the call returns these tensors.
    )


def _read_params(entry: LocatedObject, input_specs: list[LocatedObject], world_size: int) -> dict[str, Any]:
    """Return the values that a kernel may take as keyword arguments: the entry's `params`, and PyPTO's options."""
    params: dict[str, Any] = {}
    for option, default in _INPUT_OPTION_DEFAULTS.items():
        value_per_input = [spec.field(option, type(default), default) for spec in input_specs]
        if any(value != default for value in value_per_input):
            params[option] = value_per_input
    for option in ("view_shape", "tile_shape"):
        sizes = entry.field(option, list, None)
        if sizes is not None:
            params[option] = [None if size == "" else size for size in sizes]
    params |= entry.child("params")
    if world_size:
        params["world_size"] = world_size  # as a number, even if the file has it in quotes
    return params


def _to_stored_form(value: Any) -> JsonNode:
    """Return a value from the suite in the form in which a case stores arguments, such as `{"dict": {...}}`."""
    with_plain_dicts = json.loads(json.dumps(value))
    # The arguments of recorded calls take the same two steps: `scan` makes them hashable, and `to_node` makes JSON.
    [hashable_form] = ArgumentScanner().scan([with_plain_dicts])
    return to_node(hashable_form)


def _read_tensors(
    specs: list[LocatedObject], kind: Literal["input", "output"], used_names: set[str]
) -> dict[str, Tensor]:
    """Return the tensors that `specs` describe, under names that differ from each other and from `used_names`."""
    tensors: dict[str, Tensor] = {}
    for position, spec in enumerate(specs):
        name = _unused_name(spec.field("name", str, f"{kind}{position}"), used_names | tensors.keys())
        tensor = _read_dtype_and_shape(spec, name)
        if kind == "input":
            with spec.locate_errors("data_range"):
                distribution = _read_distribution(spec.child("data_range"), DTYPES[tensor.dtype])
            tensor = replace(tensor, distribution=distribution)
        tensors[name] = tensor
    return tensors


def _read_dtype_and_shape(spec: LocatedObject, name: str) -> Tensor:
    with spec.locate_errors("dtype"):
        dtype = dtype_named(spec.field("dtype", str))
    if "" in spec.field("shape", list):
        raise spec.error_at("shape", f"the shape of {name} is left blank; write its sizes")
    with spec.locate_errors("shape"):
        tensor = Tensor(dtype.name, spec.field("shape", tuple[int, ...]))
        check_tensor(name, tensor)  # This refuses a tensor that is too large for any machine.
    return tensor


def _read_distribution(data_range: LocatedObject, dtype: DType) -> Distribution | None:
    """Return the distribution of an input's random values, or None if the default distribution is to be used."""
    low = data_range.field("min", int | float, None)
    high = data_range.field("max", int | float, None)
    if non_finite := _NON_FINITE.get(str(low)):
        if not dtype.is_float_or_complex:
            raise UsageError(f"{dtype.name} cannot hold {non_finite}")
        return Constant(non_finite)
    if low is None and high is None:
        return None
    if low == high:
        return _constant(low, dtype)
    if dtype.kind == "bool":
        return None  # A range excludes its upper bound, so booleans drawn from 0 to 1 would all be false.
    low, high = _fill_missing_bound(low, high, default_range(dtype.name))
    if not low < high < math.inf:
        raise UsageError(f"data_range: there is nothing to draw from min {low} to max {high}")
    return Uniform(low, high) if dtype.is_float_or_complex else _integer_range(low, high, dtype)


def _fill_missing_bound(low: Any, high: Any, default: Uniform) -> tuple[float, float]:
    """Return `(low, high)`, where a bound that is None is taken from the `default` range.

    If the range would then be empty, the missing bound is chosen so that the range is as wide as the default one.
    """
    width = default.high - default.low
    if low is None:
        low = default.low if default.low < high else high - width
    if high is None:
        high = default.high if low < default.high else low + width
    return low, high


def _constant(value: float, dtype: DType) -> Constant:
    """Return the distribution that always gives `value`. Raises `UsageError` if an integer dtype cannot hold it."""
    if dtype.kind in ("int", "uint"):
        smallest, end = _integer_limits(dtype)
        if not smallest <= value < end or value != int(value):
            raise UsageError(f"data_range: {dtype.name} cannot hold {value}")
    return Constant(value)


def _integer_range(low: float, high: float, dtype: DType) -> Uniform:
    """Return the part of a range that fits in an integer dtype. The other numbers would overflow."""
    smallest, end = _integer_limits(dtype)
    low, high = max(low, smallest), min(high, end)
    if math.ceil(low) >= high:
        raise UsageError(f"data_range: {dtype.name} holds none of these numbers")
    return Uniform(low, high)


def _integer_limits(dtype: DType) -> tuple[int, int]:
    """Return an integer dtype's smallest number, and the number after its largest."""
    bit_count = 31 if dtype.name == "int31" else dtype.bits  # int31 is stored as an int32, so its `bits` is 32.
    if dtype.kind == "uint":
        return 0, 2**bit_count
    return -(2 ** (bit_count - 1)), 2 ** (bit_count - 1)


def default_range(dtype: str) -> Uniform:
    """Return the range that an input of this dtype is drawn from if its case gives none."""
    if DTYPES[dtype].is_float_or_complex:
        return Uniform(-1, 1)
    if dtype == "bool":
        return Uniform(0, 2)
    return _integer_range(0, 100, DTYPES[dtype])
