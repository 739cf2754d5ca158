"""Running one test body in Triton's interpreter, compiled over a mock driver, and on a GPU.

A test takes the fixture `triton_backend`, or `mock_driver` for the mock alone. It writes its kernels with
`write_kernels`, and runs them in subprocesses, because Triton chooses its mode when it is imported.
"""

import json
import subprocess
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import write

_MOCK_FOLDER = Path(__file__).with_name("mock_cuda")

_HEADER = """
import os

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import optrace

if os.environ["TRITON_TEST_BACKEND"] == "mock":
    import mock_cuda_driver
DEVICE = "cuda" if os.environ["TRITON_TEST_BACKEND"] == "cuda" else "cpu"
OUT = {"out": optrace.Arg(role="out")}
torch.manual_seed(0)

def in_order(launch, quantiles):
    '''Stands in for an autotuner's timer, which the interpreter lacks. Each config seems quicker than the last.'''
    launch()
    in_order.seconds /= 2
    return [in_order.seconds] * len(quantiles)

in_order.seconds = 1.0
"""


@pytest.fixture(scope="session")
def mock_library_folder(tmp_path_factory):
    """The folder of the compiled mock of `libcuda.so.1`. It also holds Triton's cache, for all tests."""
    folder = tmp_path_factory.mktemp("mock_cuda")
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    options = ["-shared", "-fPIC", f"-I{headers}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *options, _MOCK_FOLDER / "libcuda.c", "-o", folder / "libcuda.so.1"], check=True)
    return folder


@pytest.fixture
def mock_driver(monkeypatch, request):
    """Make Triton compile for an H100 and launch through the mock driver, in the processes that the test starts."""
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    folder = request.getfixturevalue("mock_library_folder")
    monkeypatch.setenv("TRITON_TEST_BACKEND", "mock")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(folder))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(_MOCK_FOLDER), prepend=":")


@pytest.fixture(params=["interpreter", "mock", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_backend(request, monkeypatch):
    return _choose_backend(request, monkeypatch)


@pytest.fixture(params=["mock", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_compiler(request, monkeypatch):
    """Like `triton_backend`, without the interpreter."""
    return _choose_backend(request, monkeypatch)


def _choose_backend(request, monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if request.param == "mock":
        request.getfixturevalue("mock_driver")
    monkeypatch.setenv("TRITON_TEST_BACKEND", request.param)
    monkeypatch.setenv("TRITON_INTERPRET", "1" if request.param == "interpreter" else "0")
    return request.param


def write_kernels(path, source):
    """Write a module that has this source, after the usual imports and the names `DEVICE`, `OUT` and `in_order`."""
    return write(path, _HEADER + textwrap.dedent(source))


def take_launches():
    """Return what the mock driver was asked to launch since the last call of this function."""
    log = Path("launches.jsonl")
    launches = [json.loads(line) for line in log.read_text().splitlines()]
    log.unlink()
    return launches
