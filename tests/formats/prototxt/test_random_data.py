"""Drawing the values of `random_data`."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import optrace
from prototxt_support import load, tensor, uniform, values
from support import rows


def test_uniform_values_are_upstreams():
    assert values([3], uniform(-10, 10)).tolist() == np.array([-9.96353, 2.966093, -8.879198], "f4").tolist()
    assert values([2], uniform(0.1, 0.1)).tolist() == [np.float32(0.1)] * 2
    assert values([2], uniform("-inf", "-inf")).tolist() == [-np.inf] * 2
    assert values([3], uniform(-10, 10), "INT32").tolist() == [-10, 2, -9]
    assert values([3], uniform(-10, 10), "INT8").tolist() == [-10, 3, -9]
    assert values([3], uniform(-10, 10, more="convert_dtype: 1"), "INT8").tolist() == [-10, 2, -9]
    assert values([3], uniform(-1.05, 1.05), "BOOL").tolist() == [True, False, False]
    assert values([3], "random_data {}").tolist() == values([3], uniform(-1, 1, seed=23)).tolist()


def test_strided_and_complex_tensors_take_their_places_in_the_stream():
    stream = values([200], uniform(-10, 10))
    expected = np.ndarray((3, 2, 4), "complex64", stream, strides=(8, 0, 160))
    np.testing.assert_array_equal(values([3, 2, 4], uniform(-10, 10), "COMPLEX_FLOAT", [1, 0, 20]), expected)
    windows = np.ndarray((9, 9), "float32", stream, strides=(4, 8))
    np.testing.assert_array_equal(values([9, 9], uniform(-10, 10), strides=[1, 2]), windows)


ORACLE = """
#include <cmath>
#include <cstdio>
#include <random>
template <class T> void draw(int seed, float low, float high) {
  std::minstd_rand0 engine(seed);
  std::uniform_real_distribution<T> uniform(low, std::nextafter(T(high), -T(INFINITY)));
  for (int i = 0; i < 200000; i++) { T x = uniform(engine); fwrite(&x, sizeof x, 1, stdout); }
}
int main() { %s }
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs libstdc++")
def test_uniform_values_match_libstdcxx():
    draws = [(kind, *rest) for kind in ("float", "double") for rest in ((23, 0.1, 100), (0, 5, -5), (-7, -1e-3, 0))]
    Path("draw.cpp").write_text(ORACLE % "".join("draw<{}>({}, {}, {});".format(*draw) for draw in draws))
    subprocess.run(["g++", "-ffp-contract=off", "draw.cpp", "-o", "draw"], check=True)
    ours = (values([200_000], uniform(low, high, seed), kind.upper()) for kind, seed, low, high in draws)
    assert np.array_equal(*map(memoryview, (b"".join(map(bytes, ours)), subprocess.check_output("./draw"))))


def test_gaussian_values():
    drawn = values([10_000], "random_data { distribution: GAUSSIAN mu: 9 mu_double: 5 sigma: 2 }")
    assert (drawn.mean(), drawn.std()) == pytest.approx((5, 2), abs=0.1)


def test_a_huge_random_case_is_not_drawn_to_be_shown():
    load('op_name: "f"' + tensor("input", [2**20, 2**19], uniform(0, 1)))
    assert rows("show", "case.prototxt")[0]["inputs"][0]["shape"] == [2**20, 2**19]


def test_uniform_inputs_are_judged_by_stored_outputs():
    y = tensor("output", [3], "value_f: [9.96353, 2.966093, 8.879198]")
    case = load('op_name: "f" device: GPU' + tensor("input", [3], uniform(-10, 10)) + y)
    assert [optrace.check(case, f).status for f in (np.abs, np.negative)] == ["pass", "fail"]
