"""An exception that the program's signal handler raises reaches the program, and capture goes on."""

import signal

import pytest

from support import cli, python, rows, write

TIMEOUTS = """
    import random, signal, numpy as np, numpy.random, optrace

    class Preempted(Exception): pass

    def time_out(*_):
        global raised
        raised = error_class("time is up")
        raise raised

    @optrace.op
    def last(x): return x

    {definitions}

    signal.signal(signal.SIGALRM, time_out)
    delays = random.Random(0)
    lost = 0
    classes = [Preempted, TimeoutError, FileNotFoundError, KeyError, TypeError, AttributeError, KeyboardInterrupt]
    for error_class in classes * 15:
        raised = None
        try:
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(0.0001, 0.001))
            while raised is None:
                step()
            lost += 1
        except BaseException as error:
            lost += error is not raised
    last(1)
    print(lost)
"""


def write_timeouts(*definitions):
    return write("program.py", TIMEOUTS.format(definitions="\n    ".join(definitions)))


@pytest.mark.parametrize("mode", [1, 2, 3])
def test_every_timeout_arrives_and_no_call_is_lost(mode):
    program = write_timeouts("add = optrace.op('add')(lambda x: x + 1)", "def step(): add(np.random.rand(600))")
    done = python(program, GEN_CASE=mode, GEN_CASE_LOG="log.jsonl" if mode == 3 else "")
    assert done.stdout == "0\n"
    assert "dropped" not in done.stderr
    calls = rows("log", "log.jsonl" if mode == 3 else ".")
    assert calls[-1]["op"] == "last"
    assert {call["status"] for call in calls} <= {"ok", "raised"}


def test_timeouts_arrive_under_the_hook_even_where_pytorch_drops_exceptions():
    pytest.importorskip("torch")
    program = write_timeouts(
        "import torch",
        "x, size = torch.zeros(3), torch.tensor(2)",
        "def step(x=x): x += 1; torch.zeros(size, size); x * x",
    )
    assert cli("run", "--hook", "torch", program).stdout == "0\n"


def test_timeouts_arrive_while_blocks_start_and_end():
    program = write_timeouts(
        "add = optrace.op('add')(lambda x: x + 1)",
        "def step():",
        "    with optrace.capture(1): add(1)",
    )
    assert python(program).stdout == "0\n"
    assert {call["op"] for call in rows("log")} == {"add"}  # no block was left open for `last`


def test_a_hint_function_that_hangs_can_be_timed_out():
    program = """
        import signal, time, optrace

        def time_out(*_): raise TimeoutError

        def hang():
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(600)

        signal.signal(signal.SIGALRM, time_out)
        try:
            optrace.op("f", args=hang)(lambda: print("ran"))()
        except TimeoutError:
            print("timed out")
    """
    assert python(write("program.py", program), GEN_CASE=1).stdout == "timed out\n"


def test_the_program_sees_its_own_handlers_and_tracebacks():
    program = """
        import signal, optrace
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
        signal.signal(signal.SIGUSR1, print)
        print(signal.getsignal(signal.SIGUSR1), signal.signal(signal.SIGUSR1, signal.SIG_IGN), flush=True)
        signal.raise_signal(signal.SIGINT)
    """
    bare, captured = (python(write("program.py", program), check=False, GEN_CASE=mode) for mode in (0, 1))
    assert (captured.returncode, captured.stdout) == (-signal.SIGINT, bare.stdout)
    assert captured.stderr.startswith(bare.stderr)


def test_a_handler_that_c_code_installed_stays_in_place():
    program = """
        import faulthandler, signal
        faulthandler.register(signal.SIGINT)
        import optrace
        signal.raise_signal(signal.SIGINT)
    """
    assert "most recent call first" in python(write("program.py", program), GEN_CASE=1).stderr
