"""The fields that list a tensor's values."""

import struct

import ml_dtypes
import numpy as np
import pytest

from prototxt_support import uniform, values


@pytest.mark.parametrize(
    ("dtype", "body", "expected"),
    [
        ("HALF", 'value_h: ["3c00", "1"]', np.array([1, 2**-24], "float16")),
        ("HALF", "value_i: [-16384, 49152]", np.array([-2, -2], "float16")),
        ("FLOAT", "value_i: [1065353216, -1073741824]", np.array([1, -2], "float32")),
        ("FLOAT", 'value_f: [9, 9] value_h: ["0", "7f800000"] path: "none"', np.array([0, np.inf], "float32")),
        ("DOUBLE", "value_f: [0.1, -inf]", np.array([np.float32(0.1), -np.inf], "float64")),
        ("DOUBLE", f"value_l: [{struct.unpack('q', struct.pack('d', -0.1))[0]}, 0]", np.array([-0.1, 0])),
        ("BFLOAT16", "value_ui: [16256, 49152]", np.array([1, -2], ml_dtypes.bfloat16)),
        ("FLOAT8_E4M3FN", "value_ui: [56, 192]", np.array([1, -2], ml_dtypes.float8_e4m3fn)),
        ("COMPLEX_FLOAT", "value_f: [1, 2, 3, 4]", np.array([1 + 2j, 3 + 4j], "complex64")),
        ("INT31", "value_i: [1, -1, 2, 3]", np.array([32770, -32765], "int32")),
        ("INT8", "value_l: [-128, 127]", np.array([-128, 127], "int8")),
        ("INT32", "value_i: [010, -0x10]", np.array([8, -16], "int32")),
        ("UINT64", f"value_ul: [{2**64 - 1}, 0]", np.array([2**64 - 1, 0], "uint64")),
        ("BOOL", f"value_i: [0, 2] {uniform(0, 1)}", np.array([False, True])),
    ],
)
def test_value_fields(dtype, body, expected):
    array = values([2], body, dtype)
    assert (array.dtype, array.tobytes()) == (expected.dtype, expected.tobytes())
