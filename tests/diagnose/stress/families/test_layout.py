"""The family `layout` gives each input other strides, another alignment, or the memory of another input."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import optrace
from stress_support import normal, stress


def double(x):
    return 2 * x


def ignores_the_order(x):
    return 2 * x.ravel("K").reshape(x.shape)


def takes_the_width_for_the_pitch(x):
    return 2 * (as_strided(x, x.shape, (4 * x.shape[1], 4)) if x.strides[1] == 4 else x)


def takes_a_stride_of_zero_for_one(x):
    return 2 * (x if all(x.strides) else np.zeros_like(x))


def rounds_its_address_down(x):
    return 2 * (np.roll(x, 1) if x.ctypes.data % 16 else x)


def multiplies_in_32_bits(x):
    starts = np.arange(len(x), dtype=np.int32) * np.int32(x.strides[0] // 4)
    return 2 * np.where(starts[:, None] < 0, 0, x)


@pytest.mark.parametrize(
    ("kernel", "need"),
    [
        (ignores_the_order, "x transposed"),
        (takes_the_width_for_the_pitch, "x sliced from wider rows"),
        (takes_a_stride_of_zero_for_one, "x broadcast along dim 0"),
        (rounds_its_address_down, "x to start 4 bytes past an aligned address"),
        (multiplies_in_32_bits, "elements of x past an offset of 2^31"),
    ],
)
def test_a_fault_names_the_layout_that_it_needs(kernel, need):
    verdict = stress(double, kernel, normal(8, 12), only="layout")
    assert verdict.status == "fail"
    assert f"needs {need}" in verdict.reason


def test_layouts_need_no_reference():
    assert "x transposed" in stress(double, ignores_the_order, normal(8, 12), only="layout", ref=None).reason


def test_an_update_in_place_is_given_one_tensor_twice():
    def mix(y, x):
        y[...] = 0.5 * y + x

    def kernel(y, x):
        y *= 0.5
        y += x

    assert "one tensor as both x and y" in stress(mix, kernel, normal(9), normal(9, seed=1), only="layout").reason


def test_a_result_is_written_over_an_input_only_if_the_op_works_element_by_element():
    def add(x, y, out):
        out[...] = x + y

    def add_in_two_steps(x, y, out):
        out[...] = x
        out += y

    def product(x, y, out):
        out[...] = x @ y

    def product_by_rows(x, y, out):
        for row in range(len(x)):
            out[row] = x[row] @ y

    def arguments():
        return normal(6, 6), normal(6, 6, seed=1), np.zeros((6, 6), np.float32)

    assert "one tensor as both y and out" in stress(add, add_in_two_steps, *arguments(), only="layout").reason
    assert stress(product, product_by_rows, *arguments(), only="layout")


def test_an_update_that_reads_other_elements_is_not():
    def add_reversed(y, x):
        y += x[::-1]

    def kernel(y, x):
        for position in range(len(y)):
            y[position] += x[-1 - position]

    assert stress(add_reversed, kernel, normal(9), normal(9, seed=1), only="layout")


def test_an_input_that_the_kernel_may_overwrite_is_neither_broadcast_nor_passed_twice():
    def affine(x, y):
        return 2 * x + y

    @optrace.implements("affine", clobbers=["x"])
    def kernel(x, y):
        for row in range(len(x)):
            x[row] *= 2
        return x + y

    assert stress(affine, kernel, normal(4, 6), normal(4, 6, seed=1), only="layout")


def test_strides_that_are_passed_as_arguments_stay_true():
    def scale(x, pitch):
        return 2 * x

    def kernel(x, pitch):
        return 2 * as_strided(x, x.shape, (4 * pitch, 4))

    assert stress(scale, kernel, normal(8, 20)[:, :12], 20, only="layout")
