"""`optrace reduce`: finding the smallest test case on which a kernel still fails.

A `Reduction` is the result of the search. It has the smallest `case`, and the `verdict` that says how the kernel fails
on it. It also says what the failure needs, such as an input that is not contiguous.
"""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from optrace.cli.option_groups import KernelFlags, expand_option_groups
from optrace.cli.options import Json, OneCase, Ops, Timeout
from optrace.cli.output import format_count, print_json, say, stdout_to_stderr_if
from optrace.cli.selection import read_one_case
from optrace.diagnose.reduce.reduction import Reduction, reduce_case
from optrace.model.nodes import format_node
from optrace.replay.options import DEFAULT_TIMEOUT, ReplayOptions
from optrace.report.commands import flags_for_replay
from optrace.store.case import Case

_MOST_ELEMENTS_AS_NUMBERS = 1000  # A case with at most this many input elements is written as readable numbers.


@dataclass
class _ReduceKernelFlags(KernelFlags):
    """The usual options for running a kernel, with a shorter timeout, since a search may meet the same hang often."""

    timeout: Timeout = 10


@expand_option_groups
def command(
    case: OneCase,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write the small case to.")],
    kernel_flags: _ReduceKernelFlags,
    ops: Ops = None,
    budget: Annotated[float, Option(min=0, metavar="SECONDS", help="Stop here, with the smallest case so far.")] = 60,
    json: Json = False,
) -> None:
    """Find the smallest case that still fails in the same way."""
    options = kernel_flags.to_replay_options()
    # The short timeout is meant for each call of the kernel. Importing its module may take longer.
    options = replace(options, import_timeout=max(options.timeout, DEFAULT_TIMEOUT))
    large = read_one_case(case, ops, json)
    output.mkdir(parents=True, exist_ok=True)  # If the folder cannot be made, it is better to know before the search.
    with stdout_to_stderr_if(json):
        reduction = reduce_case(large, options, budget)
    is_readable = _count_elements(reduction.case) <= _MOST_ELEMENTS_AS_NUMBERS
    # "numbers" writes the values as text in the case file, and "auto" chooses the form by their size.
    small = reduction.case.save(output, "numbers" if is_readable else "auto")
    if json:
        print_json([_json_row(large, small, reduction)])
    else:
        _print_changes(large, small, reduction)
        _print_findings(small, reduction)
        flags = _repro_flags(options, is_hang=reduction.verdict.cause == "timeout")
        say("", f"Next: optrace repro {shlex.join([str(small.path), *flags])} -o repro")


def _count_elements(case: Case) -> int:
    return sum(tensor.count for tensor in case.record.tensors.values())


def _json_row(large: Case, small: Case, reduction: Reduction) -> dict[str, Any]:
    return reduction.verdict.for_case(small).json_row() | {
        "elements_before": _count_elements(large),
        "elements": _count_elements(small),
        "runs": reduction.kernel_run_count,
        "needs": reduction.what_the_failure_needs,
        "finished": reduction.finished_in_time and reduction.fails_in_new_process,
    }


def _print_changes(large: Case, small: Case, reduction: Reduction) -> None:
    sizes = f"from {format_count(_count_elements(large), 'element')} to {_count_elements(small):,}"
    say(f"{large.op}: {sizes}, in {format_count(reduction.kernel_run_count, 'run')}")
    say(*(f"  {name}: {large.record.tensors[name]} -> {tensor}" for name, tensor in small.record.tensors.items()))
    for (name, before), (_, after) in zip(_format_arguments(large), _format_arguments(small), strict=True):
        if before != after:
            say(f"  {name}: {before} -> {after}")


def _format_arguments(case: Case) -> list[tuple[str, str]]:
    """Return the name and the text of each argument, and of each param (an extra value that a kernel may ask for)."""
    arguments = [*case.record.named_arguments, *case.record.params.items()]
    return [(name, format_node(value)) for name, value in arguments]


def _print_findings(small: Case, reduction: Reduction) -> None:
    say(f"{reduction.verdict.status.upper()} {small.path}", f"  {reduction.verdict.reason}")
    if reduction.what_the_failure_needs:
        say("", f"The failure {'; '.join(reduction.what_the_failure_needs)}.")
    if not reduction.finished_in_time:
        say("", "The time ran out, so a smaller case may fail too: reduce this one, or raise --budget.")
    if not reduction.fails_in_new_process:
        say("", "Smaller cases failed after other calls, but not alone: the kernel keeps state, or fails by chance.")
    if not reduction.has_reference:
        say("", "No reference has said that this input is valid; equal sizes were kept equal.")


def _repro_flags(options: ReplayOptions, is_hang: bool) -> list[str]:
    """Return the command-line options with which `optrace repro` shows the same failure."""
    timeout = options.timeout if is_hang else DEFAULT_TIMEOUT
    # `golden_folder` supplies values to cases that have none. The small case has its own values.
    return flags_for_replay(replace(options, golden_folder=None, timeout=timeout))
