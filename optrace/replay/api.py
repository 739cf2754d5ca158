"""`optrace.check` and `optrace.compare`, for tests that users write themselves.

A *case* is one recorded call. `criteria` are thresholds for errors, by the name of a metric, as in `diff1=3e-3`.
"""

from collections.abc import Mapping
from typing import Any

from optrace.model.criteria import parse_criteria
from optrace.model.errors import CaseError, UsageError
from optrace.replay.binding.lookup import OneFunctionForAllOps
from optrace.replay.calling.observing import observe_result
from optrace.replay.checking.judging import judge_results
from optrace.replay.checking.observation import ObservedCall
from optrace.replay.checking.values import JudgingRules
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.options import FLOAT64_REFERENCE, ReplayOptions
from optrace.store.case import Case


def check(
    case: Case,
    impl: Any = None,
    *,
    ref: Any = None,
    criteria: str | Mapping[str, float] | None = None,
    device: str | None = None,
    compile: bool = False,
    grad: bool = False,
) -> Verdict:
    """Replay one case on the function `impl`, in this process. A framework's own op needs no `impl`.

    `ref` gives the expected results. It is a function, or "float64" for the framework's own op on the CPU in double
    precision. With `compile`, the framework compiles `impl` first. With `grad`, every float input must get a gradient.
    """
    if not isinstance(case, Case):
        raise UsageError(f"check needs a case from optrace.load, not a {type(case).__name__}")
    verdict = executor_for_functions(impl, ref, criteria, device, compile, grad).judge(case)
    if verdict.cause == "unreadable":
        raise CaseError(verdict.reason)
    return verdict


def executor_for_functions(
    impl: Any, ref: Any, criteria: str | Mapping[str, float] | None, device: str | None, compile: bool, grad: bool
) -> Executor:
    """Return the object that runs and judges cases in this process, given the arguments of `check`."""
    is_ref_a_string = isinstance(ref, str)
    if is_ref_a_string and ref != FLOAT64_REFERENCE:
        raise UsageError(f"ref must be a function or {FLOAT64_REFERENCE!r}, not {ref!r}")
    options = ReplayOptions(
        reference_names=(ref,) if is_ref_a_string else (),
        device=str(device) if device else None,
        compile=compile,
        criteria=parse_criteria(criteria),
        requires_gradients=grad,
    )
    kernel_finder = None if impl is None else OneFunctionForAllOps(impl)
    reference_finder = None if ref is None or is_ref_a_string else OneFunctionForAllOps(ref)
    return Executor(options, kernel_finder=kernel_finder, reference_finder=reference_finder)


def compare(actual: Any, expected: Any, criteria: str | Mapping[str, float] | None = None) -> Verdict:
    """Judge tensors of any framework, numbers, or containers of them. `expected` may have a wider dtype."""
    rules = JudgingRules(
        parse_criteria(criteria), advice_if_maybe_rounding="check a case with ref=, which optrace replay calls --ref"
    )
    return judge_results(ObservedCall(observe_result(actual)), ObservedCall(observe_result(expected)), rules)
