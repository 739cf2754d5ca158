"""What `--hook modules` records, and that the program does not notice it."""

import copy
import dataclasses
import pickle
from functools import partial
from pathlib import Path

import pytest

import optrace
from recording_support import logged_calls, logged_ops
from support import cli, write

torch = pytest.importorskip("torch")

from layer_support import MLP, Block, Model, cases_of, record_modules, seeded  # noqa: E402


def test_each_call_has_its_class_its_path_and_its_parent():
    block, x = seeded(Block)
    calls = logged_calls(record_modules(lambda: block(x)))
    assert [(call["op"], call["module"]) for call in calls] == [
        ("Block", "Block"),
        ("MLP", "mlp"),
        ("Linear", "mlp.up"),
        ("ReLU", "mlp.act"),
        ("Linear", "mlp.down"),
    ]
    assert [call["parent"] for call in calls[2:]] == [calls[1]["call"]] * 3
    assert calls[0]["file"] == __file__


def test_the_ops_inside_a_module_are_recorded_and_the_modules_inside_an_op_are_not():
    mlp, x = seeded(MLP)
    inner = optrace.op("inner")(lambda x: mlp(x))
    outer = torch.nn.Sequential(mlp)
    outer.register_forward_pre_hook(lambda _, args: inner(*args))
    ops = logged_ops(record_modules(lambda: torch.nn.Sequential(outer)(x), hooks=["modules", "torch"]))
    assert ops[:5] == ["Sequential", "inner", "Sequential", "MLP", "Linear"]
    assert ops.count("aten.addmm.default") == ops.count("Linear") == 2


def test_steps_and_modules_choose_among_the_calls():
    model, x = seeded(Model)
    folder = record_modules(lambda: [model(x) for _ in range(3)], 1, steps="1", modules="layers.1.mlp;-act", stats=True)
    calls = [(call["step"], call["module"]) for call in logged_calls(folder)]
    assert calls == [(1, "layers.1.mlp"), (1, "layers.1.mlp.up"), (1, "layers.1.mlp.down")]


def test_results_gradients_and_random_streams_stay_the_same():
    def train():
        model, x = seeded(lambda: torch.nn.Sequential(Model(), torch.nn.Dropout(), torch.nn.ReLU(inplace=True)))
        y = model(x)
        y.square().sum().backward()
        return [y, *(weight.grad for weight in model.parameters()), torch.rand(1)]

    expected = train()
    actual = []
    record_modules(lambda: actual.extend(train()))
    assert len(actual) == len(expected) and all(map(torch.equal, actual, expected))


@pytest.mark.filterwarnings("error")
def test_a_model_and_its_outputs_pickle_and_copy_as_before():
    model, x = seeded(Model)
    before = pickle.dumps(model)
    call_before = torch.nn.Module._call_impl
    with optrace.capture(2, hooks=["modules"]):
        y = model(x)
        assert pickle.dumps(model) == before
        assert torch.equal(pickle.loads(pickle.dumps(y)), y)
        duplicate = copy.deepcopy(model)
    assert torch.equal(duplicate(x), y)
    assert torch.nn.Module._call_impl is call_before


def test_forward_is_recorded_inside_the_hooks_and_a_replaced_result_after_them():
    relu = torch.nn.ReLU()
    relu.register_forward_pre_hook(lambda _, args: args[0] + 1)
    relu.register_forward_hook(lambda _, args, result: result * 2)
    forward, hooks = sorted(cases_of(relu, torch.ones(1)), key=lambda case: case.op)
    assert (forward.op, forward.result().item()) == ("ReLU", 2)
    assert (hooks.op, hooks.result().item()) == ("ReLU.hooks", 4)
    assert optrace.check(forward)


def test_a_hook_that_only_looks_adds_no_call():
    relu = torch.nn.ReLU()
    seen = []
    relu.register_forward_hook(lambda _, args, result: seen.append(result))
    assert [case.op for case in cases_of(relu, torch.ones(1))] == ["ReLU"]
    assert len(seen) == 1


