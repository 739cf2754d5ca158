"""Limits on the error between two runs that `--stats` logged. They follow from a call's dtypes, or from criteria.

`--stats` logs a *fingerprint*, which is a few numbers, in place of a tensor's values. *Criteria* map the names of error
metrics to thresholds. A `Case` is one recorded call, and `CallOperands` has its inputs and outputs. A dtype's `eps` is
the distance from 1 to its next number, so the *coarsest* dtype has the largest `eps`.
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

# The metrics that measure the error relative to the size of the values. Fingerprints give only the relative error of a
# whole tensor, which is used in place of each of them.
_RELATIVE_METRICS = ("diff2", "diff1", "rtol")

# The key is `id(case)`. The entry holds the case too, so that no other object can get that id.
_declared_eps_by_case: BoundedCache[int, tuple[Case, float]] = BoundedCache(8192)


def relative_error_limit(criteria: Criteria, is_required: bool) -> float | None:
    """Return the relative error that the criteria allow, or None if they have no metric that fingerprints can check.

    If `is_required`, a metric that fingerprints cannot check raises `UsageError`. Otherwise it is ignored.
    """
    others = [metric for metric in criteria if metric not in (*_RELATIVE_METRICS, "exact")]
    if others and is_required:
        raise UsageError(f"fingerprints cannot give {others[0]}; use exact, or diff2 for the relative error")
    if "exact" in criteria:
        return 0.0
    return min([criteria[metric] for metric in _RELATIVE_METRICS if metric in criteria], default=None)


def coarsest_eps_of_calls(a: CallOperands, b: CallOperands) -> float:
    """Return the `eps` of the coarsest dtype that either of two calls may have rounded its values to."""
    tensors = [output.tensor for call in (a, b) for output in call.outputs.values() if output.tensor]
    return max(_declared_eps(a.case), _declared_eps(b.case), *[DTYPES[tensor.dtype].eps for tensor in tensors])


def _declared_eps(case: Case) -> float:
    """Return the largest `eps` among a call's inputs, and of any lower precision that it may compute in."""
    entry = _declared_eps_by_case.get(id(case))
    if entry is None:
        entry = _declared_eps_by_case.put(id(case), (case, _find_declared_eps(case)))
    _, eps = entry
    return eps


def _find_declared_eps(case: Case) -> float:
    record = case.record
    # Only a tensor's framework knows whether it computes float32 as TF32. Some logs do not name the framework, but an
    # op whose name starts with "aten." is PyTorch's.
    if record.op.startswith("aten."):
        tensors = {name: replace(tensor, framework="torch") for name, tensor in record.tensors.items()}
        record = replace(record, tensors=tensors)
    dtypes = [tensor.dtype for tensor in record.tensors.values()]
    launch_dtypes = recorded_launch_dtypes(record)  # the lower precisions that the call's Triton kernels used
    if compute_dtype := declared_compute_dtype(record, device=None, launch_dtypes=launch_dtypes):
        dtypes.append("float16" if compute_dtype == "tfloat32" else compute_dtype)  # These two are equally precise.
    return max([DTYPES[dtype].eps for dtype in dtypes], default=0.0)


def largest_error_without_drift(eps: float) -> float:
    """Return the largest relative error at which two runs still agree on a third of their digits.

    With a larger error they have *drifted* apart, even if only rounding is to blame.
    """
    return float(max(eps, DTYPES["float32"].eps) ** (1 / 3))


def underflow_error(pair: OperandPair) -> float:
    """Return the absolute error that underflow can cause in a tensor. `pair` has that tensor as each run has it."""
    dtypes = [DTYPES[operand.tensor.dtype] for operand in (pair.a, pair.b) if operand and operand.tensor]
    return max([dtype.smallest_normal * dtype.eps for dtype in dtypes], default=0.0)
