"""Running one test body on the CPU, on the simulated device "sim" (see sim_device/torch_sim.py), and on CUDA.

A test that takes the fixture `device` runs on all three, one that takes `accelerator` on the last two, and one that
takes `sim` on the simulated device alone. Each fixture is the device's name. Processes that the test starts have the
device too, so `cli("replay", "--device", device)` works.

PyTorch allows a process only one kind of accelerator. So where there is a GPU, the tests on "sim" are skipped.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import write

_SIM_FOLDER = Path(__file__).with_name("sim_device")
_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", "sim", _CUDA])
def device(request):
    return _make_ready(request.param, request)


@pytest.fixture(params=["sim", _CUDA])
def accelerator(request):
    return _make_ready(request.param, request)


@pytest.fixture
def sim(monkeypatch):
    torch = pytest.importorskip("torch")
    if torch.cuda.is_available():
        pytest.skip("CUDA is this machine's accelerator; hide it with CUDA_VISIBLE_DEVICES=")
    monkeypatch.setenv("PYTHONPATH", str(_SIM_FOLDER), prepend=os.pathsep)
    yield "sim"
    torch.sim.reset()


def _make_ready(name, request):
    torch = pytest.importorskip("torch")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.getfixturevalue("sim") if name == "sim" else name


def register_sim_if_needed(tests):
    """Add "sim" to PyTorch in this process, if one of the tests may use it. After a backward pass it is too late."""
    is_needed = any({"device", "accelerator", "sim"}.intersection(getattr(test, "fixturenames", ())) for test in tests)
    if is_needed and find_spec("torch") and not import_module("torch").cuda.is_available():
        sys.path.append(str(_SIM_FOLDER))
        import_module("torch_sim").register()
        sys.path.remove(str(_SIM_FOLDER))  # Worker processes of other tests inherit the path.


def write_faults_module():
    """Write `faults.py`, whose `access_illegal_memory(tensor)` does that on the tensor's device.

    Call that function only in a subprocess: it kills the process on the CPU, and leaves CUDA unusable.
    """
    write(
        "faults.py",
        """
        import ctypes
        import torch

        def access_illegal_memory(tensor):
            if tensor.is_cpu:
                ctypes.string_at(8)
            elif tensor.is_cuda:
                with torch._C._DisableTorchDispatch():
                    tensor.new_zeros(1)[torch.full((1,), 1 << 40, device=tensor.device)]
            else:
                torch.sim.fault()
        """,
    )
