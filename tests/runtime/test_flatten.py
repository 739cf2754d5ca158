"""Arguments other than tensors come back as they were recorded."""

import collections
import dataclasses
import enum
import math

import numpy as np
import pytest

from support import record


class Colour(enum.Enum):
    RED = "r"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    size: int
    colour: Colour


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 1.5, "é\n%s", "\udc80", b"\0", ..., -(10**30), complex(math.inf, -0.0), math.nan],
        {"a": (1, [2]), "tensor": "x"},
        {1: 2, (3, 4): slice(1, None, -1)},
        collections.OrderedDict(b=range(3), a=frozenset([1])),
        [Colour.RED, Access.READ | Access.WRITE, Config(3, Colour.RED), Point(1, 2.0)],
        [np.dtype("float16"), np.float32, np.float32(0.1), np.int64(3), np.True_, float, np.add],
    ],
)
def test_plain_arguments(value):
    args, kwargs = record(lambda x, key: None, value, key=value).arguments()
    assert repr(args[0]) == repr(kwargs["key"]) == repr(value)


def test_a_huge_integer():
    assert record(lambda n: None, 10**5000).arguments()[0][0] == 10**5000
