"""Writing the *body* of one `input` or `output` block of a prototxt: the lines between the block's braces.

A *prototxt* is a test case of Cambricon's mlu-ops library. A *note* tells the user of something in the tensor that this
format cannot express. If the case was read from a prototxt, its *remarks* are the facts in that file which optrace did
not act on. They are written back.

A `Tensor` is only a description. Its `traits` are flags, such as "host" for a tensor that must stay in the CPU's
memory. Its `distribution` says how to draw random values if no values are stored. A *value file* lies beside the
prototxt, and has the raw bytes of one tensor.
"""

import math
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from optrace.formats.prototxt import schema
from optrace.formats.prototxt.literals import quote
from optrace.formats.prototxt.official import check_fits_int32
from optrace.formats.prototxt.random_data import random_data_lines
from optrace.formats.prototxt.schema import Remarks
from optrace.formats.prototxt.syntax import block_lines
from optrace.formats.prototxt.value_fields import split_int31, value_lines
from optrace.model.distributions import Constant, Distribution, Gaussian, MluOpsUniform, Uniform
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array, apply_conj_and_neg_flags, count_stored_elements, pack_elements
from optrace.model.errors import Unsupported
from optrace.model.record import Tensor
from optrace.runtime.generate import default_distribution, has_guessed_values
from optrace.store import values
from optrace.store.case import Case
from optrace.store.files import digest

# The body that stands for an optional tensor which was not given.
ABSENT_TENSOR_BODY = [
    f"id: {quote(schema.ABSENT_MARK)}",
    *block_lines("shape", ["dims: 0"]),
    "layout: LAYOUT_ARRAY",
    "dtype: DTYPE_FLOAT",
]

_FIRST_SEED = 233  # for the first tensor with random values. Each later tensor gets the next number.
# The block of a strided input also lists the gaps: the unused memory between its elements. The input is made contiguous
# if the gaps are larger than both of these limits.
_MAX_GAP_BYTES = 64 << 20
_MAX_GAP_FACTOR = 16  # times the bytes of the elements


