"""A replayed call gets the same tensors as the original: strides, alignment, aliasing and bits."""

import os
import resource
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optrace
from dtype_support import INSTALLED_DTYPES
from optrace.model.dtypes import DTYPES, numpy_dtype
from support import record

ENCODINGS = [{}, {"GEN_CASE_DUMP_DATA": "1"}, {"GEN_CASE_DUMP_DATA": "2"}, {"GEN_CASE_DUMP_DATA_FILE": "1"}]
BUFFER = 4096


@st.composite
def views(draw, dtypes, steps):
    """A dtype, a shape, strides in elements and the first element's place, for a view of a shared buffer."""
    shape = draw(st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 3, 4]), max_size=3))
    return draw(st.sampled_from(dtypes)), shape, [draw(steps) for _ in shape], draw(st.integers(100, 110))


def address(array):
    return array.__array_interface__["data"][0]


@settings(max_examples=300)
@given(
    st.lists(views(sorted(set(INSTALLED_DTYPES) - {"int31"}), st.integers(-9, 9)), min_size=1, max_size=3),
    st.sampled_from(ENCODINGS),
    st.integers(0, 2**32),
)
def test_random_numpy_views_of_one_buffer(specs, encoding, seed):
    memory = np.random.default_rng(seed).integers(0, 256, BUFFER, np.uint8)
    arrays = []
    for name, shape, strides, start in specs:
        size = DTYPES[name].size
        arrays.append(np.ndarray(shape, numpy_dtype(name), memory, start * size, [stride * size for stride in strides]))
    with mock.patch.dict(os.environ, encoding):
        case = record(lambda *xs: xs[0], *arrays)
    rebuilt, _ = case.arguments()
    assert case.result().tobytes() == arrays[0].tobytes()
    for ours, theirs in zip(rebuilt, arrays, strict=True):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())
        if theirs.size:
            assert (ours.strides, address(ours) % 16) == (theirs.strides, address(theirs) % 16)
        for our_other, their_other in zip(rebuilt, arrays, strict=True):
            assert np.shares_memory(ours, our_other) == np.shares_memory(theirs, their_other)
            if np.shares_memory(theirs, their_other):
                assert address(ours) - address(our_other) == address(theirs) - address(their_other)


@settings(max_examples=150)
@given(st.data(), st.sampled_from(ENCODINGS), st.integers(0, 2**32))
def test_random_torch_views_of_one_buffer(data, encoding, seed):
    torch = pytest.importorskip("torch")
    names = sorted(name for name in DTYPES if hasattr(torch, name) and DTYPES[name].bits >= 8)
    memory = torch.tensor(np.random.default_rng(seed).integers(0, 256, BUFFER, np.uint8))
    specs = data.draw(st.lists(views(names, st.integers(0, 9)), min_size=1, max_size=3))
    tensors = [memory.view(getattr(torch, name)).as_strided(*place) for name, *place in specs]
    with mock.patch.dict(os.environ, encoding):
        rebuilt, _ = record(lambda *xs: None, *tensors).arguments()

    def raw(t):
        size = t.element_size()
        strides = [stride * size for stride in t.stride()]
        storage = torch.empty(0, dtype=torch.uint8).set_(t.untyped_storage())
        return storage.as_strided((*t.shape, size), (*strides, 1), t.storage_offset() * size).tolist()

    for ours, theirs in zip(rebuilt, tensors, strict=True):
        assert (ours.dtype, ours.shape, ours.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
        assert (raw(ours), ours.data_ptr() % 64) == (raw(theirs), theirs.data_ptr() % 64)


GRID = np.arange(24.0).reshape(2, 3, 4)
ARRAYS = {
    "stepped": GRID[:, ::2, 1::2],
    "reversed": GRID[::-1, :, ::-1],
    "broadcast": np.broadcast_to(GRID[0, 0], (5, 4)),
    "fortran": np.asfortranarray(GRID),
    "0-d": np.array(3.5),
    "empty": np.empty((3, 0)),
    "big-endian": GRID.astype(">f4")[:, 1:],
    "windows": np.lib.stride_tricks.sliding_window_view(np.arange(50.0), 20),
    "field of a packed record": np.array([(1, 2.5), (3, 4.5)], "u1,f8")["f1"],
}


@pytest.mark.parametrize("name", ARRAYS)
def test_layouts_come_back_and_replay(name):
    array = ARRAYS[name]
    case = record(lambda x: x + 1, array)
    (rebuilt,), _ = case.arguments()
    assert (rebuilt.dtype, rebuilt.tolist(), rebuilt.flags.writeable) == (
        array.dtype,
        array.tolist(),
        array.flags.writeable,
    )
    assert rebuilt.strides == array.strides or not array.size
    assert optrace.check(case, lambda x: x + 1)


def test_overlap_and_identity_are_kept():
    def shift(a, b):
        for i in range(4):
            a[i] = b[i] + a[i - 1]

    buffer = np.arange(8.0)
    assert optrace.check(record(shift, buffer[1:5], buffer[3:7]), shift)
    (a, b), _ = record(lambda a, b: None, buffer, buffer).arguments()
    assert a is b
    (a, b), _ = record(lambda a, b: None, buffer, buffer[:]).arguments()
    assert a is not b
    assert np.shares_memory(a, b)


def test_two_elements_of_a_60_gb_cache():
    cache = np.memmap("cache", np.float32, "w+", shape=15 * 10**9)
    ends = cache[:: cache.size - 1]
    ends[:] = 1, 2
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    case = record(lambda x: x * 2, ends)
    os.unlink("cache")
    assert case.path.stat().st_size < 1000
    assert case.arguments()[0][0].strides == ends.strides
    assert optrace.check(case, lambda x: x * 2)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000


def test_the_record_has_the_values_as_they_were_returned():
    with optrace.capture(2):
        y = optrace.op(np.negative)(np.ones(5000))
        y[:] = 7
    assert optrace.load()[0].result()[0] == -1


def test_a_weight_and_its_transpose_share_one_file_across_ops():
    weight = np.random.default_rng(0).random((64, 32))
    with optrace.capture(2):
        optrace.op("a")(lambda w: None)(weight)
        optrace.op("b")(lambda w: None)(weight.T)
    first, second = (next((case.path.parent / "data").iterdir()) for case in optrace.load())
    assert first.samefile(second)
    assert first.read_bytes() == weight.tobytes()


@pytest.mark.parametrize(
    "array", [np.ma.masked_array([1.0, 2.0], [0, 1]), np.array([{}, 1]), np.array(["a"]), np.zeros(2, "i4,f4")]
)
def test_what_cannot_be_kept_exactly_says_so(array):
    verdict = optrace.check(record(lambda x: None, array), lambda x: None)
    assert verdict.status == "skipped"
    assert "cannot be rebuilt" in verdict.reason
