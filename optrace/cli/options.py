"""The arguments and options that several commands share.

A *case* is one saved call of an op, and `gen_case` is the folder in which recorded cases are put. A *prototxt* is a
case in the format of the mlu-ops library. A *suite* is a JSON file of many cases that have no values, and its *goldens*
are saved inputs and outputs for them. A *run* is one execution of a recorded program. Its *steps* are the turns of its
main loop, its *modules* are the layers of its model, and its *ranks* are its processes.
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from optrace.model.errors import UsageError


def _check_golden_folder(folder: Path | None) -> Path | None:
    if folder and not folder.is_dir():
        raise UsageError(f"{folder}: no such folder; write goldens with optrace golden")
    return folder


CasePath = Annotated[
    Path | None,
    Argument(metavar="[PATH]", help="A case, an op's folder, a gen_case folder or its parent, a prototxt or a suite."),
]
OneCase = Annotated[Path, Argument(metavar="CASE", help="A case's file, or its id as ls and replay print it.")]
Ops = Annotated[str | None, Option("--ops", metavar="MASK", help="Only these ops, as in 'conv;aten.*mm'.")]
Steps = Annotated[str | None, Option("--steps", metavar="LIST", help="Only these steps, as in 150-152,900.")]
Modules = Annotated[
    str | None,
    Option("--modules", metavar="PATHS", help="Only calls in these modules, as in 'layers.3;-layers.3.attn'."),
]
Ranks = Annotated[str | None, Option("--ranks", metavar="LIST", help="Only these ranks, as in 0,4-7.")]
Json = Annotated[bool, Option("--json", help="Print one JSON array, and nothing else.")]
# `--impl` names the kernels to test, and `--ref` names the trusted functions with which they are compared.
Impl = Annotated[list[str] | None, Option("--impl", metavar="M", help="A module or .py file with kernels. Repeats.")]
Ref = Annotated[list[str] | None, Option("--ref", metavar="M", help="A module or .py file, or float64. Repeats.")]
Device = Annotated[str | None, Option("--device", metavar="D", help="Run on this device, not the recorded one.")]
Compile = Annotated[bool, Option("--compile", help="Run the implementation through its framework's compiler.")]
Grad = Annotated[bool, Option("--grad", help="Insist on the right gradient for every float input.")]
# Criteria are limits on the error, each for one metric such as `diff1`.
CriteriaText = Annotated[str | None, Option("--criteria", metavar="C", help="As in diff1=3e-3,diff2=3e-3, or exact.")]
Timeout = Annotated[float, Option("--timeout", min=0.001, max=1e8, help="Seconds that one call may take.")]
Golden = Annotated[
    Path | None,
    Option("--golden", metavar="DIR", help="Take suites' values from these goldens.", callback=_check_golden_folder),
]
Run = Annotated[str | None, Option("--run", help="A run's name. By default, the latest.")]
OnlyRun = Annotated[str | None, Option("--run", help="Only the cases that the run of this name called.")]
NoIsolate = Annotated[bool, Option("--no-isolate", help="Run in this process, as for a debugger.")]
JunitXml = Annotated[Path | None, Option("--junit-xml", metavar="FILE", help="Write a JUnit report.")]
