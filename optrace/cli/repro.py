"""`optrace repro`: writing a script that shows a failure, and that runs where optrace is not installed."""

from pathlib import Path
from typing import Annotated

from typer import Option

from optrace.cli.option_groups import KernelFlags, expand_option_groups
from optrace.cli.options import Json, OneCase, Ops
from optrace.cli.output import print_json, say, stdout_to_stderr_if
from optrace.cli.selection import read_one_case
from optrace.diagnose.repro.write import run_repro, write_repro
from optrace.model.errors import UsageError


@expand_option_groups
def command(
    case: OneCase,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder for repro.py and its data.")],
    kernel_flags: KernelFlags,
    ops: Ops = None,
    json: Json = False,
) -> None:
    """Write a script that shows a case's failure where optrace is not installed."""
    options = kernel_flags.to_replay_options()
    chosen_case = read_one_case(case, ops, json=json)
    with stdout_to_stderr_if(json):
        script = write_repro(chosen_case, options, output)
    # Run the script once. `for_case` labels its verdict (its status and the reason) with the case's op, id and path.
    verdict = run_repro(script).for_case(chosen_case)
    # `needs_user_action` means that the kernel could not be judged until the user fixes something, such as a bad file.
    if verdict.status == "skipped" or verdict.needs_user_action:
        raise UsageError(f"{script} is written, but cannot judge the kernel: {verdict.reason}")
    if json:
        print_json([verdict.json_row() | {"path": str(script)}])
    else:
        outcome = "It shows the failure" if verdict.fails_the_command() else "It shows no failure here"
        say(f"Wrote {script}. {outcome}:", f"  {verdict.with_headline(verdict.status.upper())}")
