"""Replay under torchrun, on loopback."""

import json
import socket
from pathlib import Path

import pytest

from support import python, write

pytest.importorskip("torch")

KERNELS = """
    import os
    import torch.distributed as dist

    def Double(x, number):
        with open("ran", "a") as file:
            print(number, os.environ["RANK"], file=file)
        if number == 2:
            os.abort()
        return x * (3 if number == 3 else 2)

    def AllReduce(x, number):
        if number == 5 and dist.get_rank() == 1:
            os.abort()
        dist.all_reduce(x)
        return x
"""
REFERENCE = """
    def Double(x): return x + x
    def AllReduce(xs): return [sum(xs)] * len(xs)
"""


def replay(*world_sizes):
    """On two ranks, a case for each size. None is an ordinary case."""
    tensors = [{"shape": [5], "dtype": "float32"}]
    cases = [
        {"operation": "AllReduce" if size else "Double", "params": {"number": number, "world_size": size}}
        | {"input_tensors": tensors, "output_tensors": tensors}
        for number, size in enumerate(world_sizes)
    ]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ("torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port)
    modules = ("--impl", write("kernels.py", KERNELS), "--ref", write("reference.py", REFERENCE))
    suite = write("suite.json", json.dumps({"test_cases": cases}))
    done = python("-m", *launcher, "-m", "optrace", "replay", suite, *modules, "--json", check=False)
    return done.returncode, json.loads(done.stdout)


def test_ranks_share_ordinary_cases_and_join_for_collective_ones():
    status, verdicts = replay(None, 2, None, None, None, 2, 2, 1, 4)
    expected = ["pass", "pass", "crash", "fail", "pass", "crash", "pass", "pass", "error"]
    assert status != 0 and [row["status"] for row in verdicts] == expected
    assert verdicts[5]["reason"].startswith("rank 1: ") and "torchrun started 2" in verdicts[8]["reason"]
    assert sorted(Path("ran").read_text().splitlines()) == ["0 0", "2 1", "3 0", "4 1"]


def test_a_rank_may_have_nothing_to_do():
    status, verdicts = replay(None)
    assert (status, [row["status"] for row in verdicts]) == (0, ["pass"])
