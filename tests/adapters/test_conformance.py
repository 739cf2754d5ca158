"""What every adapter must do."""

import numpy as np
import pytest

import optrace
from optrace.model.dtypes import numpy_dtype
from optrace.model.record import Tensor
from optrace.runtime import adapters
from support import record

DTYPES = ["bool", "int8", "int64", "uint8", "float8_e4m3fn", "bfloat16", "float16", "float32", "float64", "complex64"]


@pytest.fixture(params=adapters.frameworks())
def framework(request):
    pytest.importorskip(request.param)
    return request.param


def made(framework, values):
    adapter = adapters.load(framework)
    storage = adapter.upload(np.frombuffer(bytearray(values.tobytes() + b"\0"), np.uint8), "cpu", False)
    return adapter.view(storage, Tensor(values.dtype.name, values.shape), 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_build_describe_and_read(framework, dtype, shape):
    values = np.arange(np.prod(shape)).reshape(shape).astype(numpy_dtype(dtype))
    adapter, tensor = adapters.load(framework), made(framework, values)
    adapter.sync(tensor)
    assert adapter.recognises(type(tensor))
    assert not adapter.recognises(list)
    described = adapter.describe(tensor)
    assert (described.dtype, described.shape, described.framework) == (dtype, shape, framework)
    assert adapter.read(tensor).tobytes() == values.tobytes()
    fingerprint = adapter.locate(tensor)[0]
    assert fingerprint[0] is type(tensor)
    assert {fingerprint} != {adapter.locate(made(framework, values[None]))[0]}


@pytest.mark.parametrize("other", adapters.frameworks())
def test_any_framework_can_judge_any_other(framework, other):
    pytest.importorskip(other)
    seen = []

    @optrace.implements("f", framework=other)
    def reference(x):
        seen.append(adapters.describe(x).framework)
        return x + x

    x = made(framework, np.arange(6, dtype=np.float32).reshape(2, 3))
    case = record(lambda x: x * 2, x[:, ::-1] if framework == "numpy" else x.T)
    assert optrace.check(case, lambda x: x * 2, ref=reference)
    assert not optrace.check(case, lambda x: x * 3, ref=reference)
    assert set(seen) == {other}
