"""The limits on an estimated error that follow from a call's dtypes, or from criteria.

Criteria are metrics with thresholds, such as `diff2=1e-3`. An operand is one tensor or plain value among a call's
inputs or outputs, and an `OperandPair` has it as `a` in run A and as `b` in run B. `CallOperands` has all of one call's
operands, and its case. A *fingerprint* is the few numbers that `--stats` logs in place of a tensor's values. A dtype's
`eps` is the distance from 1 to its next number.
"""

from msgspec.structs import replace

from optrace.diagnose.diff.operand_pairs import OperandPair
from optrace.diagnose.operands import CallOperands
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES
from optrace.model.errors import UsageError
from optrace.replay.op_knowledge import declared_compute_dtype, recorded_launch_dtypes
from optrace.runtime.bounded_cache import BoundedCache
from optrace.store.case import Case

# Metrics of the error relative to the values. The relative error of a whole tensor can stand in for these.
_RELATIVE_METRICS = ("diff2", "diff1", "rtol")

_declared_eps_by_case: BoundedCache[int, tuple[Case, float]] = BoundedCache(8192)  # by id, with the case kept alive


def relative_error_limit(criteria: Criteria, is_required: bool) -> float | None:
    """Return the relative error that the criteria allow, or None if they say nothing that fingerprints can show.

    If `is_required`, other metrics raise `UsageError`.
    """
    others = [metric for metric in criteria if metric not in (*_RELATIVE_METRICS, "exact")]
    if others and is_required:
        raise UsageError(f"fingerprints cannot give {others[0]}; use exact, or diff2 for the relative error")
    if "exact" in criteria:
        return 0.0
    return min([criteria[metric] for metric in _RELATIVE_METRICS if metric in criteria], default=None)


def rounding_eps(a: CallOperands, b: CallOperands) -> float:
    """Return the `eps` of the coarsest dtype that either of two calls may have rounded its values to."""
    tensors = [output.tensor for call in (a, b) for output in call.outputs.values() if output.tensor]
    return max(_declared_eps(a.case), _declared_eps(b.case), *[DTYPES[tensor.dtype].eps for tensor in tensors])


def _declared_eps(case: Case) -> float:
    """Return the largest `eps` among a call's inputs, and of any lower precision that it may compute in."""
    _, eps = _declared_eps_by_case.get(id(case)) or _declared_eps_by_case.put(id(case), (case, _find_eps(case)))
    return eps


def _find_eps(case: Case) -> float:
    record = case.record
    # A call that was logged without a case does not name its framework, whose adapter knows where TF32 is used.
    if record.op.startswith("aten."):
        tensors = {name: replace(tensor, framework="torch") for name, tensor in record.tensors.items()}
        record = replace(record, tensors=tensors)
    dtypes = [tensor.dtype for tensor in record.tensors.values()]
    if compute_dtype := declared_compute_dtype(record, None, recorded_launch_dtypes(record)):
        dtypes.append("float16" if compute_dtype == "tfloat32" else compute_dtype)  # These two are equally precise.
    return max([DTYPES[dtype].eps for dtype in dtypes], default=0.0)


def drift_limit(eps: float) -> float:
    """Return the relative error past which two runs have drifted apart: they agree on under a third of their digits."""
    return float(max(eps, DTYPES["float32"].eps) ** (1 / 3))


def underflow_error(pair: OperandPair) -> float:
    """Return the absolute error of values that are too small for the dtype that one of the runs has for them."""
    dtypes = [DTYPES[operand.tensor.dtype] for operand in (pair.a, pair.b) if operand and operand.tensor]
    return max([dtype.smallest_normal * dtype.eps for dtype in dtypes], default=0.0)
