"""A random result fails if its range, zeros or moments are wrong. A right one is never more than `ran`."""

import numpy as np
import pytest

import optrace
from optrace import check
from replay_support import normal
from support import record

RNG = np.random.default_rng(0)
X = normal(8, 32, 64)


def dropout(x, p=0.3, shape=X.shape):
    return x * (RNG.random(shape) >= p) / np.float32(1 - p)


def noise(x):
    return RNG.standard_normal(x.shape, np.float32)


RIGHT = {
    "dropout": dropout,
    "dropout of whole channels": lambda x: dropout(x, 0.5, (1, 32, 1)),
    "one choice for the whole result": lambda x: dropout(x, 0.5, ()),
    "one random factor": lambda x: x * np.float32(RNG.random()),
    "heavy tails": lambda x: RNG.standard_cauchy(x.shape),
    "a few values": lambda x: RNG.integers(0, 10, 3),
    "a rare event": lambda x: RNG.random(x.shape) < 1e-4,
}


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("with_reference", [False, True])
def test_a_right_kernel_never_fails(name, with_reference):
    function = RIGHT[name]
    for _ in range(10):
        case = record(optrace.op(random=True)(function), X)
        assert check(case, function, ref=function if with_reference else None).status == "ran"


@pytest.mark.parametrize(
    ("right", "wrong", "shown"),
    [
        (noise, lambda x: np.full_like(x, np.nan), "are NaN"),
        (noise, lambda x: noise(x) + np.float32(0.2), "mean"),
        (noise, lambda x: noise(x) * np.float32(0.8), "standard deviation"),
        (lambda x: (noise(x) > 0.5).astype(np.float32), lambda x: np.full_like(x, 7), "range from 7 to 7"),
        (dropout, lambda x: dropout(x, 0.2), "are zero"),
        (dropout, lambda x: dropout(x) * np.float32(0.7), "standard deviation"),
    ],
)
@pytest.mark.parametrize("mode", [1, 2])
def test_a_wrong_distribution_fails(right, wrong, shown, mode):
    verdict = check(record(optrace.op(random=True)(right), X, mode=mode), wrong, ref=right if mode == 1 else None)
    assert verdict.status == "fail" and shown in verdict.reason
