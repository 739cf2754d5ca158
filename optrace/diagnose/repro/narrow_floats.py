"""Judging bfloat16 and 8-bit floats in a repro script, which shows a failure without optrace or ml_dtypes.

NumPy has no such dtypes. So in a script, their values are held in *arrays of bits*: structured arrays with one integer
field, which is named after the dtype. `Criteria` are thresholds for errors, and a `Comparison` says whether two arrays
agree.
"""

import json
from importlib.resources import files

import numpy as np

from optrace.metrics.comparison import Comparison
from optrace.metrics.reruns.escalation import judge_with_escalation
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.rounding import dtype_of
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES, DType, numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.replay.calling import bfloat16

BYTE_TABLES_FILE = "bytes.json"  # In a script's archive, it lies beside this module.


def make_byte_tables() -> str:
    """Return, as JSON, the value of each byte in each 8-bit float dtype. This needs ml_dtypes."""
    import ml_dtypes

    names = [
        name
        for name, dtype in DTYPES.items()
        if dtype.is_float_or_complex and dtype.size == 1 and hasattr(ml_dtypes, name)
    ]
    all_bytes = np.arange(256, dtype=np.uint8)
    return json.dumps({name: all_bytes.view(numpy_dtype(name)).tolist() for name in names})


def judge_arrays_of_bits(
    actual: Array, expected: Array, criteria: Criteria, context: OutputContext, dtype: str | None
) -> Comparison:
    """Convert any arrays of bits to float32, and compare them at the precision of their true dtype."""
    # The context has functions that give more arrays to judge by: the reference's result in float64, perhaps after a
    # slight change of the inputs (a `nudge`), the recorded result, the kernel's result on changed inputs, and the
    # inputs. Those arrays must be converted too.
    numeric_context = context._replace(
        run_in_float64=lambda nudge: _as_numbers_or_none(context.run_in_float64(nudge)),
        recorded_result=lambda: _as_numbers_or_none(context.recorded_result()),
        kernel_result=lambda nudge: _as_numbers_or_none(context.kernel_result(nudge)),
        inputs_of_same_shape=lambda: [
            float_input._replace(values=_as_numbers(float_input.values))
            for float_input in context.inputs_of_same_shape()
        ],
    )
    if actual.dtype.names or expected.dtype.names:
        actual_dtype, expected_dtype = _true_dtype(actual), _true_dtype(expected)
        is_expected_coarser = actual_dtype.is_float_or_complex and expected_dtype.eps > actual_dtype.eps
        dtype = expected_dtype.name if is_expected_coarser else actual_dtype.name
    # This is optrace's usual comparison. It asks the context for those other arrays if these two leave doubt.
    return judge_with_escalation(_as_numbers(actual), _as_numbers(expected), criteria, numeric_context, dtype)


def _true_dtype(array: Array) -> DType:
    return DTYPES[array.dtype.names[0]] if array.dtype.names else dtype_of(array.dtype)


def _as_numbers_or_none(array: Array | None) -> Array | None:
    return None if array is None else _as_numbers(array)


def _as_numbers(array: Array) -> Array:
    """Return an array of bits as float32, and any other array as it is."""
    array = bfloat16.as_numbers(array)
    if not array.dtype.names:
        return array
    (dtype_name,) = array.dtype.names
    table = json.loads((files(__package__) / BYTE_TABLES_FILE).read_text()).get(dtype_name)
    if table is None:
        raise Unsupported(f"comparing {dtype_name} needs ml_dtypes, which is not installed")
    return np.asarray(np.array(table, np.float32)[array[dtype_name]])
