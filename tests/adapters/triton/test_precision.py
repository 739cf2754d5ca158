"""A kernel is allowed the error of TF32 only if its launch uses that."""

from support import python, rows
from triton_support import write_kernels

# Neither the interpreter nor the mock driver rounds, so the kernel drops the bits that a GPU's TF32 would.
KERNELS = """
@triton.jit
def load_as_tf32(pointer):
    return (tl.load(pointer).to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)

@triton.jit
def multiply(a, b, out, scale, PRECISION: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + at, scale * tl.dot(load_as_tf32(a + at), load_as_tf32(b + at), input_precision=PRECISION))

def launch(a, b, precision=None, scale=1.0):
    out = torch.empty(a.shape, device=a.device)
    multiply[(1,)](a.contiguous(), b.contiguous(), out, scale, precision)
    return out

class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, a, b):
        context.save_for_backward(a, b)
        return a @ b

    @staticmethod
    def backward(context, incoming):
        a, b = context.saved_tensors
        return launch(incoming, b.T), launch(a.T, incoming)

def default(a, b): return launch(a, b)
def ieee(a, b): return launch(a, b, "ieee")
def wrong(a, b): return launch(a, b, scale=1.02)
def without_triton(a, b): return a @ b * 1.001
def in_backward(a, b): return Product.apply(a, b)

if __name__ == "__main__":
    for name in ("default", "ieee", "wrong", "without_triton", "in_backward"):
        a, b = (torch.randn(32, 32, device=DEVICE, requires_grad=name == "in_backward") for _ in range(2))
        with optrace.capture(2):
            optrace.op(name)(lambda a, b: a @ b)(a, b)
    with open("reference.py", "w") as file:
        file.write("default = ieee = wrong = without_triton = in_backward = lambda a, b: a @ b")
"""


def test_only_a_compiled_dot_of_default_precision_is_allowed_tf32(triton_backend):
    python(write_kernels("kernel.py", KERNELS))
    verdicts = rows("replay", "--impl", "kernel.py", "--ref", "reference.py", status=1)
    with_tf32 = "fail" if triton_backend == "interpreter" else "pass"
    expected = dict.fromkeys(["ieee", "wrong", "without_triton"], "fail")
    assert {row["op"]: row["status"] for row in verdicts} == expected | {"default": with_tf32, "in_backward": with_tf32}
