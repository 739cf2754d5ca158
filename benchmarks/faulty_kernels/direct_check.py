"""Checking, without optrace, that a kernel's fault is real: its revealing call must differ from the reference's."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

from benchmarks.faulty_kernels.pairs import load_pairs

TOLERANCE = 3e-3  # Above the rounding of float16, and far below what any fault changes.


def is_close(actual, expected):
    """Return whether two arrays, or two sequences of them, have equal shapes and nearly equal values."""
    if isinstance(expected, (tuple, list)):
        return all(is_close(*items) for items in zip(actual, expected, strict=True))
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    allowed_error = TOLERANCE * np.abs(expected).max()
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=0, atol=allowed_error)


def is_right_on_revealing_call(name, version):
    """Return whether the "faulty" or "fixed" version of a kernel agrees with the reference on its revealing call."""
    pair = load_pairs()[name]
    results = []
    for function in (getattr(pair, version), pair.reference):
        np.random.seed(0)
        with np.errstate(all="ignore"):
            results.append(pair.revealing(function))
    return is_close(*results)


def run_revealing_calls(names, version):
    """Return "right", "wrong" or "crash" for each kernel by name. They run in another process, since some crash."""
    outcomes = {}
    while len(outcomes) < len(names):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for name in names[len(outcomes) :]:
                try:
                    is_right = pool.submit(is_right_on_revealing_call, name, version).result()
                except BrokenProcessPool:
                    outcomes[name] = "crash"
                    break
                outcomes[name] = "right" if is_right else "wrong"
    return outcomes
