"""What torchrun tells the processes that it starts."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from diff_support import PROGRAM
from support import cli, python, rows, write


def test_the_job_is_named_without_importing_pytorch_or_numpy():
    program = """
        import sys
        from optrace_adapters.torch import launcher

        assert launcher.job_name().startswith("torchrun-")
        assert launcher.restart_count() == 2
        assert not {"torch", "numpy"} & sys.modules.keys()
    """
    python(write("program.py", program), TORCHELASTIC_RUN_ID="job", TORCHELASTIC_RESTART_COUNT=2)


def test_two_launches_with_one_id_are_two_runs():
    pytest.importorskip("torch")
    write("program.py", PROGRAM)
    launch = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-id=job", f"--rdzv-endpoint={free_address()}")
    for factor in (2, 3):
        python(*launch, "program.py", GEN_CASE=2, FACTOR=factor)
    assert {row["rank"] for row in rows("diff", ".", status=1) if row["status"] == "cause"} == {0, 1}


def launch_on_two_machines(address, folders=(".", "."), **variables):
    """Start one torchrun for each of two ranks, as on two machines."""

    def launch(machine):
        options = ("--nnodes=2", f"--node-rank={machine}", f"--rdzv-endpoint={address}")
        python("-m", "torch.distributed.run", *options, "program.py", GEN_CASE_DIR=folders[machine], **variables)

    with ThreadPoolExecutor() as pool:
        list(pool.map(launch, (0, 1)))


def test_the_machines_of_one_launch_share_a_run_and_the_next_launch_does_not():
    pytest.importorskip("torch")
    write("program.py", PROGRAM)
    address = free_address()
    for factor in (2, 3):
        launch_on_two_machines(address, GEN_CASE=2, FACTOR=factor)
    assert sorted(row["rank"] for row in rows("log")) == [0, 0, 1, 1]
    assert {row["rank"] for row in rows("diff", ".", status=1) if row["status"] == "cause"} == {0, 1}


def test_a_rank_whose_log_is_on_another_machine_is_named():
    pytest.importorskip("torch")
    write("program.py", PROGRAM)
    launch_on_two_machines(free_address(), folders=("first", "second"), GEN_CASE=2)
    assert "leaves out 1 rank" in cli("log", "first", "--nan").stdout
    assert "rank 0 has no log" in cli("log", "second", "--nan", status=2).stdout


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"
