"""The simulated device has the habits of a GPU on which other tests rely. CUDA, where present, is held to the same."""

import signal
import threading

import pytest

from device_support import write_faults_module
from support import python

torch = pytest.importorskip("torch")


def test_the_host_cannot_read_its_memory(accelerator):
    program = f"import ctypes, torch; x = torch.ones(4, device='{accelerator}'); ctypes.string_at(x.data_ptr(), 4)"
    assert python("-c", program, check=False).returncode == -signal.SIGSEGV


def test_an_illegal_access_is_reported_late_and_lasts(accelerator):
    write_faults_module()
    program = f"""if True:
        import torch, faults
        x = torch.ones(4, device="{accelerator}")
        faults.access_illegal_memory(x)
        for step in (torch.accelerator.synchronize, x.cpu, x.sum):
            try:
                step()
            except RuntimeError:
                print("raised")
    """
    assert python("-c", program).stdout.split() == ["raised"] * 3


def test_a_non_blocking_copy_arrives_at_the_next_wait(sim):
    host = torch.zeros(4)
    host.copy_(torch.ones(4, device=sim), non_blocking=True)
    assert host.tolist() == [0] * 4
    torch.accelerator.synchronize()
    assert host.tolist() == [1] * 4


def test_the_backward_pass_has_its_own_thread(accelerator):
    threads = []
    x = torch.ones(4, device=accelerator, requires_grad=True)
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert len(threads) == 1
    assert threads != [threading.get_ident()]


def test_a_call_may_not_mix_devices(accelerator):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(4, device=accelerator) * torch.ones(4)


def test_autocast_lowers_matrix_products(device):
    x = torch.ones(2, 2, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16


@pytest.mark.parametrize("layer", ["Conv1d", "LSTM", "TransformerEncoderLayer"])
def test_a_training_step_gives_what_the_cpu_gives(sim, layer):
    def trained_weights(device):
        torch.manual_seed(0)
        arguments = {"Conv1d": (5, 4, 3), "LSTM": (8, 4), "TransformerEncoderLayer": (8, 2, 16, 0.0)}[layer]
        model = getattr(torch.nn, layer)(*arguments).to(device)
        result = model(torch.randn(2, 5, 8).to(device))
        (result[0] * torch.randn(result[0].shape).to(device)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9).step()
        return [weight.detach().cpu() for weight in model.parameters()]

    torch.testing.assert_close(trained_weights(sim), trained_weights("cpu"))
