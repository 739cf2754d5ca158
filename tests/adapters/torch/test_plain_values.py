"""PyTorch's values that are not tensors."""

import pytest

from support import python, statuses, write

pytest.importorskip("torch")


def test_a_modules_forward_replays_in_a_new_process():
    model = """
        import optrace, torch
        from torch import nn

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3))
                self.act, self.gain = nn.functional.gelu, nn.Parameter(torch.randn(1))

            @optrace.op
            def forward(self, x):
                return self.act(self.layers(x)) * self.gain

        if __name__ == "__main__":
            Block()(torch.randn(2, 2, 5, 5)).sum().backward()
            Block().eval()(torch.randn(2, 2, 5, 5))
    """
    python(write("model.py", model), GEN_CASE=2)
    assert statuses("--impl", "model.py", "--criteria", "exact") == ["pass"] * 2
    write("wrong.py", open("model.py").read().replace("self.act(", "torch.relu("))  # noqa: SIM115
    assert statuses("--impl", "wrong.py", status=1) == ["fail"] * 2
