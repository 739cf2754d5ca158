"""Changing the floats of a case (one recorded call): widening them to double precision, and nudging them.

A widened case gives a more precise result. A *nudge* is a random change of the float inputs, such as a factor near 1 on
each element, which shows how sensitive the op is.

A case's `record` describes the call, and has a `Tensor` that describes each tensor. The case reads the tensors' values
from its `source`. Tensors that share memory form a *storage group*.
"""

from dataclasses import dataclass
from dataclasses import replace as replace_attributes
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.rounding import round_to
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array, apply_conj_and_neg_flags
from optrace.model.record import JsonNode, Record, Tensor
from optrace.replay.calling import bfloat16
from optrace.replay.calling.placement import with_plain_layout
from optrace.runtime import adapters
from optrace.runtime.build import fill_block
from optrace.runtime.memory import HostBlock, storage_groups
from optrace.store.case import Case, map_tensors

_LARGE_INPUT_ELEMENT_COUNT = 1 << 20


def can_widen(record: Record) -> bool:
    """Return whether any input or output is less precise than double."""
    return any(_wide_dtype(tensor.dtype) != tensor.dtype for _, tensor in record.all_tensors)


def widen(case: Case, nudge: InputNudge | None = None) -> Case:
    """Return the case in double precision. Its inputs have the same values, unless a nudge changes them slightly."""
    if nudge and nudge.kind == "rounded scale":
        case, nudge = with_nudged_inputs(case, nudge), None
    widened = map_tensors(case.record, _widen_tensor)
    record = replace(
        widened,
        tensors=widened.tensors | _widen_shared_storages(case.record),
        args=_widen_dtype_arguments(case.record.args),
        kwargs=_widen_dtype_arguments(case.record.kwargs),
        params=_widen_dtype_arguments(case.record.params),
        state=dict.fromkeys(adapters.supported_frameworks(), _settings_in_double(nudge)),
    )
    return Case(record, case.path, case.id, source=_WidenedValues(case, nudge))


def with_every_step_in_double(widened_case: Case) -> Case:
    """Return a result of `widen`, with a setting that asks the framework to widen each float that the function uses.

    A function needs that if it mixes its inputs with floats that are not widened, such as weights of its own.
    """
    state = {name: settings | {"every_step_in_double": True} for name, settings in widened_case.record.state.items()}
    return replace_attributes(widened_case, record=replace(widened_case.record, state=state))


def is_widened(case: Case) -> bool:
    """Return whether `widen` made this case, or made a case from which this one was derived."""
    # `state` has the settings under which each framework runs the call.
    return any(settings.get("double") for settings in case.record.state.values())


def _settings_in_double(nudge: InputNudge | None) -> dict[str, Any]:
    """Return the settings under which a framework runs a widened case: no autocast, no TF32, and 64 bits in JAX.

    Some nudges leave the inputs alone, and ask the framework to simulate errors in the intermediate values. The `step`
    of such a nudge is the eps of the dtype to simulate, times a small factor on its errors.
    """
    if nudge is None or not nudge.is_simulated:
        return {"double": True}
    dtype = next(name for name in ("bfloat16", "float16", "float32") if DTYPES[name].eps <= nudge.step)
    factor = nudge.step / DTYPES[dtype].eps
    return {"double": True, "rounding": {"kind": nudge.kind, "dtype": dtype, "seed": nudge.seed, "factor": factor}}


def with_nudged_inputs(case: Case, nudge: InputNudge) -> Case:
    """Return the case with the same dtypes and layouts, and with the values of its float inputs changed."""
    return replace_attributes(case, source=_NudgedValues(case, nudge))


@dataclass(frozen=True)
class _NudgedValues:
    """The source of the values of a case whose inputs are nudged, and then rounded to their own dtypes again."""

    original_case: Case
    nudge: InputNudge

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array:
        values = self.original_case.read_input(name)
        dtype = DTYPES[tensor.dtype]
        numbers = bfloat16.as_numbers(values)
        # Floats of 8 bits or fewer are left alone. So are dtypes that NumPy can hold only as a structure with named
        # fields.
        if not dtype.is_float_or_complex or dtype.size < 2 or numbers.dtype.names:
            return values
        with np.errstate(all="ignore"):
            wide = numbers.astype(numpy_dtype(_wide_dtype(tensor.dtype)))
            nudged = round_to(self.nudge.apply(name, wide), dtype)
        nudged = np.where(np.isfinite(nudged), nudged, wide)  # The lowest number in a mask must not overflow.
        return bfloat16.truncate_to_bfloat16(nudged) if dtype.name == "bfloat16" else nudged.astype(values.dtype)


