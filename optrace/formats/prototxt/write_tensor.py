"""Writing one `input` or `output` block."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from optrace.formats.prototxt import schema, syntax
from optrace.formats.prototxt.data import split_int31, write_values
from optrace.formats.prototxt.schema import Remarks
from optrace.model.distributions import Constant, Distribution, Gaussian, Minstd, Uniform
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array, pack, resolve_conj_neg, stored_count
from optrace.model.errors import Unsupported
from optrace.model.record import Tensor
from optrace.runtime.generate import default_distribution, has_guessed_values
from optrace.store import values
from optrace.store.case import Case
from optrace.store.files import digest

_FIRST_SEED = 233
_MAX_GAP_BYTES = 64 << 20


@dataclass
class TensorWriter:
    case: Case
    remarks: Remarks
    encoding: values.Encoding
    note: Callable[[str], None]
    files: values.ValueFiles = field(default_factory=dict)
    _seed: int = _FIRST_SEED

    def lines(self, name: str, tensor: Tensor, is_input: bool) -> list[str]:
        if tensor.unsupported:
            raise Unsupported(f"{name} is {tensor.unsupported}")
        written = self._expressible(name, tensor, is_input)
        lines = [f"id: {syntax.quoted(self._id(name))}", *self._descriptor(name, written)]
        if tensor.has_values and tensor.count:
            array = resolve_conj_neg(self.case.read_tensor(name, tensor), tensor)
            flat = pack(array, written, "span" if is_input and written.strides else "rows")
            lines += self._values(name, flat.view(numpy_dtype(tensor.dtype)), tensor.dtype)
        if distribution := tensor.distribution or (is_input and self._assumed(name, tensor)):
            lines += syntax.block("random_data", list(_random_data(self._drawable(name, distribution, tensor))))
        return lines

    def _id(self, name: str) -> str:
        given = self.remarks.ids.get(name, name)
        if schema.ABSENT in given:
            self.note(f"{given} is renamed, since {schema.ABSENT} in an id means an absent tensor")
        return given.replace(schema.ABSENT, schema.ABSENT.lower())

    def _expressible(self, name: str, tensor: Tensor, is_input: bool) -> Tensor:
        if traits := [trait for trait in tensor.traits if trait != "host"]:
            self.note(f"{name} keeps its values, but is no longer marked {', '.join(traits)}")
        if rows := self.remarks.zero_rows.get(name):
            self.note(f"{name} listed no values for its last {rows} rows, which are written as zeros")
        if tensor.offset % 16:
            self.note(f"{name} starts off a 16-byte boundary, and will be aligned")
        if tensor.role == "scratch" and is_input:
            self.note(f"{name} is scratch space, and is written as an ordinary input")
        gaps = stored_count(tensor, "span") * tensor.itemsize - tensor.nbytes
        if tensor.stride_unit or min(tensor.strides or (0,)) < 0:
            self.note(f"{name} is made contiguous: the format has no negative or fractional strides")
        elif is_input and tensor.has_values and gaps > max(_MAX_GAP_BYTES, 16 * tensor.nbytes):
            self.note(f"{name} is made contiguous: its strides would need {gaps:,} bytes of gaps written out")
        else:
            return tensor
        return replace(tensor, strides=None, stride_unit=None)

    def _descriptor(self, name: str, tensor: Tensor) -> Iterator[str]:
        sizes = [f"dims: {size}" for size in tensor.shape] + [f"dim_stride: {step}" for step in tensor.strides or ()]
        yield from syntax.block("shape", sizes)
        yield f"layout: LAYOUT_{tensor.layout}"
        held = {"dtype": tensor.dtype, "onchip_dtype": tensor.onchip_dtype}
        dtypes = {key: _dtype_name(name, dtype) for key, dtype in held.items() if dtype}
        for key, original in self.remarks.dtypes.get(name, {}).items():
            if key == "mlu_dtype" or (key in held and schema.RAW_DTYPES.get(original) == held[key]):
                dtypes[key] = schema.dtype(original)
        yield from (f"{key}: DTYPE_{dtype}" for key, dtype in dtypes.items())
        if fixed := tensor.quantisation:
            yield from (f"position: {fixed.position}", f"scale: {fixed.scale!r}", f"offset: {fixed.offset}")
        is_beside_device = tensor.device == "cpu" and any(t.device != "cpu" for t in self.case.record.tensors.values())
        if "host" in tensor.traits or is_beside_device:
            yield "pointer_mode: POINTER_MODE_HOST"
            yield from () if tensor.shape else ["is_cpu_scalar: 1"]

    def _values(self, name: str, flat: Array, dtype: str) -> list[str]:
        limit = values.SMALL_BYTES if self.encoding == "auto" else values.LARGEST_INLINE_BYTES
        if self.encoding != "file" and flat.nbytes <= limit:
            return list(write_values(flat, dtype, readable=self.encoding != "hex"))
        if self.encoding in ("numbers", "hex"):
            self.note(f"{name} is too large for text, and goes to a file")
        data = (np.concatenate(split_int31(flat)[::-1]) if dtype == "int31" else flat).view(np.uint8)
        self.files[path := f"data/{digest(data)}.bin"] = data.data
        return [f'path: "{path}"']

    def _assumed(self, name: str, tensor: Tensor) -> Distribution | None:
        """The range that replay would draw from. Made-up indices get none, so that they are still seen as guesses."""
        if tensor.has_values or not tensor.count:
            return None
        if has_guessed_values(tensor):
            self.note(f"{name} needs real values, and has neither values nor a range")
            return None
        return default_distribution(self.case.record, tensor)

    def _drawable(self, name: str, distribution: Distribution, tensor: Tensor) -> Minstd | Gaussian:
        """The nearest that `random_data` has."""
        seed, self._seed = self._seed, self._seed + 1  # with one seed for all, two inputs would come out equal
        is_float = DTYPES[tensor.dtype].inexact
        match distribution:
            case Minstd():
                return distribution
            case Gaussian(seed=int(own)) if abs(own) < 2**31:
                return distribution
            case Constant(value):
                if not is_float and abs(float(value)) > 2**24:
                    self.note(f"the constant in {name} is rounded to float32")
                return Minstd(value, value, seed)
            case Uniform(step=step) if step:
                self.note(f"{name} is drawn from its whole range, not in steps of {step}")
        if not tensor.has_values:
            self.note("inputs without values are written as random_data, which draws other values")
        if isinstance(distribution, Gaussian):
            return replace(distribution, seed=seed)
        low, high = (bound if is_float else math.ceil(bound) for bound in (distribution.low, distribution.high))
        return Minstd(low, high, seed, floor=not is_float)


def _random_data(drawn: Minstd | Gaussian) -> Iterator[str]:
    yield f"seed: {drawn.seed}"
    if isinstance(drawn, Gaussian):
        yield from ("distribution: GAUSSIAN", f"mu_double: {drawn.mean}", f"sigma_double: {drawn.std}")
    else:
        yield from ("distribution: UNIFORM", f"lower_bound_double: {drawn.low}", f"upper_bound_double: {drawn.high}")
        yield from ["convert_dtype: true"] * drawn.floor


def _dtype_name(name: str, dtype: str) -> str:
    if dtype not in schema.DTYPE_NAMES:
        raise Unsupported(f"{name} is {dtype}, which the format does not have")
    return schema.DTYPE_NAMES[dtype]
