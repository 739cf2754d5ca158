"""A kernel is judged at a lower precision only where the case allows one."""

import json

import numpy as np
import pytest

import optrace
from optrace import Arg, check
from replay_support import normal
from support import record


def test_the_precision_that_onchip_dtype_declares():
    def in_half(x, w):
        return (x.astype(np.float16) @ w.astype(np.float16)).astype(np.float32)

    x, w = normal(16, 64), normal(64, 16) + 1
    declared = record(optrace.op(args={"x": Arg(onchip_dtype="float16")})(lambda x, w: x @ w), x, w)
    assert check(declared, in_half)
    assert check(declared, lambda x, w: in_half(x[:, 1:], w[1:])).status == "fail"
    assert check(record(lambda x, w: x @ w, x, w), in_half).status == "fail"


def to_tf32(x):
    import torch

    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def as_if_recorded_on(device, precisions, function, op):
    """Return the case of a call on the CPU, edited to say that it ran on this device with these settings."""
    with optrace.capture(2, hooks=["torch"], ops=op):
        function()
    (case,) = optrace.load()
    content = json.loads(case.path.read_text())
    for tensor in (*content["tensors"].values(), *content["outcome"]["tensors"].values()):
        tensor["device"] = device
    case.path.write_text(json.dumps(content | {"state": {"torch": {"fp32_precision": precisions}}}))
    return optrace.load()[0]


@pytest.mark.parametrize(
    ("device", "precisions", "is_allowed"),
    [("cuda:0", {}, True), ("cuda:0", {"cuda.conv": "ieee"}, False), ("cpu", {}, False)],
)
def test_tf32_in_a_convolution(device, precisions, is_allowed):
    torch = pytest.importorskip("torch")
    convolve = torch.ops.aten.convolution.default
    x, w = torch.from_numpy(normal(1, 16, 12, 12)), torch.from_numpy(normal(16, 16, 3, 3))
    case = as_if_recorded_on(device, precisions, lambda: torch.conv2d(x, w), "aten.convolution")
    assert check(case, lambda x, w, *rest: convolve(to_tf32(x), to_tf32(w), *rest), device="cpu").passed == is_allowed
    assert not check(case, lambda x, w, *rest: convolve(to_tf32(x), to_tf32(w * 1.01), *rest), device="cpu")


@pytest.mark.parametrize(("precisions", "is_allowed"), [({}, False), ({"cuda.matmul": "tf32"}, True)])
def test_tf32_in_a_matrix_product(precisions, is_allowed):
    torch = pytest.importorskip("torch")
    a, b = torch.from_numpy(normal(32, 64)), torch.from_numpy(normal(64, 32))
    case = as_if_recorded_on("cuda:0", precisions, lambda: a @ b, "aten.mm")
    assert check(case, lambda a, b: to_tf32(a) @ to_tf32(b), device="cpu").passed == is_allowed
