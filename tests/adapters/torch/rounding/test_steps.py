"""Splitting fused ops into steps."""

import pytest

from verdict_support import seeded, torch


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_scan_is_simulated_without_a_square_table(dtype):
    from optrace_adapters.torch.rounding import simulation_mode

    x = seeded(1 << 20, dtype=torch.bfloat16).abs().double()
    with simulation_mode({"kind": "rounding", "dtype": dtype, "seed": 0, "factor": 1}):
        result = x.cumsum(0)
    assert torch.allclose(result, x.cumsum(0), rtol=0.01)
