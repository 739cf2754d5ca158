import pytest

from optrace import Descriptor, UsageError


def test_defaults_are_float32_row_major():
    descriptor = Descriptor(shape=(2, 3, 4))
    assert (descriptor.dtype, descriptor.layout, descriptor.element_strides) == ("float32", "ARRAY", (12, 4, 1))
    assert (descriptor.count, descriptor.nbytes) == (24, 96)


def test_byte_size_ignores_strides():
    descriptor = Descriptor("half", (2, 3), strides=(100, -2))
    assert (descriptor.nbytes, descriptor.relative_byte_range) == (12, (-8, 202))


@pytest.mark.parametrize(
    ("layout", "sizes"),
    [
        ("NCHW", {"N": 2, "C": 3, "H": 5, "W": 7}),
        ("nhwc", {"N": 2, "H": 3, "W": 5, "C": 7}),
        ("HWCN", {"H": 2, "W": 3, "C": 5, "N": 7}),
        ("NDHWC", {"N": 2, "D": 3, "H": 5, "W": 7, "C": 11}),
        ("NCDHW", {"N": 2, "C": 3, "D": 5, "H": 7, "W": 11}),
        ("TNC", {"N": 3, "C": 5}),
        ("NTC", {"N": 2, "C": 5}),
        ("NLC", {"N": 2, "C": 5}),
        ("NCL", {"N": 2, "C": 3}),
        ("NC", {"N": 2, "C": 3}),
    ],
)
def test_axes_by_name(layout, sizes):
    descriptor = Descriptor(shape=(2, 3, 5, 7, 11)[: len(layout)], layout=layout)
    assert {axis: descriptor.dim(axis) for axis in sizes} == sizes
    for axis in set("NCDHWT") - set(sizes):
        with pytest.raises(UsageError, match="has no axis"):
            descriptor.dim(axis)


def test_a_rank_that_does_not_fit_the_layout_has_no_axes():
    with pytest.raises(UsageError, match="needs 4 dimensions"):
        Descriptor(shape=(2, 3), layout="NCHW").dim("C")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": (2**32, 2**31)}, "overflows"),
        ({"shape": (4,), "strides": (2**62,)}, "overflow"),
        ({"shape": (-1,)}, "negative"),
        ({"shape": (2, 2), "strides": (1,)}, "cannot have"),
        ({"dtype": "flaot32"}, "did you mean float32"),
        ({"layout": "NWHC"}, "the layouts are"),
    ],
)
def test_nonsense_is_refused(fields, message):
    with pytest.raises(UsageError, match=message):
        Descriptor(**fields)
