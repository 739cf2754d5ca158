"""The ops that the torch hook cannot see are named."""

import pytest

from support import cli, write

pytest.importorskip("torch")

PROGRAM = """
    import torch
    from torch.nn.attention.flex_attention import flex_attention

    x = torch.ones(1, 1, 4, 16)
    torch.cond(x.sum() > 0, torch.erf, torch.tanh, (x,))
    flex_attention(x, x, x)
    torch.compile(lambda a: a @ a)(torch.ones(4, 4))  # Inductor needs no C++ compiler for this.
"""


def test_higher_order_ops_and_compiled_code_are_named():
    summary = cli("run", "--mode", 2, "--hook", "torch", write("program.py", PROGRAM)).stderr
    for name in ("PyTorch's cond", "PyTorch's flex_attention", "the kernels of torch.compile"):
        assert name in summary
