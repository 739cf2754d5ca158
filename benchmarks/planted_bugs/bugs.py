"""For each kernel, a call of a million elements or more that fails, and the smallest call that does."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import optrace


class Bug(NamedTuple):
    kind: str
    op: str
    arguments: Callable[..., tuple[Any, ...]]  # given sizes
    large: tuple[int, ...]
    smallest: tuple[int, ...]  # as the kernel's code shows
    hints: dict[str, optrace.Arg] | None = None


def normal(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def with_outlier(rows: int, columns: int) -> tuple[Any, ...]:
    scores = normal(rows, columns)
    scores[rows * 5 // 7, columns * 3 // 5] = 120
    return (scores,)


def shifted(length: int) -> tuple[Any, ...]:
    memory = normal(length + 1)
    return memory[1:], memory[:-1]


def scattered(rows: int, width: int, updates: int) -> tuple[Any, ...]:
    return normal(rows, width), np.random.default_rng(0).integers(0, rows, updates), normal(updates, width)


BUGS = [
    Bug("tail", "row_sum", lambda m, n: (normal(m, n),), (1024, 1000), (1, 33)),
    Bug("stride", "scale", lambda m, n: (normal(n, m).T, 0.5), (1200, 900), (2, 2)),
    Bug("overflow", "negate", lambda m, n: (normal(m, n),), (1500, 700), (1, 65537)),
    Bug("broadcast", "add_bias", lambda n: (normal(n, n), normal(n)), (1024,), (2,)),
    Bug("crash", "row_max", lambda m, n: (normal(m, n),), (512, 2048), (1, 257)),
    Bug("overrun", "double", lambda n: (normal(n), normal(n)), (1_000_003,), (1,), {"out": optrace.Arg(role="out")}),
    Bug("value", "softmax", with_outlier, (2048, 512), (1, 1)),
    Bug("aliasing", "move", shifted, (1_000_000,), (65,)),
    Bug("split", "matmul", lambda m, k, n: (normal(m, k), normal(k, n)), (512, 1025, 512), (1, 65, 1)),
    Bug("race", "scatter_add", scattered, (5000, 256, 600), (1, 1, 2)),
]
