"""The weights of nested modules: stored once, seldom hashed, and still exact."""

from pathlib import Path

import pytest

import optrace
from optrace.store import values

torch = pytest.importorskip("torch")

from layer_support import Model, cases_of, seeded  # noqa: E402


class Decaying(torch.nn.Linear):
    def forward(self, x):
        self.weight.data *= 0.5  # PyTorch does not count this write.
        return super().forward(x)


class Clamping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Sequential(torch.nn.Linear(8, 96))

    def forward(self, x):
        self.inner[0].weight.clamp_(min=0)
        return self.inner(x)


def test_a_weight_is_stored_once_and_hashed_twice_at_any_depth(monkeypatch):
    model, x = seeded(Model)
    weight = model.layers[0].mlp.up.weight.detach().numpy().tobytes()
    hashed = []
    digest = values.digest
    monkeypatch.setattr(values, "digest", lambda data: hashed.append(bytes(data)) or digest(data))
    cases_of(model, x)
    files = [path for path in Path().glob("*/gen_case/*/data/*") if path.read_bytes() == weight]
    assert len(files) == 4 and len({path.stat().st_ino for path in files}) == 1
    assert hashed.count(weight) == 2


def test_a_weight_that_forward_changes_is_exact_at_every_level():
    layer, x = seeded(lambda: Decaying(8, 96))
    inner = torch.nn.Sequential(layer)
    cases = cases_of(torch.nn.Sequential(inner, torch.nn.Linear(96, 8), inner), x)
    cases = [case for case in cases if case.op != "Linear"]
    assert len(cases) == 5
    for case in cases:
        assert len(case.record.outcome.changed) == 1
        assert optrace.check(case, lambda self, x: self.forward(x))


def test_a_weight_that_a_parent_changes_is_exact_in_its_children():
    cases = cases_of(*seeded(Clamping))
    assert {case.op: bool(case.record.outcome.changed) for case in cases} == {
        "Clamping": True,
        "Sequential": False,
        "Linear": False,
    }
    assert all(optrace.check(case, lambda self, x: self.forward(x)) for case in cases)
