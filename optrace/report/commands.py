"""The shell commands that a report's HTML page offers, each of which runs one of its rows again.

A `Plan` holds the options with which the user ran the command that wrote the page.
"""

import shlex

from optrace.diagnose.stress.saving import plan_options
from optrace.replay.plan import DEFAULT_TIMEOUT, Plan
from optrace.store.case import Case


def options_of(plan: Plan) -> list[str]:
    """Return the command-line options that give the same plan."""
    words = plan_options(plan)  # These choose the kernel, the reference and the way of judging.
    if plan.golden:
        words += ["--golden", str(plan.golden)]
    if plan.backend:
        words += ["--backend", plan.backend]
    if plan.timeout != DEFAULT_TIMEOUT:
        words += ["--timeout", f"{plan.timeout:g}"]
    return words


def command_for_case(subcommand: str, case: Case, options: list[str]) -> str:
    """Return the command that runs this case. A suite is a file of many cases, and all those of the op then run."""
    path = str(case.path)
    words = ["optrace", subcommand, f"./{path}" if path.startswith("-") else path]
    if case.in_suite:
        words.append(f"--ops={case.op}")
    return shlex.join([*words, *options])
