"""The buffers that collectives fill are not read before they have their values."""

import pytest

from support import cli, python, write

pytest.importorskip("torch")

# Each run gives the unfilled buffers other contents, and has another rank arrive late.
PROGRAM = """
    import os, time
    import torch
    import torch.distributed as dist
    import torch.distributed._functional_collectives as functional
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    import optrace

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (2,))

    def communicate(unfilled, is_late):
        x = torch.full((4,), rank + 1.0)
        dist.barrier()
        dist.all_gather_into_tensor(unfilled[:8], x)
        dist.broadcast(unfilled[8:12] if rank else x, 0)
        dist.recv(unfilled[12:], 0) if rank else dist.send(x, 1)
        if is_late:
            time.sleep(0.2)
        assert (functional.all_reduce(x, "sum", dist.group.WORLD) + 0).tolist() == [3] * 4

    def train(model):
        model(torch.full((2, 4), rank + 1.0)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    for late_rank, (folder, garbage) in enumerate({"a": torch.nan, "b": 7.0}.items()):
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
        unfilled = torch.full((16,), garbage)
        with optrace.capture(2, dir=folder, hooks=["torch"]):
            communicate(unfilled, rank == late_rank)
            train(model)
    dist.barrier()
    os._exit(0)  # Gloo sometimes aborts while Python shuts down.
"""


def test_equal_distributed_runs_agree_and_have_no_nan():
    launcher = ("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    python("-m", "torch.distributed.run", *launcher, write("program.py", PROGRAM), GLOO_SOCKET_IFNAME="lo")
    assert cli("diff", "a", "b").stdout.endswith("The runs agree.\n")
    assert cli("log", "a", "--nan").stdout.startswith("No NaN or Inf")
