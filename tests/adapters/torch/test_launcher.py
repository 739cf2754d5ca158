"""What torchrun tells the processes that it starts."""

import socket

import pytest

from diff_support import PROGRAM
from support import python, rows, write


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


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"
