"""Every dispatcher op, with no edits to the model."""

import threading

import pytest

import optrace
from optrace import check
from support import ROOT, cli, python, rows, statuses, write

torch = pytest.importorskip("torch")


def hooked(mode=2, **options):
    return optrace.capture(mode, hooks=["torch"], **options)


def ops():
    return {case.op for case in optrace.load()}


def train_step():
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(16, 3),
    )
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    nn.functional.cross_entropy(model(torch.randn(5, 2, 6, 6)), torch.tensor([0, 1, 2, 1, 0])).backward()
    optimiser.step()
    return [t.tolist() for p in model.parameters() for t in (p, p.grad)]


@pytest.mark.parametrize("mode", [1, 2])
def test_a_training_step_is_unchanged_and_replays(mode):
    with hooked(mode):
        captured = train_step()
    assert captured == train_step()
    assert {"aten.convolution_backward.default", "aten._fused_adam_.default"} <= ops()
    for case in optrace.load():
        assert check(case).status == ("ran" if case.record.random else "pass"), check(case)
    modules = {row["op"]: (row["module"], row["site"]) for row in rows("log")}
    assert modules["aten.native_batch_norm.default"][0] == "1"
    assert modules["aten.convolution_backward.default"][0] == "0 (backward)"
    assert modules["aten.addmm.default"][1].startswith(__file__)


def test_views_stay_out_unless_the_mask_names_them():
    with hooked(ops="aten.*;aten.t;aten.empty"):
        torch.empty(3), torch.ones(2, 2).t().view(-1, 2)[0].neg()
    assert ops() == {"aten.empty.memory_format", "aten.ones.default", "aten.t.default", "aten.neg.default"}
    assert [check(case).status for case in optrace.load()] == ["ran", "pass", "pass", "pass"]


def test_a_decorated_op_hides_its_insides():
    with hooked():
        optrace.op("outer")(lambda: torch.ones(2).sin())()
    assert ops() == {"outer"}


def test_nested_blocks_record_once_and_other_threads_not_at_all():
    x = torch.ones(2)
    with hooked(ops="aten.neg;aten.abs"), hooked():
        x.neg()
        thread = threading.Thread(target=x.abs)
        thread.start()
        thread.join()
    assert [row["op"] for row in rows("log")] == ["aten.neg.default"]
    assert torch._C._len_torch_dispatch_stack() == 0


def test_integers_count_as_real(monkeypatch):
    monkeypatch.setenv("GEN_CASE_DUMP_DATA", "0")
    table, ids = torch.randn(9, 4), torch.tensor([8, 3])
    with hooked():
        torch.embedding(table, ids)
    (case,) = optrace.load()
    assert [tensor.has_values for tensor in case.record.tensors.values()] == [False, True]
    assert check(case)


def test_roles_come_from_the_schema():
    x = torch.ones(3)
    with hooked(ops="aten.add"):
        torch.add(x, x, out=x + x)
    (case,) = optrace.load(ops="aten.add.out")
    assert "unwritten" in check(case, lambda a, b, out: out).reason


def test_compiled_code_higher_order_ops_and_lazy_views_are_unchanged():
    graphs = []
    compiled = torch.compile(lambda x: x.sin().cos(), backend=lambda g, _: graphs.append(g) or g)
    z = torch.randn(4, 3, dtype=torch.complex64)
    with hooked():
        compiled(z.real)
        chosen = torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.ones(1),))
        inverse = torch.linalg.pinv(z)
    assert len(graphs) == 1
    assert chosen == torch.ones(1).sin()
    assert torch.equal(inverse, torch.linalg.pinv(z))


def test_custom_ops_are_captured_unchanged_and_replay_from_their_module():
    program = """
        import torch

        @torch.library.custom_op("mine::square", mutates_args=())
        def kernel(x: torch.Tensor) -> torch.Tensor:
            return x @ x

        library = torch.library.Library("mine", "FRAGMENT")
        library.define("bump(Tensor(a!) x) -> ()")
        library.impl("bump", lambda x: x.add_(1) is None or None, "CPU")

        if __name__ == "__main__":
            with torch.autocast("cpu"):
                assert kernel(torch.eye(3)).dtype == torch.bfloat16
            torch.ops.mine.bump(torch.ones(2))
    """
    cli("run", "--mode", 2, "--hook", "torch", "--ops", "mine.*", write("program.py", program))
    assert statuses("--impl", "program.py") == ["pass", "pass"]
    assert statuses(status=2) == ["skipped", "skipped"]


def test_run_reaches_threads_data_loader_workers_and_ranks():
    program = """
        import os, threading, torch

        def collate(items):
            return torch.tensor(items).sinh()

        if __name__ == "__main__":
            (thread := threading.Thread(target=torch.ones(2).cosh)).start()
            thread.join()
            context = "spawn" if os.environ["RANK"] == "0" else "fork"
            list(torch.utils.data.DataLoader([1.0], collate_fn=collate, num_workers=1, multiprocessing_context=context))
    """
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    )
    cli(
        "run",
        "--hook",
        "torch",
        "--ops",
        "aten.???h",
        *launcher,
        "--local-addr=127.0.0.1",
        write("program.py", program),
    )
    assert sorted((row["rank"], row["op"][5:9]) for row in rows("log")) == [
        (r, op) for r in (0, 1) for op in ("cosh", "sinh")
    ]


def test_a_slice_of_pytorchs_own_samples():
    pytest.importorskip("expecttest")
    assert "pass" in python(ROOT / "benchmarks/op_db.py", "--ops", 60, "--samples", 4, "--needed", 0.98).stdout


def test_tiny_models_from_a_config():
    pytest.importorskip("transformers")
    assert python(ROOT / "benchmarks/models.py", "--tiny").stdout.count("identical") == 6


def test_a_random_op_with_a_generator_of_its_own_runs():
    with optrace.capture(2, hooks=["torch"]):
        torch.randperm(5, generator=torch.Generator())
    assert [optrace.check(case).status for case in optrace.load()] == ["ran"]


def test_a_case_that_went_through_prototxt_keeps_its_keywords():
    with optrace.capture(2, hooks=["torch"], ops="aten.add"):
        torch.add(torch.ones(3), torch.arange(3.0), alpha=2)
    cli("export", "--to", "prototxt", "-o", "exported")
    assert [optrace.check(case).status for case in optrace.load("exported")] == ["pass"]
