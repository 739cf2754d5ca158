"""PyTorch's settings that change results."""

from contextlib import contextmanager

import pytest

import optrace
from optrace import check
from support import python, record

torch = pytest.importorskip("torch")


def test_autocast_and_tf32_are_part_of_the_signature_and_restored():
    def product(a):
        return a @ a

    a = torch.randn(8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        case = record(product, a)
    assert case.result().dtype == torch.bfloat16
    assert check(case, product)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        rounded = record(product, a)
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    assert len({case.signature, rounded.signature, record(product, a).signature}) == 3


@contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def current_settings():
    return (
        torch.is_autocast_enabled("cpu"),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.backends.cuda.matmul.fp32_precision == "tf32",
        torch.backends.cudnn.conv.fp32_precision == "tf32",
        torch.backends.cudnn.rnn.fp32_precision == "tf32",
    )


CALLERS_SETTINGS = {
    "autocast": lambda: torch.autocast("cpu"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "default dtype": lambda: default_dtype(torch.float64),
    "TF32 for matmul": lambda: setting(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "TF32 for all": lambda: setting(torch.backends, "fp32_precision", "tf32"),
    "no TF32 in cuDNN": lambda: setting(torch.backends.cudnn, "allow_tf32", False),
}


@pytest.mark.parametrize("name", CALLERS_SETTINGS)
def test_the_callers_settings_do_not_reach_the_kernel(name):
    seen = []

    def kernel(x, weight):
        seen.append((*current_settings(), torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))
        return x.mul_(2) @ weight + torch.ones(4)

    case = record(kernel, torch.ones(4, 4), torch.ones(4, 4, requires_grad=True))
    outside = current_settings()
    with CALLERS_SETTINGS[name]():
        inside = current_settings()
        assert check(case, kernel)
        assert current_settings() == inside
    assert current_settings() == outside
    assert set(seen) == {seen[0]}


def test_a_recorded_setting_is_not_mixed_with_the_callers():
    with torch.no_grad():
        case = record(lambda a: a @ a, torch.ones(4, 4))
    with torch.autocast("cpu"):
        assert check(case, lambda a: a @ a)


def test_autocast_on_mps_is_recorded():
    """PyTorch's quick test for autocast on any device overlooks MPS. The program pretends that this build has MPS."""
    program = """if True:
        import torch
        torch.backends.mps.is_built = lambda: True
        import optrace
        negate = optrace.op(torch.neg)
        for is_enabled in (False, True):
            torch.set_autocast_enabled("mps", is_enabled)
            negate(torch.ones(2))
    """
    python("-c", program, GEN_CASE=1)
    states = [case.record.state.get("torch", {}).get("autocast") for case in optrace.load()]
    assert sorted(states, key=bool) == [None, {"mps": "float16"}]


@pytest.mark.parametrize(("precision", "status"), [("highest", "fail"), ("high", "pass")])
def test_a_device_may_use_tf32_only_if_the_recorded_program_allowed_it(accelerator, precision, status):
    def in_tf32(tensor):
        return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    program = f"""if True:
        import torch, optrace
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("{precision}")
        optrace.op("gemm")(lambda a, b: a @ b)(torch.randn(64, 256), torch.randn(256, 64))
    """
    python("-c", program, GEN_CASE=2)
    (case,) = optrace.load()
    assert check(case, lambda a, b: in_tf32(a) @ in_tf32(b), device=accelerator).status == status


@pytest.mark.parametrize(("layer", "on_cuda"), [(torch.nn.Conv1d(4, 4, 3), "tfloat32"), (torch.nn.Linear(8, 8), None)])
def test_a_module_that_holds_a_convolution_may_use_the_default_tf32_of_cudnn(layer, on_cuda):
    from optrace_adapters.torch.state import compute_dtype

    with optrace.capture(2, hooks=["modules"], ops="Sequential"):
        torch.nn.Sequential(layer)(torch.randn(2, 4, 8))
    (case,) = optrace.load("gen_case", ops="Sequential")
    assert compute_dtype(case.record, "cuda:0") == on_cuda
    assert compute_dtype(case.record, "cpu") is None