def test_an_exception_reaches_the_program():
    with optrace.capture(2, hooks=["modules"]), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        MLP()(torch.ones(3))
    assert {case.status for case in optrace.load()} == {"raised"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_calls_without_values_are_left_out():
    mlp, x = seeded(MLP)
    with optrace.capture(2, hooks=["modules"]):
        torch.fx.symbolic_trace(mlp)
        torch.jit.trace(mlp, x, check_trace=False)
        copy.deepcopy(mlp).to("meta")(x.to("meta"))
    assert logged_ops() == []


def test_a_layer_keeps_its_outputs_though_a_weight_cannot_be_read():
    linear, x = seeded(lambda: torch.nn.Linear(8, 2))
    linear.register_buffer("mask", torch.eye(2).to_sparse())
    (case,) = cases_of(linear, x)
    assert torch.equal(case.result(), linear(x))


def test_the_command_records_threads_and_names_compiled_modules():
    program = """
        import threading, torch
        thread = threading.Thread(target=torch.nn.Tanh(), args=[torch.ones(1)])
        thread.start()
        thread.join()
        compiled = torch.compile(torch.nn.Sequential(torch.nn.ReLU()), backend="eager", fullgraph=True)
        print(compiled(torch.ones(1)).item())
    """
    done = cli("run", "--hook", "modules", write("program.py", program))
    assert done.stdout == "1.0\n"
    assert logged_ops() == ["Tanh", "OptimizedModule"]
    assert "could not see ReLU inside torch.compile" in done.stderr


def test_the_summary_says_if_the_program_never_imported_torch():
    assert "never imported torch" in cli("run", "--hook", "modules", "-c", "pass").stderr


def test_a_compiled_module_is_named_in_each_block_that_runs_it():
    mlp, x = seeded(MLP)
    function = torch.compile(lambda x: mlp(x), backend="eager", fullgraph=True)
    module = torch.compile(mlp, backend="eager", fullgraph=True)
    module(x)
    for compiled in (function, function, module):
        (log,) = Path(record_modules(partial(compiled, x))).glob("gen_case/calls-*")
        assert "could not see MLP inside torch.compile" in log.read_text()


def test_modules_in_a_function_that_was_compiled_before_the_hook_are_named_if_it_runs():
    block, x = seeded(Block)
    unused = torch.nn.Tanh()
    function = torch.compile(lambda x: block(x) + 1, backend="eager", fullgraph=True)
    not_run_again = torch.compile(lambda x: unused(x), backend="eager", fullgraph=True)
    expected = function(x)
    not_run_again(x)
    for _ in range(2):
        with torch.compiler.set_stance("fail_on_recompile"):
            (log,) = Path(record_modules(partial(function, x))).glob("gen_case/calls-*")
        assert all(f"could not see {name} inside torch.compile" in log.read_text() for name in ("Block", "Linear"))
        assert "Tanh" not in log.read_text()
    assert torch.equal(function(x), expected)


@dataclasses.dataclass
class Unhashable(torch.nn.Module):
    factor: int

    def __post_init__(self):
        super().__init__()
        self.act = torch.nn.ReLU()

    def forward(self, x):
        return self.act(x) * self.factor


@pytest.mark.parametrize("hook", ["modules", "torch"])
def test_modules_that_are_equal_and_unhashable_have_their_own_paths(hook):
    model = torch.nn.Sequential(Unhashable(2), Unhashable(2))
    calls = logged_calls(record_modules(partial(model, torch.ones(1)), hooks=[hook]))
    assert {call["module"] for call in calls} >= {"0", "0.act", "1", "1.act"}


def test_an_unhashable_module_replays_on_its_class():
    (case,) = cases_of(Unhashable(2), torch.ones(1), ops="Unhashable")
    assert optrace.check(case, Unhashable)
