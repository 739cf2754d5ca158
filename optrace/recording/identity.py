"""Which run this process belongs to, and which rank it has.

A run is one execution of a program, with all of its processes. A rank is the number of a process in a distributed job.
A launcher is a program that starts the processes of such a job, such as torchrun.
"""

import os
import re
import time
from functools import cache

from optrace.runtime import adapters

# The variables through which `optrace run` instructs the processes of its program.
RUN_VARIABLE = "GEN_CASE_RUN"  # the name of the run
HOOKS_VARIABLE = "GEN_CASE_HOOKS"  # the `--hook` options: the frameworks whose built-in ops are recorded
PATCHES_VARIABLE = "GEN_CASE_PATCH"  # the `--patch` options: the library functions whose calls are recorded

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


@cache
def run_name() -> str:
    """Return the name of this run: the parent's, or else the launcher's name for the job, or else a new name."""
    if inherited := os.environ.get(RUN_VARIABLE):
        return inherited
    # Ask each framework whose launcher optrace knows. The name is empty unless that launcher started this process.
    for framework in adapters.supported_frameworks("launcher"):
        if job := adapters.launcher(framework).job_name():
            return job
    return f"{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(2).hex()}-{os.getpid()}"


def first_pid_of(run: str) -> int | None:
    """Return the id of the process that began the run. Return None unless `run_name` generated the run's name."""
    match = re.fullmatch(r"\d{8}T\d{6}-[0-9a-f]{4}-(\d+)", run)
    return int(match[1]) if match else None


def rank() -> int:
    """Return the rank that a launcher such as torchrun, MPI or Slurm gave this process, or else 0."""
    for variable in _RANK_VARIABLES:
        text = os.environ.get(variable, "")
        if text.isdecimal():
            return int(text)
    return 0


def has_rank() -> bool:
    """Return whether anything has given this process a rank."""
    return any(variable in os.environ for variable in _RANK_VARIABLES)


def read_list(variable: str) -> list[str]:
    """Return the items of an environment variable that has `;` between them."""
    return [item for item in os.environ.get(variable, "").split(";") if item]
