"""The field names and enum values that a prototxt may have. A prototxt is a test case of Cambricon's mlu-ops library.

A *remark* is something that a prototxt says and optrace does not act on. It is kept so that it can be written back if
the case is exported. A *block* is a name and its fields in braces. *Params* are the op's arguments that are not
tensors.
"""

import re
from collections.abc import Callable

from msgspec import field

from optrace.formats.prototxt.literals import QUOTES
from optrace.model.descriptor import CaseFileStruct
from optrace.model.dtypes import dtype_named
from optrace.model.errors import UsageError, did_you_mean
from optrace.model.record import JsonNode

META_KEY = "prototxt"  # the key of the remarks in a case's `meta`, which holds free-form notes
ABSENT_MARK = "NULL"  # a tensor whose id contains this is absent, as an optional argument may be


def _enum_parser(names: str, *, first_number: int, prefix: str = "") -> Callable[[str], str]:
    """Return a parser for an enum. `names` lists the enum's members, with spaces between them.

    The parser takes a member's number, or its name in any letter case. It returns the name without `prefix`.
    """
    name_by_number = {str(number): name for number, name in enumerate(names.split(), first_number)}

    def parse_member(literal: str) -> str:
        if literal in name_by_number:
            return name_by_number[literal]
        name = literal.strip(QUOTES).upper().removeprefix(prefix)
        if name not in name_by_number.values():
            raise UsageError(f"unknown value {literal}{did_you_mean(name, name_by_number.values())}")
        return name

    return parse_member


parse_layout = _enum_parser("NCHW NHWC HWCN NDHWC ARRAY TNC NTC NCDHW NC NLC NCL", first_number=1, prefix="LAYOUT_")
parse_device = _enum_parser("CPU GPU CMODEL GENERATOR_CPU", first_number=1)
parse_criterion = _enum_parser(
    "MAPE SMAPE MAXAPE SMAXAPE NRMSE DIFF1 DIFF2 DIFF3 DIFF3_2 DIFF4 DIFF_KL", first_number=1
)
parse_distribution = _enum_parser(
    "UNIFORM GAUSSIAN SAMPLE BINOMIAL DISCRETE_UNIFORM CERTAIN UNIQUE_INDEX", first_number=1
)
parse_pointer_mode = _enum_parser("HOST DEVICE", first_number=0, prefix="POINTER_MODE_")
parse_round_mode = _enum_parser("TO_EVEN HALF_UP OFF_ZERO", first_number=0, prefix="ROUND_")

_SCHEMA_DTYPES = (
    "UNSET HALF FLOAT INT8 INT16 INT31 INT32 BFLOAT16 DOUBLE UINT8 UINT16 UINT32 "
    "BOOL COMPLEX64 COMPLEX128 INVALID INT64 UINT64 COMPLEX_HALF COMPLEX_FLOAT "
    "COMPLEX_DOUBLE FLOAT8_E4M3FN FLOAT8_E5M2 INT4X2 FLOAT8_E8M0FNU INT8_Q1_6"
)
_parse_dtype_member = _enum_parser(_SCHEMA_DTYPES, first_number=0, prefix="DTYPE_")
_NOT_DTYPES = ("UNSET", "INVALID")
# No framework has these dtypes, so a kernel gets their raw bytes. Each maps to the dtype in which it gets them.
RAW_DTYPES = {"INT4X2": "uint8", "INT8_Q1_6": "int8"}
# The schema's name for each of optrace's dtypes. Where the schema has two names, the later one is used.
SCHEMA_DTYPE_NAMES = {
    dtype_named(name).name: name for name in _SCHEMA_DTYPES.split() if name not in (*_NOT_DTYPES, *RAW_DTYPES)
}


def parse_dtype(literal: str) -> str:
    """Return the schema's name for a dtype, such as `FLOAT`. The literal may also use optrace's name, `float32`."""
    name = literal.strip(QUOTES).lower().removeprefix("dtype_")
    return _parse_dtype_member(SCHEMA_DTYPE_NAMES.get(name, literal))


