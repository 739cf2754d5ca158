"""Reading one `input` or `output` block."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from optrace.formats.prototxt import schema, syntax
from optrace.formats.prototxt.data import join_int31, read_values, scalar_type
from optrace.formats.prototxt.schema import Remarks
from optrace.formats.prototxt.syntax import Message
from optrace.model.descriptor import Quantisation
from optrace.model.distributions import Distribution, Gaussian, Minstd
from optrace.model.dtypes import numpy_dtype
from optrace.model.elements import Array, stored_count
from optrace.model.errors import UsageError
from optrace.model.layouts import layout_named
from optrace.model.record import Order, Tensor, Values
from optrace.store import values
from optrace.store.case_file import check_tensor

_DEFAULT_SEED = 23


def read_tensor(block: Message, name: str, path: Path, remarks: Remarks) -> Tensor:
    block.allow(schema.TENSOR_FIELDS)
    block.require("shape", "dtype")
    if dtypes := _unusual_dtypes(block):
        remarks.dtypes[name] = dtypes
    try:
        tensor = _describe(block)
        check_tensor(name, tensor)
    except UsageError as error:
        raise block.error(error, "shape") from error
    stored = _stored(block, tensor, name, path, remarks)
    is_drawn = block.name == "input" and stored is None and tensor.count > 0
    return replace(tensor, values=stored, distribution=_distribution(block, tensor.dtype, is_drawn))


def _unusual_dtypes(block: Message) -> dict[str, str]:
    """The dtype fields that a descriptor has no place or no name for."""
    named = {field: block.one(field, schema.dtype, "") for field in ("dtype", "onchip_dtype", "mlu_dtype")}
    return {
        field: name for field, name in named.items() if name in schema.RAW_DTYPES or (name and field == "mlu_dtype")
    }


def _describe(block: Message) -> Tensor:
    shape = block.block("shape")
    shape.allow(("dims", "dim_stride"))
    dtype = schema.held_as(block.one("dtype", schema.dtype, ""))
    if dtype is None:
        raise block.error(f"{block.name} has no valid dtype", "dtype")
    quantisation = Quantisation(
        block.one("position", syntax.integer, 0),
        block.one("scale", _finite, 1.0),
        block.one("offset", syntax.integer, 0),
    )
    is_host = block.one("is_cpu_scalar", syntax.boolean, False) or block.one("pointer_mode", schema.pointer_mode, "")
    return Tensor(
        dtype,
        tuple(shape.all("dims", _size)),
        tuple(shape.all("dim_stride", _size)) or None,
        layout=layout_named(block.one("layout", schema.layout, "ARRAY")),
        onchip_dtype=schema.held_as(block.one("onchip_dtype", schema.dtype, "UNSET")),
        quantisation=None if quantisation == Quantisation() else quantisation,
        traits=("host",) if is_host in (True, "HOST") else (),
    )


def _size(word: str) -> int:
    if (size := syntax.integer(word)) < 0:
        raise UsageError(f"{size} is negative")
    return size


def _finite(word: str) -> float:
    if not math.isfinite(number := syntax.real(word)):
        raise UsageError(f"{word} is not finite")
    return number


def _stored(block: Message, tensor: Tensor, name: str, path: Path, remarks: Remarks) -> Values | None:
    """An input lists all the memory that it spans, and an output its elements, row by row."""
    order: Order = "memory" if tensor.strides is None else "span" if block.name == "input" else "rows"
    count = stored_count(tensor, order)
    if field := next((field for field in schema.VALUE_FIELDS if field in block), None):
        listed = _listed(block, field, tensor, count)
        if missing := count - listed.size:
            remarks.zero_rows[name] = missing * tensor.shape[0] // count
            listed = np.pad(listed, (0, missing))
        return Values(hex=listed.view(np.uint8).data.hex(), order=order)
    if "path" not in block:
        return None
    file = block.one("path", syntax.string, "")
    if not os.path.exists(path.parent / file) and os.path.exists(path.parent / f"{file}.zst"):
        file += ".zst"
    if tensor.dtype != "int31":
        return Values(file=file, order=order)
    lows, highs = values.decode(Tensor("int16", (2, count), values=Values(file=file)), name, path)
    return Values(hex=join_int31(highs, lows).tobytes().hex(), order=order)


def _listed(block: Message, field: str, tensor: Tensor, count: int) -> Array:
    listed = read_values(block, field, tensor.dtype)
    needed = count * (1 if scalar_type(tensor.dtype) == tensor.dtype else 2)
    if listed.size != needed and not (block.name == "input" and _lacks_last_rows(tensor, listed.size, needed)):
        raise block.error(f"{tensor} needs {needed} of {field}, not {listed.size}", field)
    return join_int31(*listed.reshape(2, -1)) if tensor.dtype == "int31" else listed.view(numpy_dtype(tensor.dtype))


def _lacks_last_rows(tensor: Tensor, listed: int, needed: int) -> bool:
    """An op that is told how many rows are in use never reads the rest, and a case may leave those out."""
    is_table = len(tensor.shape) > 1 and tensor.strides is None
    return is_table and needed / 2 < listed < needed and listed % (needed // tensor.shape[0]) == 0


def _distribution(tensor: Message, dtype: str, is_drawn: bool) -> Distribution | None:
    """Beside values, and on an output, `random_data` only tells where they came from."""
    if "random_data" not in tensor:
        return None
    block = tensor.block("random_data")
    block.allow(schema.RANDOM_FIELDS)
    kind = block.one("distribution", schema.distribution, "UNIFORM")
    seed = block.one("seed", syntax.integer, _DEFAULT_SEED)
    if kind == "UNIFORM":
        low, high = _number(block, "lower_bound", -1.0, dtype), _number(block, "upper_bound", 1.0, dtype)
        return Minstd(low, high, seed, floor=block.one("convert_dtype", syntax.boolean, False))
    mean, std = _number(block, "mu", 0.0, dtype), _number(block, "sigma", 1.0, dtype)
    if kind == "GAUSSIAN" and isinstance(mean, float) and isinstance(std, float):
        return Gaussian(mean, std, seed)
    if is_drawn:
        raise block.error(f"cannot draw this {kind}; use UNIFORM, or a finite GAUSSIAN", "distribution")
    return None


def _number(block: Message, field: str, default: float, dtype: str) -> Any:
    """The field's `_double` twin wins. The field itself is a float32, which only a wider dtype would notice."""
    number = block.one(field, syntax.real, default)
    if scalar_type(dtype) == "float64":
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    number = block.one(f"{field}_double", syntax.real, number)
    return number if math.isfinite(number) else str(number)
