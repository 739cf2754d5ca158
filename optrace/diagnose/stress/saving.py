"""Writing a fault as a case, and naming the command that shows it again if `optrace replay` does not.

A *fault* is a failure of the kernel on a call that a stress test derived from a recorded one. A *family* is one way to
derive calls, such as changing their sizes. A `FamilyResult` is what one family found for one op.
"""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from optrace.diagnose.stress.faults import Fault
from optrace.diagnose.stress.results import FamilyResult
from optrace.diagnose.stress.settings import DEFAULT_BUDGET, FAMILY_NAMES, StressSettings
from optrace.model.errors import CaseError
from optrace.replay.options import DEFAULT_TIMEOUT, ReplayOptions
from optrace.store.case import Case

DEFAULT_FOLDER = Path("stress_cases")
_MOST_ELEMENTS_AS_NUMBERS = 1000  # A case this small is written with readable numbers.


def save_faults(
    results: Iterable[FamilyResult], folder: Path, source: Path, options: ReplayOptions, settings: StressSettings
) -> None:
    """Write the case of each fault to `folder`, and put its path in the fault's verdict.

    `source` is the path of the recorded cases, as the user gave it to `optrace stress`.
    """
    for result in results:
        if result.fault:
            saved = save_case(result.fault.case, folder)
            verdict = replace(result.fault.verdict, id=saved.id, path=str(saved.path))
            if command := _command_that_shows(result.fault, result, saved, source, options, settings):
                verdict.reason += f"; to see it again: {command}"
            result.fault = replace(result.fault, verdict=verdict)


def save_case(case: Case, folder: Path) -> Case:
    """Write the case to `folder`, and return the written case. One whose values cannot be read is returned as it is."""
    is_readable = sum(tensor.count for tensor in case.record.tensors.values()) <= _MOST_ELEMENTS_AS_NUMBERS
    try:
        return case.save(folder, "numbers" if is_readable else "auto")
    except CaseError:
        return case


def _command_that_shows(
    fault: Fault, result: FamilyResult, saved: Case, source: Path, options: ReplayOptions, settings: StressSettings
) -> str | None:
    """Return the `optrace stress` command that shows the fault again, or None if replaying the saved case does."""
    if fault.reproduced_by == "replay":
        return None
    families = settings.families if fault.depends_on_earlier_calls else (result.family,)
    # With "stress", the saved case shows the fault. Otherwise, only the recorded cases do.
    words = [str(saved.path)] if fault.reproduced_by == "stress" else [str(source), "--ops", result.op]
    if families != FAMILY_NAMES:
        words += ["--only", ",".join(families)]
    if settings.budget > DEFAULT_BUDGET:
        words += ["--budget", f"{settings.budget:g}"]
    if options.golden_folder and fault.reproduced_by != "stress":
        words += ["--golden", str(options.golden_folder)]
    if options.timeout != DEFAULT_TIMEOUT:
        words += ["--timeout", f"{options.timeout:g}"]
    if settings.seed:
        words += ["--seed", str(settings.seed)]
    return shlex.join(["optrace", "stress", *words, *command_line_flags(options)])


def command_line_flags(options: ReplayOptions) -> list[str]:
    """Return the command-line options that choose the same kernel, reference and way of judging."""
    words = [word for module in options.kernel_modules for word in ("--impl", module)]
    words += [word for module in options.reference_names for word in ("--ref", module)]
    if options.device:
        words += ["--device", options.device]
    if options.criteria:
        words += ["--criteria", ",".join(f"{name}={threshold}" for name, threshold in options.criteria.items())]
    if options.compile:
        words.append("--compile")
    if options.requires_gradients:
        words.append("--grad")
    return words
