"""The tests that every adapter must pass. An adapter teaches optrace the tensors of one framework.

Run them with `pytest --pyargs optrace.conformance`. They run on each installed adapter, and `-k NAME` chooses one.
`--optrace-device=D` builds the tensors on that device, and not on the CPU. A `Tensor` is optrace's description of a
tensor. A tensor's *summary* is the hashable tuple that the adapter's `locate` returns, beside the tensor's address.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import optrace
from optrace.adapter_api import MissingDtype, numpy_dtype
from optrace.model.protocols import Adapter, Array, Tensor
from optrace.runtime import adapters

_DTYPES = ["bool", "int8", "int64", "uint8", "float8_e4m3fn", "bfloat16", "float16", "float32", "float64", "complex64"]
_MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


@dataclass
class FrameworkUnderTest:
    """A framework, in which the tests build tensors through its adapter alone."""

    name: str
    device: str

    @property
    def adapter(self) -> Adapter:
        return adapters.load(self.name)

    def view(self, memory: Array, description: Tensor, start: int = 0) -> Any:
        """Return a tensor that fits the description, over a copy of the array's bytes, beginning at byte `start`."""
        # An adapter is never asked to upload 0 bytes.
        padded = np.frombuffer(bytearray(memory.tobytes() + b"\0"), np.uint8)
        try:
            is_shared_with_another_framework = False
            storage = self.adapter.upload(padded, self.device, is_shared_with_another_framework)
            return self.adapter.view(storage, description, start)
        except MissingDtype as error:
            pytest.skip(str(error))

    def build(self, values: Array) -> Any:
        """Return a row-major tensor with these values."""
        return self.view(values, Tensor(values.dtype.name, values.shape, device=self.device))

    def multiply(self, tensor: Any, factor: int) -> Any:
        return self.build(self.adapter.read(tensor) * factor)


@pytest.fixture(params=adapters.supported_frameworks())
def framework(request: pytest.FixtureRequest) -> FrameworkUnderTest:
    pytest.importorskip(request.param)
    device = request.config.getoption("optrace_device", None) or "cpu"
    return FrameworkUnderTest(request.param, device)


@pytest.mark.parametrize("dtype", _DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)], ids=["scalar", "empty", "matrix"])
def test_a_tensor_is_described_and_read_as_it_was_built(
    framework: FrameworkUnderTest, dtype: str, shape: tuple[int, ...]
) -> None:
    values = np.arange(np.prod(shape)).reshape(shape).astype(numpy_dtype(dtype))
    adapter = framework.adapter
    tensor = framework.build(values)
    adapter.sync(tensor)
    assert adapter.recognises(type(tensor))
    assert not adapter.recognises(list)
    description = adapter.describe(tensor)
    assert (description.dtype, description.shape, description.framework) == (dtype, shape, framework.name)
    assert adapter.read(tensor).tobytes() == values.tobytes()
    summary, _ = adapter.locate(tensor)
    summary_of_other_shape, _ = adapter.locate(framework.build(values[None]))
    assert summary[0] is type(tensor)
    assert len({summary, summary_of_other_shape}) == 2  # They must be hashable, and must differ.


@pytest.mark.parametrize(
    ("strides", "first_element", "expected"),
    [((1, 2), 0, [[0, 2], [1, 3]]), ((3, 1), 1, [[1, 2], [4, 5]]), ((0, 1), 2, [[2, 3], [2, 3]])],
    ids=["transposed", "sliced", "broadcast"],
)
def test_a_view_follows_its_strides_and_its_start(
    framework: FrameworkUnderTest, strides: tuple[int, ...], first_element: int, expected: list[list[int]]
) -> None:
    description = Tensor("float32", (2, 2), strides, device=framework.device)
    tensor = framework.view(_MATRIX, description, first_element * _MATRIX.itemsize)
    assert framework.adapter.read(tensor).tolist() == expected


def test_tensors_with_equal_summaries_have_equal_descriptions(framework: FrameworkUnderTest) -> None:
    memory = np.zeros(16, np.float32)
    description_by_summary: dict[object, Tensor] = {}
    for dtype in ("float32", "int32"):
        for strides in ((2, 1), (1, 2)):
            for start in (0, memory.itemsize):
                tensor = framework.view(memory, Tensor(dtype, (2, 2), strides, device=framework.device), start)
                summary, _ = framework.adapter.locate(tensor)
                description = framework.adapter.describe(tensor)
                assert description_by_summary.setdefault(summary, description) == description


def test_a_recorded_call_is_judged_by_its_result_and_by_a_reference_in_numpy(
    framework: FrameworkUnderTest, tmp_path: Path
) -> None:
    def double(x: Any) -> Any:
        return framework.multiply(x, 2)

    def triple(x: Any) -> Any:
        return framework.multiply(x, 3)

    @optrace.implements("double", framework="numpy")
    def double_in_numpy(x: Array) -> Array:
        assert isinstance(x, np.ndarray)
        return x + x

    transposed = framework.view(_MATRIX, Tensor("float32", (3, 2), (1, 3), device=framework.device))
    with optrace.capture(2, dir=tmp_path):
        optrace.op("double")(double)(transposed)
    (case,) = optrace.load(tmp_path)
    for reference in (None, double_in_numpy):
        assert optrace.check(case, double, ref=reference)
        assert optrace.check(case, triple, ref=reference).status == "fail"