@dataclass(frozen=True)
class _WidenedValues:
    """The source of a widened case's input values. It converts each input only when that is read."""

    narrow_case: Case
    nudge: InputNudge | None

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array:
        with np.errstate(invalid="ignore"):
            values = input_values(self.narrow_case, name).astype(numpy_dtype(tensor.dtype))
            if self.nudge and DTYPES[tensor.dtype].is_float_or_complex:
                return self.nudge.apply(name, values)
            return values


def values_to_build_from(case: Case, name: str) -> Array:
    """Return an input's values, which the caller will copy into new memory.

    A large input of a widened case is returned in its original dtype. The caller's copy converts it to double
    precision, which saves a second array of that size.
    """
    source = case.source
    if isinstance(source, _WidenedValues) and source.nudge is None:
        tensor = case.record.tensors[name]
        # `rows` is set if the case may hold only some of the tensor's rows.
        if tensor.count >= _LARGE_INPUT_ELEMENT_COUNT and tensor.dtype == "float64" and tensor.rows is None:
            return input_values(source.narrow_case, name)
    return case.read_input(name)


def input_values(case: Case, name: str) -> Array:
    """Return the values that a kernel finds in an input.

    A PyTorch view may have a flag that says that its values are the conjugates or the negatives of those in memory.
    Such flags are applied here.
    """
    tensor = case.record.tensors[name]
    group = next(group for group in storage_groups(case.record.tensors) if name in group)
    if tensor.has_values or len(group) == 1:
        return apply_conj_and_neg_flags(case.read_input(name), tensor)
    # The case stores no values for this tensor, so they are generated. Generated tensors that overlap overwrite each
    # other, so their shared memory has to be filled to see which values remain.
    block = HostBlock(group)  # host memory in which the group's tensors lie as they were recorded
    fill_block(block, case.read_input)
    return apply_conj_and_neg_flags(block.read(name), tensor)


def _wide_dtype(name: str) -> str:
    """Return the double-precision dtype for a float or complex dtype. Return any other name unchanged."""
    if name not in DTYPES or not DTYPES[name].is_float_or_complex:
        return name
    return "complex128" if DTYPES[name].kind == "complex" else "float64"


def _widen_tensor(name: str, tensor: Tensor) -> Tensor:
    """Return the description in double precision, row-major, and with a storage of its own."""
    return replace(with_plain_layout(tensor), dtype=_wide_dtype(tensor.dtype))


def _widen_shared_storages(record: Record) -> dict[str, Tensor]:
    """Return the widened inputs that must keep their layouts, because the call writes to a storage that they share."""
    widened = {}
    for group in storage_groups(record.tensors):
        tensors = list(group.values())
        if len(tensors) == 1 or not any(tensor.role in ("inout", "out") for tensor in tensors):
            continue
        size, wide_size = DTYPES[tensors[0].dtype].size, DTYPES[_wide_dtype(tensors[0].dtype)].size
        are_alike = all(tensor.dtype == tensors[0].dtype and _is_plain_view(tensor) for tensor in tensors)
        if are_alike:
            for name, tensor in group.items():
                offset = tensor.offset // size * wide_size
                widened[name] = replace(
                    _widen_tensor(name, tensor), strides=tensor.strides, offset=offset, group=tensor.group
                )
    return widened


def _is_plain_view(tensor: Tensor) -> bool:
    """Return whether the tensor is aligned to whole elements of its storage, and is neither conjugated nor negated."""
    # `stride_unit` is set only if the strides are not whole numbers of elements. `offset` counts bytes.
    is_on_elements = tensor.stride_unit is None and tensor.offset % DTYPES[tensor.dtype].size == 0
    return is_on_elements and not {"conj", "neg"}.intersection(tensor.traits)


def _widen_dtype_arguments(node: JsonNode) -> JsonNode:
    """Return arguments in a case's JSON form with each float dtype, as in `dtype=torch.float16`, made double."""
    if isinstance(node, list):
        return [_widen_dtype_arguments(item) for item in node]
    if not isinstance(node, dict):
        return node
    if str(node.get("type")).endswith((".dtype", ".class")) and isinstance(node.get("value"), str):
        return node | {"value": _wide_dtype(node["value"])}
    return {key: _widen_dtype_arguments(item) for key, item in node.items()}
