"""Reading one `input` or `output` block of a prototxt as a tensor.

A *prototxt* is a test case of Cambricon's mlu-ops library, in protobuf's text format. A *block* is a name and its
fields in braces. *Remarks* are facts in the file that a `Tensor` has no field for. They are kept so that they can be
written back if the case is exported. The dtype int31 is stored as two int16 halves, a high and a low one.

A `Tensor` is only a description. Its `StoredValues` have its elements as hex text, or name the file that has them.
"""

import math
import os
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from optrace.formats.prototxt import schema
from optrace.formats.prototxt.literals import parse_boolean, parse_float, parse_integer, parse_string
from optrace.formats.prototxt.random_data import read_distribution
from optrace.formats.prototxt.schema import Remarks
from optrace.formats.prototxt.syntax import TextBlock
from optrace.formats.prototxt.value_fields import join_int31, read_scalars, scalar_type
from optrace.model.descriptor import Quantisation
from optrace.model.dtypes import numpy_dtype
from optrace.model.elements import Array, count_stored_elements
from optrace.model.errors import UsageError
from optrace.model.layouts import layout_named
from optrace.model.record import ElementOrder, StoredValues, Tensor
from optrace.store import values
from optrace.store.case_file import check_tensor


def read_tensor(block: TextBlock, name: str, case_path: Path, remarks: Remarks) -> Tensor:
    """Return the tensor in a block, with its values or with the distribution from which random values are drawn.

    The tensor's remarks are added to `remarks`, under `name`.
    """
    block.reject_unknown_fields(schema.TENSOR_FIELDS)
    block.require_fields("shape", "dtype")
    if dtypes := _dtypes_for_remarks(block):
        remarks.dtypes[name] = dtypes
    try:
        tensor = _read_description(block)
        check_tensor(name, tensor)  # This refuses a tensor that is too large for any machine.
    except UsageError as error:
        raise block.error(error, "shape") from error
    stored = _read_values(block, tensor, name, case_path, remarks)
    needs_random_values = block.name == "input" and stored is None and tensor.count > 0
    return replace(tensor, values=stored, distribution=read_distribution(block, tensor.dtype, needs_random_values))


def _dtypes_for_remarks(block: TextBlock) -> dict[str, str]:
    """Return the block's dtype fields that a `Tensor` cannot hold, by the field's name.

    One is `mlu_dtype`, the dtype to which Cambricon's test tool converts the tensor for its MLU chips. The others are
    the fields whose dtype is in `RAW_DTYPES`, the dtypes that no framework has.
    """
    dtypes = {}
    for field in ("dtype", "onchip_dtype", "mlu_dtype"):
        dtype = block.value(field, schema.parse_dtype, "")
        if dtype and (field == "mlu_dtype" or dtype in schema.RAW_DTYPES):
            dtypes[field] = dtype
    return dtypes


def _read_description(block: TextBlock) -> Tensor:
    """Return the tensor without its values."""
    shape = block.child("shape")
    shape.reject_unknown_fields(("dims", "dim_stride"))
    dtype = schema.optrace_dtype(block.value("dtype", schema.parse_dtype, ""))
    if dtype is None:
        raise block.error(f"{block.name} has no valid dtype", "dtype")
    quantisation = _read_quantisation(block)
    is_on_host = _is_on_host(block)
    return Tensor(
        dtype,
        shape=tuple(shape.values("dims", _parse_size)),
        strides=tuple(shape.values("dim_stride", _parse_size)) or None,
        layout=layout_named(block.value("layout", schema.parse_layout, "ARRAY")),
        # This is the dtype in which the kernel computes, if that differs from the dtype in memory.
        onchip_dtype=schema.optrace_dtype(block.value("onchip_dtype", schema.parse_dtype, "UNSET")),
        quantisation=quantisation,
        traits=("host",) if is_on_host else (),  # The flag "host" keeps a tensor in the CPU's memory.
    )


def _read_quantisation(block: TextBlock) -> Quantisation | None:
    quantisation = Quantisation(
        position=block.value("position", parse_integer, 0),
        scale=block.value("scale", _parse_finite_float, 1.0),
        offset=block.value("offset", parse_integer, 0),
    )
    has_only_defaults = quantisation == Quantisation()
    return None if has_only_defaults else quantisation


