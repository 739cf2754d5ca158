"""How the steps of a PyTorch program are counted, and that no op is hooked outside the chosen ones."""

import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import optrace
from scope_support import logged_steps
from support import cli, python, rows, write

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())


def loss_of(model):
    return model(torch.ones(1, 3)).sum()


def hooked(**choices):
    return optrace.capture(1, hooks=["torch"], ops="aten.tanh;aten.tanh_backward", **choices)


def test_a_model_its_loss_and_its_backward_pass_share_a_step():
    model = make_model()
    loss = torch.nn.MSELoss()
    with hooked():
        for _ in range(3):
            output = checkpoint(model, torch.ones(1, 3), use_reentrant=False)
            (loss(output, output * 2) + loss(output, output * 3)).backward()
    assert logged_steps() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_an_optimiser_from_before_the_block_counts_accumulated_batches_as_one_step():
    model = make_model()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    with hooked(steps="0,2"):
        for _ in range(3):
            (loss_of(model) + loss_of(model)).backward()
            optimiser.step()
    assert logged_steps() == [0] * 4 + [2] * 4


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_step_that_the_scaler_skips_counts(is_fused):
    model = make_model()
    scaler = torch.amp.GradScaler("cpu")
    with hooked():
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1, fused=is_fused)
        for factor in (1.0, torch.inf, 1.0):
            optimiser.zero_grad()
            scaler.scale(loss_of(model) * factor).backward()
            scaler.step(optimiser)
            scaler.update()
    assert scaler.get_scale() == 2.0**15  # It has skipped one step.
    assert logged_steps() == [0, 0, 1, 1, 2, 2]


def test_two_optimisers_and_a_subclass_make_one_step_for_each_turn():
    class Clipped(torch.optim.SGD):
        def step(self):
            super().step()

    model = make_model()
    with hooked():
        optimisers = [Clipped([model[0].weight], lr=0.1), torch.optim.SGD([model[0].bias], lr=0.1)]
        for _ in range(3):
            loss_of(model).backward()
            for optimiser in optimisers:
                optimiser.step()
    assert logged_steps() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(("steps", "expected"), [("", [0, 0, 0, 1, 1, 1]), ("1", [1, 1, 1]), ("0", [0])])
def test_the_first_call_of_step_ends_step_0_whatever_was_counted_before(steps, expected):
    model = make_model()
    with hooked(steps=steps):
        for _ in range(2):
            for _ in range(3):
                loss_of(model)
            optrace.step()
    assert logged_steps() == expected
    assert ("a part of step 0" in cli("log").stderr) == (steps == "0")


def test_outside_the_chosen_steps_only_the_programs_own_mode_is_on():
    class PassingMode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    model = make_model()
    depths = []
    with hooked(steps=1):
        for _ in range(3):
            with PassingMode() as mode:
                loss_of(model)
                assert _get_current_dispatch_mode_stack()[-1] is mode
            depths.append(len(_get_current_dispatch_mode_stack()))
    assert depths == [0, 1, 0]
    assert _get_current_dispatch_mode_stack() == []
    assert logged_steps() == [1]


@pytest.mark.parametrize("steps", [0, 1])
def test_a_step_may_begin_inside_inference_mode(steps):
    model = make_model()
    with hooked(steps=steps):
        for _ in range(3):
            with torch.inference_mode():
                output = model(torch.ones(1, 3))
            output.tanh()
    assert logged_steps() == [steps, steps]


def test_a_step_may_end_inside_a_compiled_function():
    model = make_model()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    update = torch.compile(lambda: optimiser.step(), backend="eager")
    with hooked(steps=2):
        for _ in range(4):
            torch.ones(1).tanh()
            loss_of(model).backward()
            update()
    assert logged_steps() == [2, 2, 2]


def test_counting_adds_no_frame_to_a_models_stack():
    class Probe(torch.nn.Module):
        def forward(self):
            return [frame.name for frame in traceback.extract_stack(limit=4)]

    with optrace.capture(1):
        assert Probe()()[1:] == ["_wrapped_call_impl", "_call_impl", "forward"]


TRAINING = """
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        print(torch._C._len_torch_dispatch_stack(), end="")
        model(torch.ones(1, 3)).sum().backward()
        optimiser.step()
"""


def test_a_worker_thread_follows_the_steps_that_the_main_thread_ends():
    program = """
        import optrace, torch
        from concurrent.futures import ThreadPoolExecutor

        model = torch.nn.Sigmoid()
        with ThreadPoolExecutor(1) as pool:
            for _ in range(3):
                pool.submit(lambda: model(torch.ones(1))).result()
                optrace.step()
    """
    cli("run", "--hook", "torch", "--steps", 1, write("program.py", program))
    assert [(row["step"], row["op"]) for row in rows("log")] == [(1, "aten.ones.default"), (1, "aten.sigmoid.default")]


def test_run_records_one_module_in_one_step_with_its_backward_pass():
    done = cli("run", "--hook", "torch", "--steps", 2, "--modules", "1;attn", write("train.py", TRAINING))
    assert done.stdout == "0010"
    calls = [(row["step"], row["op"], row["module"]) for row in rows("log")]
    assert calls == [(2, "aten.tanh.default", "1"), (2, "aten.tanh_backward.default", "1 (backward)")]
    assert "counted 4 steps by the optimiser's steps" in done.stderr
    assert "the --modules entry 'attn' matched no call" in done.stderr


def test_a_thread_that_starts_the_one_that_ends_the_steps_loses_no_call():
    program = """
        import optrace, torch
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as pool:
            for size in range(3):
                torch.ones(size)
                pool.submit(optrace.step).result()
    """
    done = cli("run", "--hook", "torch", "--steps", 1, write("program.py", program))
    assert [(row["step"], row["op"]) for row in rows("log")] == [(1, "aten.ones.default")]
    assert "unhooked" not in done.stderr


def test_a_thread_that_is_unhooked_while_another_begins_a_chosen_step_leaves_a_gap():
    with ThreadPoolExecutor(1) as pool, hooked(steps="0,2"):
        torch.ones(1).tanh()
        optrace.step()
        pool.submit(optrace.step).result()
        torch.ones(1).tanh()
    assert "a thread that was unhooked" in cli("log").stderr


OBSERVATIONS = """
    import io, pickle, torch, optrace

    def observe():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu")

        def train(x):
            scaler.scale(model(x).sum()).backward()
            scaler.step(optimiser)
            scaler.update()

        def infer(x):
            with torch.inference_mode():
                return model(x)

        def keep_graph(graph, inputs):
            print(graph.code)
            return graph

        train(torch.ones(3))
        for function in (model, infer, optimiser.step):
            arguments = () if function == optimiser.step else (torch.ones(3),)
            print(torch.compile(function, backend=keep_graph)(*arguments))
        print(torch.jit.script(model).inlined_graph, torch.jit.trace(model, torch.ones(3)).code)
        for value in (model, optimiser, scaler):
            print(sorted(vars(pickle.loads(pickle.dumps(value)))), b"optrace" in pickle.dumps(value))

    observe()
"""


def test_counting_steps_changes_no_graph_script_or_pickle():
    program = write("program.py", OBSERVATIONS)
    plain = python(program).stdout
    assert python(program, GEN_CASE="1").stdout == plain
    block = '    with optrace.capture(1, hooks=["torch"], steps=1): optrace.step()\n'
    after_a_block = OBSERVATIONS.replace("    observe()\n", f"{block}    observe()\n")
    assert python(write("program.py", after_a_block)).stdout == plain
