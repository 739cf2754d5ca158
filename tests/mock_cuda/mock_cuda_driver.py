"""Importing this module makes Triton compile for an H100, and launch through the mock driver in `libcuda.c`.

The compiler and the launcher are Triton's own. The mock driver runs no code, so after each launch Triton's interpreter
computes the results, on tensors in host memory.
"""

import ctypes
import os
from unittest.mock import patch

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher
from triton.runtime.interpreter import GridExecutor, InterpretedFunction
from triton.runtime.jit import JITFunction

_LEADING_ARGUMENTS = 6  # a stream, the code, two kinds of metadata and two hooks


class InterpretingLauncher(CudaLauncher):
    def __init__(self, source, metadata):
        super().__init__(source, metadata)
        self.source = source

    def __call__(self, x, y, z, *arguments):
        super().__call__(x, y, z, *arguments)
        args = arguments[_LEADING_ARGUMENTS:]
        args = [self.source.constants.get((position,), value) for position, value in enumerate(args)]
        kernel = InterpretedFunction(self.source.fn.fn)
        with patch.object(JITFunction, "__call__", _interpret_call):
            GridExecutor(kernel.rewrite(), kernel.arg_names, (x, y, z))(*args)


def _interpret_call(jitted, *args, **kwargs):
    return InterpretedFunction(jitted.fn).rewrite()(*args, **kwargs)


class MockDriver(CudaDriver):
    """Triton's driver for NVIDIA, without the questions that it would put to `torch.cuda`."""

    def __init__(self):
        super().__init__()
        self.launcher_cls = InterpretingLauncher
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0
        self.get_device_capability = lambda device: (9, 0)

    def get_active_torch_device(self):
        return torch.device("cpu")


ctypes.CDLL(os.path.join(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so.1"))  # Later look-ups by name now find it.
triton.runtime.driver.set_active(MockDriver())
