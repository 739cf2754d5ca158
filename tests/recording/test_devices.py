"""Recording on a device, whose work is queued, whose faults last, and whose backward pass has its own thread."""

import threading

import pytest

import optrace
from device_support import write_faults_module
from support import cli, python, record, rows, statuses, write

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint

FAULTING_PROGRAM = """
    import sys, torch, faults, optrace

    @optrace.op
    def kernel(x, is_fatal=False):
        y = x * 2
        if is_fatal:
            faults.access_illegal_memory(x)
        return y

    if __name__ == "__main__":
        x = torch.arange(4.0).to(sys.argv[1])
        kernel(x)
        kernel(x, is_fatal=True)
        kernel(x)
"""


@pytest.mark.parametrize(("mode", "sync"), [(2, 0), (2, 1), (1, 1)])
def test_the_call_that_faults_the_device_is_kept_and_named(accelerator, mode, sync):
    write_faults_module()
    program = write("program.py", FAULTING_PROGRAM)
    done = python(program, accelerator, GEN_CASE=mode, GEN_CASE_SYNC=sync, check=False)
    assert "the device faulted during kernel" in done.stderr
    assert [row["call"] for row in rows("log") if row["status"] == "unfinished"] == [2]
    assert "unfinished: kernel, called at program.py:13" in cli("ls").stdout
    (fatal,) = [case for case in optrace.load() if case.status == "unfinished"]
    assert fatal.record.has_exact_inputs == (mode == 2)
    assert statuses(fatal.path, "--impl", program, status=1) == ["crash"]


@optrace.op
def backward_kernel(gradient):
    return gradient * 2


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return backward_kernel(gradient)


def plain_backward(x):
    Doubling.apply(x).sum().backward()


def reentrant_backward(x):
    checkpoint(Doubling.apply, x, use_reentrant=True).sum().backward()


def backward_through_the_engine(x):
    y = Doubling.apply(x)
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((y,), (torch.ones_like(y),), False, False, (), allow_unreachable=True, accumulate_grad=True)


BACKWARD_PASSES = [plain_backward, reentrant_backward, backward_through_the_engine]


def leaf_on(device):
    return torch.ones(3, device=device, requires_grad=True)


def skip_if_the_waiting_thread_is_unknown(device):
    if device != "cpu" and torch.__version__ < "2.12":  # PyTorch compares its version by numbers.
        pytest.skip("before 2.12, PyTorch does not tell a device's backward pass which thread started it")


def logged_ops(folder="."):
    return [row["op"] for row in rows("log", folder)]


@pytest.mark.parametrize("run_backward", BACKWARD_PASSES)
def test_a_block_sees_the_kernels_of_its_backward_pass(device, run_backward):
    for folder in ("first", "second"):
        with optrace.capture(2, dir=folder):
            run_backward(leaf_on(device))
        run_backward(leaf_on(device))
    assert logged_ops("first") == logged_ops("second") == ["backward_kernel"]


@pytest.mark.parametrize("run_backward", BACKWARD_PASSES)
def test_a_pause_covers_the_backward_pass(device, run_backward):
    x = leaf_on(device)
    with optrace.capture(1, hooks=["torch"]):
        x.neg()
        with optrace.capture(0):
            run_backward(x)
    assert logged_ops() == ["aten.neg.default"]


def test_an_op_hides_the_backward_pass_inside_it(device, monkeypatch):
    skip_if_the_waiting_thread_is_unknown(device)
    step = optrace.op("step")(plain_backward)
    x = leaf_on(device)
    with optrace.capture(1, dir="outermost", hooks=["torch"]):
        step(x)
    assert logged_ops("outermost") == ["step"]
    monkeypatch.setenv("GEN_CASE_DUMP_INTERNAL", "1")
    with optrace.capture(1, dir="internal"):
        step(x)
    outer, inner = rows("log", "internal")
    assert inner["parent"] == outer["call"]


def test_a_block_does_not_see_the_backward_pass_of_another_thread(device):
    skip_if_the_waiting_thread_is_unknown(device)
    with optrace.capture(1):
        thread = threading.Thread(target=plain_backward, args=[leaf_on(device)])
        thread.start()
        thread.join()
        plain_backward(leaf_on(device))
    assert logged_ops() == ["backward_kernel"]


def test_the_hook_keeps_autocast_on_inside_a_custom_op(device):
    @torch.library.custom_op(f"test_devices::square_on_{device}", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return torch.mm(x, x)

    x = torch.ones(2, 2, device=device)
    with torch.autocast(device, torch.bfloat16), optrace.capture(1, hooks=["torch"]):
        assert square(x).dtype == torch.bfloat16


@pytest.mark.parametrize("size", [10, 300_000])
def test_a_non_blocking_copy_is_recorded_once_it_has_arrived(accelerator, size):
    x = torch.arange(float(size)).to(accelerator)
    host = torch.zeros(size, pin_memory=accelerator == "cuda")
    with optrace.capture(2, hooks=["torch"]):
        host.copy_(x, non_blocking=True)
        x.to("cpu", non_blocking=True)
    copies = [case.read_tensor(*output) for case in optrace.load() for output in case.record.outputs.items()]
    assert [copy.tolist() == list(range(size)) for copy in copies] == [True, True]


def test_an_input_that_a_queued_copy_fills_is_recorded_once_it_has_arrived(accelerator):
    x = torch.arange(5.0).to(accelerator)
    host = torch.zeros(5, pin_memory=accelerator == "cuda")
    host.copy_(x, non_blocking=True)
    case = record(lambda host, x: x.copy_(host, non_blocking=True), host, x)
    assert case.read_tensor("host", case.record.tensors["host"]).tolist() == [0, 1, 2, 3, 4]


def test_tensors_whose_addresses_are_handles_share_memory_only_if_they_do(sim):
    torch.sim.imitate_mps()
    a, b = torch.randn(64, 64, device=sim), torch.randn(64, 64, device=sim)
    assert abs(a.data_ptr() - b.data_ptr()) < a.nbytes

    def combine(a, b, rest_of_a):
        return a[1:] - b[1:] + rest_of_a

    case = record(combine, a, b, a[1:])
    assert {name: tensor.group for name, tensor in case.record.all_tensors if tensor.group} == {"rest_of_a": "a"}
    assert optrace.check(case, combine, device="cpu").status == "pass"
