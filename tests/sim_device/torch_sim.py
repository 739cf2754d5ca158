"""A PyTorch device for tests, called "sim". It runs on the CPU, and has the habits of a GPU that break careless code.

- The host cannot read its memory: following a tensor's `data_ptr()` is a segmentation fault.
- New memory is zero at first, and freed memory is handed out again with its old values.
- A `non_blocking` copy to the host arrives only when the host next waits for the device.
- The backward pass runs on autograd's own thread.
- An illegal access is reported at the next wait, and every later kernel, copy and wait raises too.
- There are two devices and a current one. A call may not mix devices, and the ops for the CPU alone are missing.
- As on CUDA, `layer_norm` saves its statistics in float32, `log_sigmoid` saves no buffer, and an LSTM has fused cells.

This module is also `torch.sim`. With this folder on the path, `import torch` calls `register`, through the entry
point in `torch_sim-0.dist-info`, as it does for a vendor's backend. The rest of the device is in torch_sim.cpp.
"""

import ctypes
import fcntl
import hashlib
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_suffix(".cpp")
_AUTOCAST_OPS = ("mm", "addmm", "bmm", "matmul", "linear", "conv2d")
_registrations = []  # PyTorch drops a library's kernels when the library is freed.


@cache
def register():
    """Add the device to PyTorch. This must come before the first backward pass, which starts the devices' threads."""
    _native()
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", sys.modules[__name__])
    aten, all_ops = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _registrations.extend([aten, all_ops])
    all_ops.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _AUTOCAST_OPS:
        aten.impl(name, partial(_run_in_autocast_dtype, getattr(torch.ops.aten, name).default), "AutocastPrivateUse1")
    aten.impl("native_layer_norm", _layer_norm, "PrivateUse1")
    aten.impl("native_layer_norm_backward", _layer_norm_backward, "PrivateUse1")
    aten.impl("log_sigmoid_forward", lambda x: (-torch.nn.functional.softplus(-x), x.new_empty(0)), "PrivateUse1")
    aten.impl("log_sigmoid_backward", lambda grad, x, buffer: grad * torch.sigmoid(-x), "PrivateUse1")
    aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "PrivateUse1")
    aten.impl("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward, "PrivateUse1")


@cache
def _native():
    """Return the C++ half. It is compiled once for each version of its source and of PyTorch, and kept."""
    version = hashlib.sha256(_SOURCE.read_bytes() + torch.__file__.encode() + torch.__version__.encode()).hexdigest()
    library = Path.home() / ".cache/optrace-tests" / f"torch_sim-{version[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(library.with_suffix(".part")).rename(library)
    return ctypes.CDLL(str(library))


def _compile(target):
    home = Path(torch.__file__).parent
    options = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    subprocess.run(["c++", *options, _SOURCE, "-o", target, "-lc10", "-ltorch_cpu"], check=True)
    return target


# Controls for tests


def fault():
    """Act as if the last kernel had made an illegal memory access."""
    _native().sim_fault()


def stay_busy(seconds):
    """Act as if a kernel had been queued that takes this long. It returns at once, and the next wait takes the time."""
    _native().sim_stay_busy(ctypes.c_double(seconds))


def imitate_mps():
    """Refuse float64, and make new tensors' addresses handles that lie close together whatever their sizes."""
    _native().sim_imitate_mps()


def host_address(tensor):
    """Return where the tensor's first element really is, so that a test's kernel can use a raw pointer."""
    bytes_at = _native().sim_bytes_at
    bytes_at.restype = ctypes.c_void_p
    return bytes_at(ctypes.c_void_p(tensor.untyped_storage().data_ptr())) + tensor.storage_offset() * tensor.itemsize


def reset():
    """Undo the other controls, so that the next test in this process gets a healthy device."""
    _native().sim_reset()


# Kernels that the CPU does not have, or has with other conventions than CUDA


def _run_in_autocast_dtype(op, *args, **kwargs):
    def cast(value):
        is_float32 = isinstance(value, torch.Tensor) and value.dtype == torch.float32
        return value.to(torch.get_autocast_dtype("sim")) if is_float32 else value

    with torch.autocast("sim", enabled=False, dtype=torch.get_autocast_dtype("sim")):
        return op(*map(cast, args), **kwargs)


def _layer_norm(x, shape, weight, bias, eps):
    """Return the result, and the statistics in at least float32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, list(range(-len(shape), 0)), correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    result = (wide - mean) * rstd * (1 if weight is None else weight) + (0 if bias is None else bias)
    return result.to(x.dtype).contiguous(), mean, rstd


def _layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
    if mean.dtype != torch.promote_types(x.dtype, torch.float32):
        raise RuntimeError(f"expected the mean as Float, but found {mean.dtype}")
    axes = list(range(-len(shape), 0))
    grad, normalised = grad.to(mean.dtype), (x - mean) * rstd
    scaled = grad if weight is None else grad * weight
    x_grad = rstd * (scaled - scaled.mean(axes, True) - normalised * (scaled * normalised).mean(axes, True))
    return (
        x_grad.to(x.dtype).contiguous() if wanted[0] else None,
        (grad * normalised).reshape(-1, *shape).sum(0).to(weight.dtype) if wanted[1] else None,
        grad.reshape(-1, *shape).sum(0).to(bias.dtype) if wanted[2] else None,
    )


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    admit, keep, candidate, emit = gates.chunk(4, 1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    new_cell = keep * cell + admit * candidate
    return emit * new_cell.tanh(), new_cell, torch.cat([admit, keep, candidate, emit], 1)


def _lstm_cell_backward(hidden_grad, cell_grad, cell, new_cell, gates, has_bias):
    admit, keep, candidate, emit = gates.chunk(4, 1)
    hidden_grad = torch.zeros_like(cell) if hidden_grad is None else hidden_grad
    total = hidden_grad * emit * (1 - new_cell.tanh() ** 2) + (0 if cell_grad is None else cell_grad)
    gate_grads = [
        total * candidate * admit * (1 - admit),
        total * cell * keep * (1 - keep),
        total * admit * (1 - candidate**2),
        hidden_grad * new_cell.tanh() * emit * (1 - emit),
    ]
    gates_grad = torch.cat(gate_grads, 1)
    return gates_grad, total * keep, gates_grad.sum(0) if has_bias else None


# What PyTorch asks of a device's module. Random ops draw from the CPU's generator.


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Do nothing. Without this function, PyTorch 2.9 takes the device for unused, and never waits for it."""


def _is_in_bad_fork():
    return False


def device_count():
    return 2


def current_device():
    return torch.accelerator.current_device_index()


def synchronize(device=None):
    torch.accelerator.synchronize(device)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed):
    pass


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)
