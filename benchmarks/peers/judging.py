"""Comparing values, and replaying cases."""

import numpy as np
import torch

import optrace
from benchmarks.peers import kernels
from benchmarks.peers.calls import small_pair
from benchmarks.peers.flashinfer import api_logging
from benchmarks.peers.timing import Result, allocated, interleaved, megabytes
from optrace.formats.load import case_files, scan_files
from optrace.replay.options import ReplayOptions
from optrace.replay.replayer import Replayer

CASES = 2000


def compare(_):
    expected = torch.randn(16 << 20)
    actual = expected * (1 + 2e-7 * torch.randn(16 << 20))

    def ours():
        assert optrace.compare(actual, expected)

    peers = {
        "assert_allclose": lambda: np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-5),
        "assert_close": lambda: torch.testing.assert_close(actual, expected),
    }
    times = interleaved(9, ours=ours, **peers)
    fastest = min(peers, key=times.get)
    yield Result("Comparing 16M float32 values", times["ours"], fastest, times[fastest], 5)
    yield Result("The same, memory allocated", allocated(ours), "one copy", actual.nbytes, None, megabytes)


def replay(folder):
    """From the files to the verdicts, with a worker process that has started already."""
    flashinfer = api_logging(10, folder)
    with optrace.capture(2, dir=folder):
        for function in (optrace.op(kernels.add), flashinfer.flashinfer_api(kernels.add)):
            for _ in range(CASES):
                function(*small_pair())

    def peer():
        results = flashinfer.replay_sequence(str(folder / "dumps"), device="cpu")
        assert sum(result["comparison_match"] for result in results) == CASES

    def ours():
        assert sum(map(bool, replayer.judge_all(scan_files(case_files(folder)), CASES))) == CASES

    with Replayer(ReplayOptions(kernel_modules=(kernels.__name__,))) as replayer:
        times = interleaved(9, peer=peer, ours=ours)
    yield Result("Replaying a small case, isolated", times["ours"] / CASES, "FlashInfer", times["peer"] / CASES, 3)
