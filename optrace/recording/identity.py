"""Which run and rank this process belongs to.

A run is one execution of a program, with all of its child processes and ranks.
"""

import os
import re
import time
from functools import cache

from optrace.runtime import adapters

# The variables through which `optrace run` instructs the processes of its program.
RUN_VARIABLE = "GEN_CASE_RUN"
HOOKS_VARIABLE = "GEN_CASE_HOOKS"  # the frameworks whose own ops are all recorded
PATCHES_VARIABLE = "GEN_CASE_PATCH"  # the functions to replace with wrappers that record their calls

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


@cache
def run_name() -> str:
    """Return the name of this run. Children inherit it through a variable, and ranks get it from their launcher."""
    if inherited := os.environ.get(RUN_VARIABLE):
        return inherited
    # A launcher is a program that starts a job's ranks, such as torchrun. An adapter may know its name for the job.
    for framework in adapters.supported_frameworks("launcher"):
        if job := adapters.launcher(framework).job_name():
            return job
    return f"{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(2).hex()}-{os.getpid()}"


def first_pid_of(run: str) -> int | None:
    """Return the id of the process that began the run, if the run has a name that `run_name` made up."""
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
