"""Recording a Triton kernel, and finding the faults in others."""

import optrace
from support import cli, python, rows, statuses, write
from triton_support import write_kernels

KERNEL = """
{decorator}
@triton.heuristics({{"DTYPE": lambda args: tl.float32}})
@triton.jit
def add(x, y, out, count, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + at, mask=at < count).to(DTYPE) + tl.load(y + at, mask=at < count)
    tl.store(out + at, total, mask=at < {end})

if __name__ == "__main__":
    x, y, out = (torch.randn(100, device=DEVICE) for _ in range(3))
    add[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, y, out, 100, BLOCK=32, num_warps=2)
    assert torch.equal(out, x + y)
"""


def kernel(name, decorator="", end="count"):
    return write_kernels(name, KERNEL.format(decorator=decorator, end=end))


def test_the_hook_records_launches_that_replay_on_any_kernel(triton_backend):
    cli("run", "--mode", 2, "--hook", "triton", "--hook", "torch", "--ops", "add;aten.copy_x", kernel("kernel.py"))
    (case,) = optrace.load()
    assert (case.record.params, case.record.kwargs["BLOCK"]) == ({"grid": {"tuple": [4]}, "num_warps": 2}, 32)
    assert list(case.record.outcome.changed) == ["out"]
    assert "kernel.py:" in rows("log")[0]["site"]
    write("plain.py", "def add(x, y, out, count, **_): out.copy_(x + y)")
    assert statuses("--impl", "kernel.py") == statuses("--impl", "kernel.py", "--ref", "plain.py") == ["pass"]
    assert "last 4" in rows("replay", "--impl", kernel("short.py", end="96"), status=1)[0]["reason"]
    assert "after the end of out" in rows("replay", "--impl", kernel("long.py", end="128"), status=1)[0]["reason"]


def test_a_decorated_kernel(triton_backend):
    decorator = '@optrace.op("vector_add", args=OUT)'
    python(kernel("kernel.py", decorator), GEN_CASE=2)
    assert statuses("--impl", "kernel.py") == ["pass"]
    assert "unwritten" in rows("replay", "--impl", kernel("short.py", decorator, "96"), status=1)[0]["reason"]
