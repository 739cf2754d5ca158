"""PyTorch's settings that change results."""

import pytest

from optrace import check
from support import record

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
