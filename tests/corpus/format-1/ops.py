"""The ops of the stored cases beside this file. Running it recorded them, with format 1."""

import dataclasses
import enum
import os
from contextlib import suppress

import ml_dtypes
import numpy as np

import optrace


class Rounding(enum.Enum):
    EVEN = 0


@dataclasses.dataclass
class Options:
    rounding: Rounding
    axes: tuple


class Cache:
    def __init__(self):
        self.keys = np.ones(2, np.float32)

    @optrace.op
    def update(self, key):
        self.keys = np.concatenate([self.keys, key])


@optrace.op(criteria="exact", args={"x": optrace.Arg(layout="NC", onchip_dtype="int8", position=-2)})
def double(x, factor=2):
    return x * factor


@optrace.op(args={"out": optrace.Arg(role="out")})
def overlapping(a, b, out):
    a += b.copy()
    out[...] = a


@optrace.op
def trees(options, **others):
    return {"axes": options.axes, "sum": others["nested"][0]["x"].sum(), "large": others["large"] + 1}


@optrace.op
def packed(tensors):
    return tensors[0] + tensors[1]


@optrace.op(args={"x": optrace.Arg(range=(1, 2))})
def without_values(x):
    return np.log(x)


@optrace.op
def raises(x):
    raise ValueError("no such axis")


@optrace.op
def dies(x):
    return os._exit(0) if __name__ == "__main__" else x


if __name__ == "__main__":
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    for variables in ({"GEN_CASE_DUMP_DATA": "1"}, {"GEN_CASE_DUMP_DATA_FILE": "1"}):
        os.environ.update(variables)
        with optrace.capture(2):
            double(np.array([[np.nan, -0.0, np.inf, 0.1]], ml_dtypes.bfloat16))
            double(grid.T[::-1])
        del os.environ[min(variables)]
    with optrace.capture(1):
        without_values(grid + 1)
    with optrace.capture(2):
        double(grid.astype(">f8")[:, ::2])
        double(np.broadcast_to(grid[0] * 1j, (2, 4)))
        line = np.arange(8)
        overlapping(line[1:5], line[3:7], np.empty(4, int))
        trees(Options(Rounding.EVEN, (0, slice(1), None)), nested=[{"x": grid}], large=10**30)
        packed(optrace.TensorSet([optrace.Descriptor("float32", (2, 3))] * 2, buffer=grid))
        Cache().update(grid[0])
        with suppress(ValueError):
            raises(grid)
        dies(grid)