class TensorBlockWriter:
    """Makes the bodies of one case's tensor blocks. `value_files` collects the files that those bodies refer to."""

    def __init__(
        self, case: Case, remarks: Remarks, encoding: values.Encoding, add_note: Callable[[str], None]
    ) -> None:
        self._case = case
        self._remarks = remarks
        # This says whether values are written as numbers, as hex or in files. With "auto", their size decides.
        self._encoding = encoding
        self._add_note = add_note
        self._next_seed = _FIRST_SEED
        self.value_files: values.ValueFiles = {}

    def body(self, name: str, tensor: Tensor, *, is_input: bool) -> list[str]:
        """Return the lines inside a tensor's block. Raises `Unsupported` if the format cannot describe the tensor."""
        if tensor.unsupported:  # This is the reason why optrace cannot build such a tensor.
            raise Unsupported(f"{name} is {tensor.unsupported}")
        self._note_lost_properties(name, tensor, is_input)
        as_written = self._with_writable_strides(name, tensor, is_input)
        lines = [self._id_line(name), *self._description_lines(name, as_written)]
        if tensor.has_values and tensor.count:
            # PyTorch can flag a tensor as conjugated or negated. A prototxt cannot, so the values are changed instead.
            array = apply_conj_and_neg_flags(self._case.read_tensor(name, tensor), tensor)
            # A strided input lists all the memory that it spans. Any other tensor lists its elements, row by row.
            packed = pack_elements(array, as_written, order="span" if is_input and as_written.strides else "rows")
            lines += self._value_lines(name, packed.view(numpy_dtype(tensor.dtype)), tensor.dtype)
        distribution = tensor.distribution
        if distribution is None and is_input:
            distribution = self._distribution_for_missing_values(name, tensor)
        if distribution is not None:
            lines += random_data_lines(self._nearest_writable_distribution(name, distribution, tensor))
        return lines

    def _note_lost_properties(self, name: str, tensor: Tensor, is_input: bool) -> None:
        if traits := [trait for trait in tensor.traits if trait != "host"]:
            self._add_note(f"{name} keeps its values, but is no longer marked {', '.join(traits)}")
        if rows := self._remarks.zero_rows.get(name):
            self._add_note(f"{name} listed no values for its last {rows} rows, which are written as zeros")
        if tensor.offset % 16:
            self._add_note(f"{name} starts off a 16-byte boundary, and will be aligned")
        if tensor.role == "scratch" and is_input:
            self._add_note(f"{name} is scratch space, and is written as an ordinary input")

    def _with_writable_strides(self, name: str, tensor: Tensor, is_input: bool) -> Tensor:
        """Return the tensor as it is if its strides can be written, or else made contiguous."""
        # The "span" is all memory from the lowest element to the highest.
        gap_bytes = count_stored_elements(tensor, order="span") * tensor.itemsize - tensor.nbytes
        has_negative_stride = any(stride < 0 for stride in tensor.strides or ())
        # `stride_unit` is set only if the strides are not whole numbers of elements.
        if tensor.stride_unit or has_negative_stride:
            reason = "the format has no negative or fractional strides"
        elif is_input and tensor.has_values and gap_bytes > max(_MAX_GAP_BYTES, _MAX_GAP_FACTOR * tensor.nbytes):
            reason = f"its strides would need {gap_bytes:,} bytes of gaps written out"
        else:
            return tensor
        self._add_note(f"{name} is made contiguous: {reason}")
        return replace(tensor, strides=None, stride_unit=None)

    def _id_line(self, name: str) -> str:
        tensor_id = self._remarks.ids.get(name, name)
        if schema.ABSENT_MARK in tensor_id:
            self._add_note(f"{tensor_id} is renamed, since {schema.ABSENT_MARK} in an id means an absent tensor")
            tensor_id = tensor_id.replace(schema.ABSENT_MARK, schema.ABSENT_MARK.lower())
        return f"id: {quote(tensor_id)}"

    def _description_lines(self, name: str, tensor: Tensor) -> list[str]:
        """Return the lines for everything about a tensor but its id and its values."""
        for number in (*tensor.shape, *(tensor.strides or ())):
            check_fits_int32(number, f"the shape or the strides of {name}")
        shape_body = [f"dims: {size}" for size in tensor.shape]
        shape_body += [f"dim_stride: {stride}" for stride in tensor.strides or ()]
        lines = block_lines("shape", shape_body)
        lines.append(f"layout: LAYOUT_{tensor.layout}")
        lines += self._dtype_lines(name, tensor)
        if quantisation := tensor.quantisation:
            for number in (quantisation.position, quantisation.offset):
                check_fits_int32(number, f"the quantisation of {name}")
            lines.append(f"position: {quantisation.position}")
            lines.append(f"scale: {quantisation.scale!r}")
            lines.append(f"offset: {quantisation.offset}")
        if self._must_stay_on_host(tensor):
            lines.append("pointer_mode: POINTER_MODE_HOST")
            if not tensor.shape:
                lines.append("is_cpu_scalar: 1")
        return lines

    def _dtype_lines(self, name: str, tensor: Tensor) -> list[str]:
        """Return the lines of the dtype fields. A dtype in the remarks is written back if it still fits the tensor.

        `dtype` is the dtype in memory, and `onchip_dtype` is the one in which the kernel computes. `mlu_dtype` is the
        one to which Cambricon's test tool converts the tensor for its MLU chips.
        """
        optrace_dtypes = {"dtype": tensor.dtype, "onchip_dtype": tensor.onchip_dtype}
        schema_dtypes = {field: _schema_dtype(name, dtype) for field, dtype in optrace_dtypes.items() if dtype}
        for field, original in self._remarks.dtypes.get(name, {}).items():
            # `RAW_DTYPES` maps each prototxt dtype that optrace lacks to the dtype as which optrace read it.
            is_unchanged = field in optrace_dtypes and schema.RAW_DTYPES.get(original) == optrace_dtypes[field]
            if is_unchanged or field == "mlu_dtype":
                schema_dtypes[field] = schema.parse_dtype(original)
        return [f"{field}: DTYPE_{dtype}" for field, dtype in schema_dtypes.items()]

    def _must_stay_on_host(self, tensor: Tensor) -> bool:
        """Return whether a tensor has the trait "host", or was on the CPU in a call with inputs on a device."""
        if "host" in tensor.traits:
            return True
        return tensor.device == "cpu" and any(other.device != "cpu" for other in self._case.record.tensors.values())

    def _value_lines(self, name: str, elements: Array, dtype: str) -> list[str]:
        """Return the lines that list a flat array, or else the line that names a new value file for it."""
        max_listed_bytes = values.SMALL_BYTES if self._encoding == "auto" else values.LARGEST_INLINE_BYTES
        if self._encoding != "file" and elements.nbytes <= max_listed_bytes:
            return list(value_lines(elements, dtype, prefer_decimals=self._encoding != "hex"))
        if self._encoding in ("numbers", "hex"):
            self._add_note(f"{name} is too large for text, and goes to a file")
        if dtype == "int31":
            # An int31 is stored as two int16 halves. A value file has all the low halves first.
            highs, lows = split_int31(elements)
            elements = np.concatenate([lows, highs])
        data = elements.view(np.uint8)
        path = f"data/{digest(data)}.bin"
        self.value_files[path] = data.data
        return [f'path: "{path}"']

    def _distribution_for_missing_values(self, name: str, tensor: Tensor) -> Distribution | None:
        """Return the distribution from which optrace would draw an input that has no values.

        Return None if random values may well be invalid for the input, as with indices. A distribution in the file
        would suggest that such values are valid.
        """
        if tensor.has_values or not tensor.count:
            return None
        if has_guessed_values(tensor):
            self._add_note(f"{name} needs real values, and has neither values nor a range")
            return None
        return default_distribution(self._case.record, tensor)

    def _nearest_writable_distribution(
        self, name: str, distribution: Distribution, tensor: Tensor
    ) -> MluOpsUniform | Gaussian:
        """Return the most similar distribution that a prototxt's `random_data` block can express.

        `MluOpsUniform` is a uniform distribution that is drawn exactly as the test tool of mlu-ops draws it.
        """
        seed = self._next_seed
        self._next_seed += 1  # If all inputs had the same seed, two inputs of one shape would get equal values.
        is_float = DTYPES[tensor.dtype].is_float_or_complex
        match distribution:
            case MluOpsUniform():
                check_fits_int32(distribution.seed, f"the seed of {name}")
                return distribution
            case Gaussian(seed=int(given_seed)) if abs(given_seed) < 2**31:  # a seed must fit in an int32
                return distribution
            case Constant(value):
                if not is_float and abs(float(value)) > 2**24:
                    self._add_note(f"the constant in {name} is rounded to float32")
                return MluOpsUniform(low=value, high=value, seed=seed)
            case Uniform(step=step) if step:
                self._add_note(f"{name} is drawn from its whole range, not in steps of {step}")
        if not tensor.has_values:
            self._add_note("inputs without values are written as random_data, which draws other values")
        if isinstance(distribution, Gaussian):
            return replace(distribution, seed=seed)
        if is_float:
            return MluOpsUniform(distribution.low, distribution.high, seed)
        return MluOpsUniform(math.ceil(distribution.low), math.ceil(distribution.high), seed, floor=True)


def _schema_dtype(tensor_name: str, dtype: str) -> str:
    """Return the name that a prototxt has for one of optrace's dtypes, such as `FLOAT` for float32."""
    if dtype not in schema.SCHEMA_DTYPE_NAMES:
        raise Unsupported(f"{tensor_name} is {dtype}, which the format does not have")
    return schema.SCHEMA_DTYPE_NAMES[dtype]
