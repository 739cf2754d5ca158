"""A run has one summary, however many processes it has."""

import os
import tempfile

import pytest

from support import cli, write


@pytest.fixture(autouse=True)
def temporary_folder(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are too deep for a fork server's socket
        os.symlink(folder, "temporary")
        monkeypatch.setenv("TMPDIR", folder)
        yield


@pytest.mark.parametrize(("start_method", "mode"), [("fork", 1), ("spawn", 2), ("forkserver", 3)])
def test_a_pool_whose_workers_are_killed(start_method, mode):
    program = f"""
        import multiprocessing, optrace

        @optrace.op
        def square(n): return n * n

        @optrace.op(args=lambda n: 1 / 0)
        def dropped(n): return n

        if __name__ == "__main__":
            with multiprocessing.get_context("{start_method}").Pool(2) as pool:
                pool.map(square, [1, 2, 3] * 4, chunksize=1)
                pool.map(dropped, range(5), chunksize=1)
    """
    summary = cli("run", "--mode", mode, "--ops", "square;dropped", write("program.py", program)).stderr
    headline = "logged 12 calls" if mode == 3 else "recorded 12 calls as 3 cases"
    assert summary.count("optrace: recorded") + summary.count("optrace: logged") == summary.count(headline) == 1
    assert "dropped 5 calls: ZeroDivisionError" in summary
    assert "matched no op" not in summary
    assert not [name for name in os.listdir("temporary") if name.startswith("optrace")]


def test_torchrun():
    pytest.importorskip("torch")
    write("library.py", "def scale(x): return x * 2")
    write("rank.py", "import os, library; library.scale(int(os.environ['RANK']))")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    summary = cli("run", "--patch", "library:*", *launcher, "rank.py").stderr
    assert summary.count("optrace: ") == summary.count("optrace: recorded 2 calls as 2 cases") == 1
    assert "matched no function" not in summary


def test_a_child_that_outlives_the_leader_gives_its_own_summary():
    program = """
        import os, time, optrace
        leader = os.getpid()
        if os.fork() == 0:
            while os.getppid() == leader:
                time.sleep(0.01)
            optrace.op("late")(lambda: 1)()
    """
    assert "recorded 1 call as 1 case" in cli("run", write("program.py", program)).stderr
