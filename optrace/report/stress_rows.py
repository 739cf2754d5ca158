"""The rows of the page of `optrace stress`, which tries kernels on harder calls that it derives from recorded cases.

There is one row for each op and family. A *family* is one way to derive calls, such as other sizes. A *try* is one
derived call, or one sequence of calls. A *fault* is a failure on a try, and has been saved as a case. A *limit* is a
valid call on which the kernel raised.
"""

import shlex
from dataclasses import replace
from pathlib import Path

from optrace.diagnose.stress.results import FamilyResult
from optrace.diagnose.stress.settings import DEFAULT_BUDGET, StressSettings
from optrace.formats.load import read_cases
from optrace.replay.checking.verdict import Verdict
from optrace.replay.options import ReplayOptions
from optrace.replay.replayer import Replayer
from optrace.report.commands import command_for_case, flags_for_replay
from optrace.report.rows import PageRow
from optrace.store.case import Case

_SECONDS_FOR_A_HANG = 2.0  # A kernel that is known to hang runs only this long before its stack is taken.


def page_rows_for_stress(
    results: list[FamilyResult], source: Path, options: ReplayOptions, settings: StressSettings
) -> list[PageRow]:
    """Return the rows for the page. `source` is the path of the recorded cases.

    If `optrace replay` can reproduce a fault, its case is replayed once here. That gives a picture of where its errors
    lie, or the stack of its crash.
    """
    rows = []
    verdict_by_fault_path: dict[Path, Verdict] = {}  # Several families may share a fault.
    for result in results:
        verdict = result.verdict
        verdict.notes = [f"it refuses {limit}" for limit in result.limits.values()]
        if verdict.passed:
            verdict.reason = ""  # The reason would only repeat the limits that the notes list.
        case = _saved_case(verdict) if result.fault else None
        command = _stress_command(result, source, options, settings)
        if case and result.fault and result.fault.reproduced_by == "replay":
            if case.path not in verdict_by_fault_path:
                verdict_by_fault_path[case.path] = _replay_for_page(case, verdict, options)
            verdict.error_map = verdict_by_fault_path[case.path].error_map
            verdict.crash_trace = verdict_by_fault_path[case.path].crash_trace
            command = command_for_case("replay", case, flags_for_replay(options))
        rows.append(PageRow(case, verdict, command, result.family, result.tries))
    return rows


def _saved_case(verdict: Verdict) -> Case | None:
    """Return the case of a fault, or None if its file cannot be read."""
    cases = (case for case in read_cases(Path(verdict.path)) if isinstance(case, Case) and case.id == verdict.id)
    return next(cases, None)


def _replay_for_page(case: Case, fault: Verdict, options: ReplayOptions) -> Verdict:
    """Replay a fault's case, and return a verdict that has the map of its errors or the stack of its crash."""
    if fault.cause == "timeout":
        options = replace(
            options, timeout=min(options.timeout, _SECONDS_FOR_A_HANG), import_timeout=options.seconds_to_import
        )
    with Replayer(options.for_html_report()) as replayer:
        return replayer.judge(case)


def _stress_command(result: FamilyResult, source: Path, options: ReplayOptions, settings: StressSettings) -> str:
    """Return the command that repeats this family's tries.

    If the fault shows only after the calls of other families, the command runs all the families that were chosen.
    """
    needs_other_families = result.fault is not None and result.fault.depends_on_earlier_calls
    families = settings.families if needs_other_families else (result.family,)
    words = ["optrace", "stress", str(source), f"--ops={result.op}", "--only", ",".join(families)]
    if settings.budget > DEFAULT_BUDGET:
        words += ["--budget", f"{settings.budget:g}"]
    if settings.seed:
        words += ["--seed", str(settings.seed)]
    return shlex.join([*words, *flags_for_replay(options)])