def optrace_dtype(schema_name: str) -> str | None:
    """Return optrace's name for the dtype in which a kernel gets such values. None for UNSET and INVALID."""
    if schema_name in _NOT_DTYPES:
        return None
    if schema_name in RAW_DTYPES:
        return RAW_DTYPES[schema_name]
    return dtype_named(schema_name).name


# The fields that list a tensor's values. If a tensor has several of them, the one that comes first here is used.
VALUE_FIELDS = ("value_h", "value_f", "value_i", "value_l", "value_ui", "value_ul")
# The fields of an `input` or `output` block.
TENSOR_FIELDS = (
    *("id", "shape", "layout", "dtype", "onchip_dtype", "mlu_dtype", "position", "scale", "offset", *VALUE_FIELDS),
    *("path", "random_data", "thresholds", "threshold_use", "pointer_mode", "is_cpu_scalar", "index"),
)

# The fields of a tensor's `random_data` block, and of an output's `thresholds` block.
RANDOM_FIELDS = (
    *("seed", "distribution", "convert_dtype"),
    *("lower_bound", "lower_bound_double", "upper_bound", "upper_bound_double"),
    *("mu", "mu_double", "sigma", "sigma_double"),
    *("true_number", "begin_index", "end_index", "dim_shape", "negative_ratio", "sorted_status"),
)
THRESHOLD_FIELDS = ("evaluation_threshold", "evaluation_threshold_imag")

# The fields of the `test_param` block: those that optrace acts on, and those that it keeps as remarks.
TEST_FIELDS = ("error_func", "error_threshold", "error_threshold_imag", "baseline_device")
TEST_REMARKS = ("latency", "efficiency")

# The fields at the top level of a file, besides its blocks of params.
TOP_LEVEL_FIELDS = ("op_name", "input", "output", "device", "test_param", "evaluation_criterion", *THRESHOLD_FIELDS)
TOP_LEVEL_REMARKS = (
    *("op_type", "api_name", "valid", "pattern", "supported_mlu_platform", "runtime_env", "threshold_rate"),
    *("latency", "efficiency", "io_efficiency", "theory_io_size", "theory_compute_ops", "workspace_size"),
)
UNSUPPORTED_FIELDS = ("quantized_input", "quantized_output")


def is_param_block(name: str) -> bool:
    """Return whether a top-level block of this name has params for the kernel, as `log_param` does."""
    return name.endswith("_param") and name != "test_param"


def param_block_name(op: str) -> str:
    """Return the name of the block for this op's params: `<op>_param`, changed if that is invalid or reserved."""
    stem = re.sub(r"\W", "_", op, flags=re.ASCII)
    if stem[:1].isdigit() or stem in ("test", "handle"):
        stem = f"op_{stem}"
    return f"{stem}_param"


class Remarks(CaseFileStruct, frozen=True):
    """What a prototxt says that optrace's own format has no field for. These field names are stored in JSON cases.

    `CaseFileStruct` is the base class of everything in a JSON case. A `JsonNode` is a value as such a case stores it.
    """

    # The fields among `TOP_LEVEL_REMARKS`. mlu-ops' schema calls the top level of a file its "node".
    node: dict[str, JsonNode] = field(default_factory=dict)
    test_param: dict[str, JsonNode] = field(default_factory=dict)  # the fields among `TEST_REMARKS`
    blocks: dict[str, list[str]] = field(default_factory=dict)  # the names of the params in each block
    ids: dict[str, str] = field(default_factory=dict)  # the original id of each renamed tensor, by its new name
    # The dtypes that optrace does not use, by the tensor's name and then by the field's name. They are those in
    # `RAW_DTYPES`, and any dtype in the field `mlu_dtype`.
    dtypes: dict[str, dict[str, str]] = field(default_factory=dict)
    # For each input that lists too few values, the number of rows of zeros that were added at its end.
    zero_rows: dict[str, int] = field(default_factory=dict)
    absent_outputs: list[int] = field(default_factory=list)  # the positions of the outputs that are marked as absent
    baseline: str = "CPU"  # the device that gives the expected values
