"""Which run and rank this process belongs to, and how it was started."""

import os
import re
import sys
import time
from functools import cache

from optrace.runtime import adapters

# What `optrace run` tells the processes of its program.
RUN = "GEN_CASE_RUN"
HOOKS = "GEN_CASE_HOOKS"
PATCHES = "GEN_CASE_PATCH"

_SECRET = r"-[\w-]*(?:token|secret|password|passwd|key|credentials?|auth)"


@cache
def run() -> str:
    """One name for a program, its children (which inherit the variable) and its ranks."""
    if inherited := os.environ.get(RUN):
        return inherited
    for framework in adapters.frameworks("launcher"):
        if job := adapters.launcher(framework).job_name():
            return job
    return f"{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(2).hex()}-{os.getpid()}"


def is_first_process() -> bool:
    return run().endswith(f"-{os.getpid()}")


def rank() -> int:
    given = (os.environ.get(name, "") for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"))
    return next((int(text) for text in given if text.isdecimal()), 0)


def listed(variable: str) -> list[str]:
    return [item for item in os.environ.get(variable, "").split(";") if item]


def command() -> list[str]:
    """A command that captures this program again, less what looks like a secret: corpora are made to be shared."""
    options = [*(f"--hook={name}" for name in listed(HOOKS)), *(f"--patch={name}" for name in listed(PATCHES))]
    python = ["optrace", "run", *options] if options else [os.path.basename(sys.executable)]
    line = re.sub(rf"(?i)(\0{_SECRET}[=\0])[^\0]*", r"\1***", "\0".join([*python, *sys.orig_argv[1:]]))
    return re.sub(r"://[^/@\0]*@", "://***@", line).encode(errors="replace").decode().split("\0")
