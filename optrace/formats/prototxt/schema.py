"""The names that mlu-ops' schema allows, and a place for what a case says that optrace does not act on."""

from collections.abc import Callable

from msgspec import field

from optrace.model.descriptor import CaseStruct
from optrace.model.dtypes import dtype_named
from optrace.model.errors import UsageError, did_you_mean
from optrace.model.record import Node

META_KEY = "prototxt"
ABSENT = "NULL"  # in an id


def _enum(first: int, names: str, prefix: str = "") -> Callable[[str], str]:
    """Reads a member by its name, in any case, or by its number. Members are numbered from `first`."""
    members = {str(number): name for number, name in enumerate(names.split(), first)}

    def member(word: str) -> str:
        name = members.get(word) or word.strip("\"'").upper().removeprefix(prefix)
        if name not in members.values():
            raise UsageError(f"unknown value {word}{did_you_mean(name, members.values())}")
        return name

    return member


layout = _enum(1, "NCHW NHWC HWCN NDHWC ARRAY TNC NTC NCDHW NC NLC NCL", "LAYOUT_")
device = _enum(1, "CPU GPU CMODEL GENERATOR_CPU")
criterion = _enum(1, "MAPE SMAPE MAXAPE SMAXAPE NRMSE DIFF1 DIFF2 DIFF3 DIFF3_2 DIFF4 DIFF_KL")
distribution = _enum(1, "UNIFORM GAUSSIAN SAMPLE BINOMIAL DISCRETE_UNIFORM CERTAIN UNIQUE_INDEX")
pointer_mode = _enum(0, "HOST DEVICE", "POINTER_MODE_")
round_mode = _enum(0, "TO_EVEN HALF_UP OFF_ZERO", "ROUND_")

_DTYPES = (
    *("UNSET", "HALF", "FLOAT", "INT8", "INT16", "INT31", "INT32", "BFLOAT16", "DOUBLE", "UINT8", "UINT16", "UINT32"),
    *("BOOL", "COMPLEX64", "COMPLEX128", "INVALID", "INT64", "UINT64", "COMPLEX_HALF", "COMPLEX_FLOAT"),
    *("COMPLEX_DOUBLE", "FLOAT8_E4M3FN", "FLOAT8_E5M2", "INT4X2", "FLOAT8_E8M0FNU", "INT8_Q1_6"),
)
NO_DTYPE = ("UNSET", "INVALID")
RAW_DTYPES = {"INT4X2": "uint8", "INT8_Q1_6": "int8"}  # no framework has these, so a kernel gets their bytes
# Where a dtype has two names, the later one is current.
DTYPE_NAMES = {dtype_named(name).name: name for name in _DTYPES if name not in (*NO_DTYPE, *RAW_DTYPES)}
_dtype = _enum(0, " ".join(_DTYPES), "DTYPE_")


def dtype(word: str) -> str:
    """The schema's name, also for a dtype that is spelt as optrace spells it."""
    name = word.strip("\"'").lower().removeprefix("dtype_")
    return _dtype(DTYPE_NAMES.get(name, word))


def held_as(name: str) -> str | None:
    return None if name in NO_DTYPE else RAW_DTYPES.get(name) or dtype_named(name).name


VALUE_FIELDS = ("value_h", "value_f", "value_i", "value_l", "value_ui", "value_ul")  # by precedence
TENSOR_FIELDS = (
    *("id", "shape", "layout", "dtype", "onchip_dtype", "mlu_dtype", "position", "scale", "offset", *VALUE_FIELDS),
    *("path", "random_data", "thresholds", "threshold_use", "pointer_mode", "is_cpu_scalar"),
)
RANDOM_FIELDS = (
    *("seed", "distribution", "convert_dtype"),
    *(name + twin for name in ("lower_bound", "upper_bound", "mu", "sigma") for twin in ("", "_double")),
    *("true_number", "begin_index", "end_index", "dim_shape", "negative_ratio", "sorted_status"),
)
THRESHOLD_FIELDS = ("evaluation_threshold", "evaluation_threshold_imag")
TEST_FIELDS = ("error_func", "error_threshold", "error_threshold_imag", "baseline_device")
TEST_REMARKS = ("latency", "efficiency")
NODE_FIELDS = ("op_name", "input", "output", "device", "test_param", "evaluation_criterion", *THRESHOLD_FIELDS)
NODE_REMARKS = (
    *("op_type", "api_name", "valid", "pattern", "supported_mlu_platform", "runtime_env", "threshold_rate"),
    *("latency", "efficiency", "io_efficiency", "theory_io_size", "theory_compute_ops", "workspace_size"),
)


class Remarks(CaseStruct, frozen=True):
    """Kept in a record's `meta`, so that export can write it back."""

    node: dict[str, Node] = field(default_factory=dict)
    test_param: dict[str, Node] = field(default_factory=dict)
    blocks: dict[str, list[str]] = field(default_factory=dict)  # the params in each block
    ids: dict[str, str] = field(default_factory=dict)  # of the tensors whose names had to differ
    dtypes: dict[str, dict[str, str]] = field(default_factory=dict)  # by tensor and field
    zero_rows: dict[str, int] = field(default_factory=dict)  # added to inputs that list too few
    absent_outputs: list[int] = field(default_factory=list)
    baseline: str = "CPU"
