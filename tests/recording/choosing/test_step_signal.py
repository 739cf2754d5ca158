"""`--steps signal`."""

from scope_support import logged_steps
from support import cli, write

PROGRAM = """
    import os, signal, numpy as np, optrace

    @optrace.op
    def double(x): return x * 2

    for step in range(9):
        if step == 3:
            signal.signal(signal.SIGUSR2, lambda *_: print("the program's handler"))
        if step in (1, 5, 6):
            os.kill(os.getpid(), signal.SIGUSR2)
        double(np.ones(2))
        optrace.step()
"""


def test_the_step_after_each_signal_is_recorded_and_the_program_keeps_its_handler():
    done = cli("run", "--steps", "signal", write("program.py", PROGRAM))
    assert logged_steps() == [2, 6, 7]
    assert done.stdout.count("the program's handler") == 2
    assert "recording step 6" in done.stderr
    assert "matched no call" not in done.stderr
    assert "signal is for recording" in cli("log", "--steps", "signal", status=2).stderr
