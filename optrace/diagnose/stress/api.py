"""`optrace.stress`, for tests that users write themselves.

A *family* is one way to derive calls from a recorded one, such as changing its sizes. A *fault* is a wrong value, a
write outside a buffer, a crash or a hang.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from optrace.diagnose.stress.jobs.runner import InProcessRunner
from optrace.diagnose.stress.one_op import OpStressTest
from optrace.diagnose.stress.results import FamilyResult
from optrace.diagnose.stress.saving import save_case
from optrace.diagnose.stress.settings import DEFAULT_BUDGET, StressSettings, parse_families
from optrace.model.errors import CaseError, UsageError
from optrace.replay.api import executor_for_functions
from optrace.replay.checking.verdict import Verdict
from optrace.store.case import Case


def stress(
    case: Case,
    impl: Any = None,
    *,
    ref: Any = None,
    only: str | Iterable[str] | None = None,
    budget: float = DEFAULT_BUDGET,
    seed: int = 0,
    output: str | os.PathLike[str] | None = None,
    criteria: str | Mapping[str, float] | None = None,
    device: str | None = None,
    compile: bool = False,
    grad: bool = False,
) -> Verdict:
    """Judge the function `impl` on unusual calls that are derived from one case, in this process.

    `only` names the families to try, and `budget` is in seconds. The verdict names each family that found a fault. Its
    notes list the calls on which `impl` raised an exception although `ref` did not, and what was not tried. With
    `output`, the faults are written to that folder as cases. `ref` is the trusted function to compare with. It and the
    other options mean the same as in `optrace.check`.
    """
    if not isinstance(case, Case):
        raise UsageError(f"stress needs a case from optrace.load, not a {type(case).__name__}")
    settings = StressSettings(parse_families(only), budget, seed)
    # The executor runs cases on the kernel and on the reference.
    executor = executor_for_functions(impl, ref, criteria, device, compile, grad)
    # There is one result for each family.
    results = OpStressTest([case], InProcessRunner(executor), settings).run()
    verdict = _verdict_on_all(results).for_case(case)
    if verdict.cause == "unreadable":
        raise CaseError(verdict.reason)
    saved = [save_case(result.fault.case, Path(output)) for result in results if result.fault and output is not None]
    return verdict.for_case(saved[0]) if saved else verdict


def _verdict_on_all(results: list[FamilyResult]) -> Verdict:
    """Combine the families' results into one verdict.

    If there are faults, it is the first fault's verdict, with the reasons of all the faults. Otherwise it is a pass if
    any family passed.
    """
    families_by_reason: dict[str, list[str]] = {}
    for result in results:
        if result.fault:
            families_by_reason.setdefault(result.verdict.reason, []).append(result.family)
    notes = [
        f"{result.family}: {result.verdict.reason}" for result in results if result.verdict.reason and not result.fault
    ]
    if families_by_reason:
        first = next(result.verdict for result in results if result.fault)
        reasons = (f"{', '.join(families)}: {reason}" for reason, families in families_by_reason.items())
        return replace(first, reason="\n".join(reasons), notes=notes)
    if any(result.verdict.passed for result in results):
        return Verdict("pass", notes=notes)
    return replace(results[0].verdict, notes=notes)
