"""The weights of nested modules: stored once, and exact in the case of each module."""

from pathlib import Path

import pytest

import optrace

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


class Negating(torch.nn.Module):
    """A module that changes a weight three levels below it, in a way that PyTorch does not count."""

    def __init__(self, is_before_call, is_after_call):
        super().__init__()
        self.inner = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(8, 96)))
        self.is_before_call = is_before_call
        self.is_after_call = is_after_call

    def forward(self, x):
        if self.is_before_call:
            self.inner[0][0].weight.data.neg_()
        y = self.inner(x)
        if self.is_after_call:
            self.inner[0][0].weight.data.neg_()
        return y


def test_a_weight_is_stored_once_at_any_depth():
    model, x = seeded(Model)
    weight = model.layers[0].mlp.up.weight.detach().numpy().tobytes()
    cases_of(model, x)
    files = [path for path in Path().glob("*/gen_case/*/data/*") if path.read_bytes() == weight]
    assert len(files) == 4 and len({path.stat().st_ino for path in files}) == 1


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


@pytest.mark.parametrize(("before", "after"), [(True, False), (False, True), (True, True)])
def test_an_uncounted_write_far_above_a_weight_is_exact_at_every_level(before, after):
    cases = cases_of(*seeded(lambda: torch.nn.Sequential(Negating(before, after))))
    assert len(cases) == 5
    assert all(optrace.check(case, lambda self, x: self.forward(x)) for case in cases)
    assert sum(bool(case.record.outcome.changed) for case in cases) == (0 if before and after else 2)
