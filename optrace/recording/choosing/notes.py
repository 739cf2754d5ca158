"""The lines of the summary at exit on how steps were counted, and on what `--steps`, `--modules` and `--ranks` chose.

Those options choose turns of the program's main loop (steps), layers of the model (modules), and processes of a
distributed job (ranks). Together they are the *scope*. An entry is one item of an option's list, such as `150-152`. A
`StepSource` is the kind of event by which steps were counted, such as an optimiser's updates.

`run_summary.noted(kind)` returns the texts of one kind that the program's processes have saved for the summary.
"""

import os
from collections.abc import Iterator

from optrace.model.scope import ChosenCalls
from optrace.model.scope.modules import ModuleChoice, suggest_modules
from optrace.model.scope.numbers import SIGNAL_ENTRY, NumberChoice, format_numbers
from optrace.recording.choosing.counter import StepSource
from optrace.recording.choosing.gate import format_step_match
from optrace.recording.summary_data import run_summary

_SOURCE_NAMES = {
    StepSource.MODULE: "the calls of the outermost module",
    StepSource.OPTIMISER: "the optimiser's steps",
    StepSource.PROGRAM: "optrace.step()",
}


def describe_scope() -> list[str]:
    """Return lines that say how the steps were counted, what the user chose, and which choices matched no call."""
    lines = []
    source = _best_step_source()
    if source:
        count = run_summary.counted_steps[source.name]
        lines.append(f"counted {count:,} {'step' if count == 1 else 'steps'} by {_SOURCE_NAMES[source]}")
    scope = _all_choices()
    if scope:
        lines.append(f"left out the calls outside {scope}")
        lines += run_summary.noted("note on steps")
        lines += _describe_unmatched(scope, source)
    return lines


def has_choices() -> bool:
    """Return whether the user chose any steps, modules or ranks."""
    return bool(_all_choices())


def _best_step_source() -> StepSource:
    """Return the most reliable kind of event by which any process has counted steps."""
    return max((StepSource[name] for name in run_summary.counted_steps), default=StepSource.NOTHING)


def _all_choices() -> ChosenCalls:
    """Return one scope that joins the choices of all the program's processes and `capture` blocks."""
    return ChosenCalls(
        NumberChoice(",".join(run_summary.noted("chosen steps")), "step"),
        ModuleChoice(";".join(run_summary.noted("chosen modules"))),
        NumberChoice(",".join(run_summary.noted("chosen ranks")), "rank"),
    )


def _describe_unmatched(scope: ChosenCalls, source: StepSource) -> Iterator[str]:
    """Yield a line for each entry that matched nothing.

    If no rank or no step matched at all, then the later options had no calls to match, so they are not reported.
    """
    ranks = list(map(int, run_summary.noted("rank")))
    yield from _describe_unmatched_ranks(scope.ranks, ranks)
    if scope.ranks and not any(rank in scope.ranks for rank in ranks):
        return
    yield from _describe_unmatched_steps(scope.steps, source)
    if scope.steps and not run_summary.noted("used steps"):
        return
    modules = run_summary.noted("called module")
    for entry in scope.modules.unmatched(modules):
        yield f"the --modules entry {str(entry)!r} matched no call{suggest_modules(entry, modules)}"


def _describe_unmatched_ranks(choice: NumberChoice, ranks: list[int]) -> Iterator[str]:
    # If each rank prints its own summary, it has not met the other ranks. This variable says how many there are.
    world_size = os.environ.get("WORLD_SIZE", "")
    for entry in choice.unmatched(ranks):
        if not (world_size.isdecimal() and entry.first < int(world_size)):
            yield f"--ranks {entry} matched no process: the ranks here are {format_numbers(ranks)}"


def _describe_unmatched_steps(choice: NumberChoice, source: StepSource) -> Iterator[str]:
    # Each of these notes names an entry that matched a call, and what the steps were counted by at that time.
    used = set(run_summary.noted("used steps"))
    advice = "" if source else ": no step ended; call optrace.step() at the end of each"
    for entry in map(str, choice.ranges):
        if used.isdisjoint([format_step_match(entry, StepSource.NOTHING), format_step_match(entry, source)]):
            yield f"--steps {entry} matched no call{advice}"
    # The entry `signal` asks for the step that follows each SIGUSR2.
    if choice.has_signal and format_step_match(SIGNAL_ENTRY, StepSource.NOTHING) not in used:
        yield f"--steps signal matched no call{advice or ': no step with calls followed a SIGUSR2'}"
