"""Which run and rank this process belongs to, and how it was started.

A run is one execution of a program, with all of its child processes and ranks.
"""

import os
import re
import sys
import time
from functools import cache

from optrace.runtime import adapters

# The variables through which `optrace run` instructs the processes of its program.
RUN_VARIABLE = "GEN_CASE_RUN"
HOOKS_VARIABLE = "GEN_CASE_HOOKS"
PATCHES_VARIABLE = "GEN_CASE_PATCH"

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_SECRET_OPTION = r"-[\w-]*(?:token|secret|password|passwd|key|credentials?|auth)"


@cache
def run_name() -> str:
    """Return the name of this run. Children inherit it through a variable, and ranks get it from their launcher."""
    if inherited := os.environ.get(RUN_VARIABLE):
        return inherited
    for framework in adapters.frameworks("launcher"):
        if job := adapters.launcher(framework).job_name():
            return job
    return f"{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(2).hex()}-{os.getpid()}"


def is_first_process() -> bool:
    """Return whether this is the process that gave the run its name."""
    return run_name().endswith(f"-{os.getpid()}")


def rank() -> int:
    """Return the rank that a launcher such as torchrun, MPI or Slurm gave this process, or else 0."""
    for variable in _RANK_VARIABLES:
        text = os.environ.get(variable, "")
        if text.isdecimal():
            return int(text)
    return 0


def read_list(variable: str) -> list[str]:
    """Return the items of an environment variable that has `;` between them."""
    return [item for item in os.environ.get(variable, "").split(";") if item]


def command_line() -> list[str]:
    """Return a command that captures this program again. Secrets are hidden, since people share case folders."""
    options = [f"--hook={framework}" for framework in read_list(HOOKS_VARIABLE)]
    options += [f"--patch={target}" for target in read_list(PATCHES_VARIABLE)]
    interpreter = ["optrace", "run", *options] if options else [os.path.basename(sys.executable)]
    return _hide_secrets([*interpreter, *sys.orig_argv[1:]])


def _hide_secrets(words: list[str]) -> list[str]:
    """Return the words with `***` for the values of options such as `--token`, and for the credentials in URLs."""
    text = "\0".join(words)  # no word can contain this character, and one pattern can then span two words
    text = re.sub(rf"(?i)(\0{_SECRET_OPTION}[=\0])[^\0]*", r"\1***", text)
    text = re.sub(r"://[^/@\0]*@", "://***@", text)
    return text.encode(errors="replace").decode().split("\0")
