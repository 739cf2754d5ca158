"""The arguments that are Triton's own, and tuples."""

from support import python, rows
from triton_support import write_kernels

PROGRAM = """
from typing import NamedTuple

class Pair(NamedTuple):
    first: object
    second: object

@triton.jit
def activation(x):
    return {activation}

@optrace.op(args=OUT)
@triton.jit
def activated(x, out, FUNCTION: tl.constexpr):
    at = tl.arange(0, 8)
    tl.store(out + at, FUNCTION(tl.load(x + at)))

@optrace.op
def host_function(x, function, dtype):
    out = torch.empty_like(x)
    activated[(1,)](x, out, function)
    return out * dtype.primitive_bitwidth

@optrace.op(args=OUT)
@triton.jit
def tuples(inputs, pair, out, FUNCTIONS: tl.constexpr):
    at = tl.arange(0, 8)
    total = tl.load(inputs[0] + at) * inputs[1] + tl.load(pair.first + at) * pair.second
    tl.store(out + at, FUNCTIONS[0](total))

@optrace.op(args=OUT)
@triton.jit
def bits(x, out, SHIFT: tl.constexpr):
    at = tl.arange(0, 8)
    tl.store(out.to(x.dtype) + at, tl.load(x + at) >> SHIFT)

if __name__ == "__main__":
    x, out = torch.randn(8, device=DEVICE), torch.empty(8, device=DEVICE)
    activated[(1,)](x, out, activation)
    activated[[torch.tensor(1)]](x, out, FUNCTION=tl.sigmoid)
    host_function(x, activation, tl.float16)
    tuples[(1,)]((x, 2.0), Pair(x + 1, 3.0), out, (activation,))
    bits[(1,)](triton.reinterpret(x, tl.int32), out, SHIFT=1)
"""


def test_functions_types_and_tuples_are_recorded_and_replay_uses_the_implementations_functions(triton_backend):
    python(write_kernels("kernel.py", PROGRAM.format(activation="tl.maximum(x, 0)")), GEN_CASE=2)
    assert [(row["status"], row["reason"]) for row in rows("replay", "--impl", "kernel.py")] == [("pass", "")] * 5
    other = write_kernels("other.py", PROGRAM.format(activation="tl.minimum(x, 0)"))
    failed = [row["op"] for row in rows("replay", "--impl", other, status=1) if row["status"] == "fail"]
    assert sorted(failed) == ["activated", "host_function", "tuples"]
