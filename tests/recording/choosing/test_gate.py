"""Recording only the chosen ranks."""

from scope_support import LOOP
from support import cli, rows, write

LAUNCHER = """
    import os, subprocess, sys

    for rank in "012":
        subprocess.run([sys.executable, "loop.py"], env=os.environ | {"RANK": rank}, check=True)
"""


def test_only_the_chosen_ranks_record_and_one_summary_covers_all():
    write("loop.py", LOOP)
    done = cli("run", "--ranks", "1,7", "--steps", "2", write("launcher.py", LAUNCHER))
    assert [(row["rank"], row["step"]) for row in rows("log")] == [(1, 2)]
    assert done.stderr.count("counted 6 steps") == 1
    assert "--ranks 7 matched no process: the ranks here are 0-2" in done.stderr
    assert "matched no call" not in done.stderr
