"""Judging bfloat16 and 8-bit floats without ml_dtypes, where their arrays are records that only hold the bits."""

import json
from dataclasses import replace
from importlib.resources import files

import numpy as np

from optrace.metrics.default.cancellation import Nudge
from optrace.metrics.rounding import dtype_of
from optrace.model.dtypes import DTYPES, DType, numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.replay.checking.observation import Output
from optrace.replay.checking.values import Judge
from optrace.replay.checking.verdict import Verdict

TABLES = "bytes.json"  # lies beside this module's copy


def tables() -> str:
    """The value of each byte in each 8-bit float. Making this takes ml_dtypes."""
    names = (name for name, dtype in DTYPES.items() if dtype.inexact and dtype.size == 1)
    return json.dumps({name: np.arange(256, dtype=np.uint8).view(numpy_dtype(name)).tolist() for name in names})


class BitsJudge(Judge):
    def compare(self, name: str, output: Output, actual: Array, expected: Array, dtype: str | None) -> Verdict:
        def precise(output: Output, nudge: Nudge | None) -> Array | None:
            return None if (array := self.precise(output, nudge)) is None else _values(array)

        if actual.dtype.names or expected.dtype.names:
            ours, theirs = _dtype(actual), _dtype(expected)
            dtype = theirs.name if ours.inexact and theirs.eps > ours.eps else ours.name
        return Judge.compare(replace(self, precise=precise), name, output, _values(actual), _values(expected), dtype)


def _dtype(array: Array) -> DType:
    return DTYPES[array.dtype.names[0]] if array.dtype.names else dtype_of(array.dtype)


def _values(array: Array) -> Array:
    if not array.dtype.names:
        return array
    (name,) = array.dtype.names
    if name == "bfloat16":  # the upper half of a float32
        return np.asarray(np.left_shift(array[name], 16, dtype=np.uint32)).view(np.float32)
    table = json.loads((files(__package__) / TABLES).read_text()).get(name)
    if table is None:
        raise Unsupported(f"comparing {name} needs ml_dtypes, which is not installed")
    return np.asarray(np.array(table, np.float32)[array[name]])
