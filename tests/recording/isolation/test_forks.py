"""A child that is forked while another thread is inside optrace can record calls."""

from pathlib import Path

import pytest

from support import python, write


@pytest.mark.parametrize(("mode", "module"), [(2, "msgspec.structs"), (3, "structlog.dev")])
def test_a_fork_during_the_first_call_of_another_thread(mode, module):
    program = f"""
        import logging, os, signal, sys, threading, time, numpy as np, optrace

        is_importing = threading.Event()

        def slow_down_import(event, arguments):
            if event == "exec" and arguments[0].co_filename.endswith("{module.replace(".", "/")}.py"):
                is_importing.set()
                time.sleep(0.3)

        double = optrace.op("double")(lambda x: x * 2)
        sys.addaudithook(slow_down_import)
        threading.Thread(target=double, args=[np.ones(2)]).start()
        is_importing.wait()
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(int(double(np.ones(3)).sum()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    done = python(write("program.py", program), GEN_CASE=mode, GEN_CASE_LOG="log.jsonl")
    assert (done.stdout, done.stderr) == ("6\n", "")
    assert '"calls":2,' in Path("log.jsonl").read_text()
