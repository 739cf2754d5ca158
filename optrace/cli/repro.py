"""`optrace repro`: writing a script that shows a failure.

The script runs where optrace is not installed. A `ReplayOptions` holds the options for running the kernel.
"""

from pathlib import Path
from typing import Annotated

from typer import Option

from optrace.cli.options import Compile, CriteriaText, Device, Golden, Grad, Impl, Json, OneCase, Ops, Ref, Timeout
from optrace.cli.output import print_json, say, stdout_to_stderr_if
from optrace.cli.selection import read_one_case
from optrace.diagnose.repro.write import run_repro, write_repro
from optrace.model.criteria import parse_criteria
from optrace.model.errors import UsageError
from optrace.replay.options import DEFAULT_TIMEOUT, ReplayOptions


def command(
    case: OneCase,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder for repro.py and its data.")],
    impl: Impl = None,
    ref: Ref = None,
    ops: Ops = None,
    device: Device = None,
    compile: Compile = False,
    grad: Grad = False,
    criteria: CriteriaText = None,
    golden: Golden = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    json: Json = False,
) -> None:
    """Write a script that shows a case's failure where optrace is not installed."""
    replay_options = ReplayOptions(
        tuple(impl or ()),
        tuple(ref or ()),
        device,
        compile,
        parse_criteria(criteria),
        timeout,
        golden=golden,
        grad=grad,
    )
    chosen = read_one_case(case, ops, json)  # the only case at that path, or the one with that id
    with stdout_to_stderr_if(json):
        script = write_repro(chosen, replay_options, output)
    verdict = run_repro(script).for_case(chosen)
    # A verdict is blocked if the kernel could not be judged, for a reason that the user has to remove.
    if verdict.status == "skipped" or verdict.is_blocked:
        raise UsageError(f"{script} is written, but cannot judge the kernel: {verdict.reason}")
    if json:
        print_json([verdict.row() | {"path": str(script)}])
    else:
        outcome = "It shows the failure" if verdict.fails() else "It shows no failure here"
        say(f"Wrote {script}. {outcome}:", f"  {verdict.explained(verdict.status.upper())}")
