"""What torchrun tells the processes that it starts."""

from support import python, write


def test_the_job_is_named_without_importing_pytorch_or_numpy():
    program = """
        import sys
        from optrace_adapters.torch import launcher

        assert launcher.job_name().startswith("torchrun-")
        assert launcher.restart_count() == 2
        assert not {"torch", "numpy"} & sys.modules.keys()
    """
    python(write("program.py", program), TORCHELASTIC_RUN_ID="job", TORCHELASTIC_RESTART_COUNT=2)
