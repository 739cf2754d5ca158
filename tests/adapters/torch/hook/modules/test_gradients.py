"""The gradient that comes back to a module's outputs."""

import pytest

import optrace
from recording_support import logged_calls, logged_ops
from support import cli

torch = pytest.importorskip("torch")

from layer_support import MLP, record_modules, seeded  # noqa: E402


def test_the_gradient_of_each_output_is_recorded_with_its_path():
    mlp, x = seeded(MLP)
    folder = record_modules(lambda: (mlp(x) * 3).sum().backward())
    paths = [call["module"] for call in logged_calls(folder) if call["op"].endswith(".backward")]
    assert paths == ["down (backward)", "MLP (backward)", "act (backward)", "up (backward)"]
    (case,) = optrace.load(folder, ops="ReLU.backward")
    torch.testing.assert_close(case.result(), torch.full((2, 8), 3.0) @ mlp.down.weight)
    assert "Left out 4 cases of taps and gradients" in cli("replay", folder).stdout


def test_each_of_several_outputs_is_named():
    cell = torch.nn.LSTMCell(2, 3)

    def train():
        hidden, state = cell(torch.ones(1, 2))
        (2 * hidden.sum() + state.sum()).backward()

    cases = {case.record.params["output"]: case for case in optrace.load(record_modules(train), ops="*.backward")}
    assert cases.keys() == {"result[0]", "result[1]"}
    assert cases["result[0]"].result().tolist() == [[2, 2, 2]]


@pytest.mark.parametrize("inplace", [False, True])
def test_an_output_gets_one_gradient_though_it_is_a_view_that_is_changed_in_place(inplace):
    linear, x = seeded(lambda: torch.nn.Linear(8, 4))
    batch = x[None]
    folder = record_modules(lambda: torch.nn.ReLU(inplace)(linear(batch)).sum().backward())
    assert logged_ops(folder).count("Linear.backward") == 1
    (case,) = optrace.load(folder, ops="Linear.backward")
    assert torch.equal(case.result(), (linear(batch) > 0).float())


def test_a_backward_pass_after_the_block_is_not_recorded():
    mlp, x = seeded(MLP)
    with optrace.capture(1, hooks=["modules"], ops="MLP*"):
        y = mlp(x)
    y.sum().backward()
    assert logged_ops() == ["MLP"]


def test_modules_and_gradients_are_recorded_on_any_device(device):
    mlp, x = seeded(MLP)
    mlp.to(device)
    folder = record_modules(lambda: mlp(x.to(device)).sum().backward(), ops="MLP*")
    assert logged_ops(folder) == ["MLP", "MLP.backward"]
    (case,) = optrace.load(folder, ops="MLP")
    assert optrace.check(case, MLP)