def _is_on_host(block: TextBlock) -> bool:
    if block.value("is_cpu_scalar", parse_boolean, False):
        return True
    return block.value("pointer_mode", schema.parse_pointer_mode, "DEVICE") == "HOST"


def _parse_size(literal: str) -> int:
    size = parse_integer(literal)
    if size < 0:
        raise UsageError(f"{size} is negative")
    return size


def _parse_finite_float(literal: str) -> float:
    number = parse_float(literal)
    if not math.isfinite(number):
        raise UsageError(f"{literal} is not finite")
    return number


def _read_values(block: TextBlock, tensor: Tensor, name: str, case_path: Path, remarks: Remarks) -> StoredValues | None:
    """Return the values that the block lists, or else those of the file that it names, or else None."""
    order = _stored_order(block, tensor)
    count = count_stored_elements(tensor, order)
    value_fields = [field for field in schema.VALUE_FIELDS if field in block]
    if value_fields:
        elements = _read_listed_elements(block, value_fields[0], tensor, count)
        missing_count = count - elements.size
        if missing_count:
            remarks.zero_rows[name] = missing_count * tensor.shape[0] // count
            elements = np.pad(elements, (0, missing_count))
        return StoredValues(hex=elements.view(np.uint8).data.hex(), order=order)
    if "path" not in block:
        return None
    file = _value_file_name(block, case_path.parent)
    if tensor.dtype != "int31":
        return StoredValues(file=file, order=order)
    # A file of int31 has all the low halves and then all the high ones, so it cannot be used as it is.
    halves = Tensor(dtype="int16", shape=(2, count), values=StoredValues(file=file))
    lows, highs = values.decode(halves, name, case_path)
    return StoredValues(hex=join_int31(highs, lows).tobytes().hex(), order=order)


def _stored_order(block: TextBlock, tensor: Tensor) -> ElementOrder:
    """Return the order in which the block lists its values.

    A tensor without strides is listed as it lies in memory ("memory"). A strided input is too, with the unused memory
    between its elements ("span"). A strided output lists only its elements, in row-major order ("rows").
    """
    if tensor.strides is None:
        return "memory"
    return "span" if block.name == "input" else "rows"


def _value_file_name(block: TextBlock, folder: Path) -> str:
    """Return the block's `path`, with `.zst` added if only the compressed file exists."""
    file = block.value("path", parse_string, "")
    if not os.path.exists(folder / file) and os.path.exists(folder / f"{file}.zst"):
        return f"{file}.zst"
    return file


def _read_listed_elements(block: TextBlock, field: str, tensor: Tensor, element_count: int) -> Array:
    """Return the elements in a field such as `value_f`, as a flat array.

    There must be `element_count` of them, except that an input may lack its last rows.
    """
    # A scalar is one listed number. A complex element is two scalars, and so is an int31.
    scalars = read_scalars(block, field, tensor.dtype)
    scalars_per_element = 1 if scalar_type(tensor.dtype) == tensor.dtype else 2
    needed_count = element_count * scalars_per_element
    is_acceptably_short = block.name == "input" and _lacks_only_last_rows(tensor, scalars.size, needed_count)
    if scalars.size != needed_count and not is_acceptably_short:
        raise block.error(f"{tensor} needs {needed_count} of {field}, not {scalars.size}", field)
    if tensor.dtype == "int31":
        highs, lows = scalars.reshape(2, -1)
        return join_int31(highs, lows)
    return scalars.view(numpy_dtype(tensor.dtype))


def _lacks_only_last_rows(tensor: Tensor, listed_count: int, needed_count: int) -> bool:
    """Return whether the listed values are whole rows of a contiguous tensor: more than half of its rows, but not all.

    An op that is told how many rows are in use never reads the rest, so a case may leave those out.
    """
    if len(tensor.shape) < 2 or tensor.strides is not None or not needed_count / 2 < listed_count < needed_count:
        return False
    count_per_row = needed_count // tensor.shape[0]
    return listed_count % count_per_row == 0
