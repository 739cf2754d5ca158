"""Making goldens with a reference, and replaying against them."""

from collections.abc import Iterator

import numpy as np

from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.record import Tensor
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.invocation import Invocation, Raised
from optrace.replay.calling.poison import is_unmistakable, still_poisoned
from optrace.replay.checking.observation import Observed, Output
from optrace.replay.checking.verdict import Verdict
from optrace.replay.distributed.collective import FRAMEWORK, gathered, part_of, shares
from optrace.replay.executor import Executor
from optrace.replay.trial import Trial
from optrace.runtime import adapters
from optrace.store.case import Case


class GoldenExecutor(Executor):
    """Gives suite cases the values of their goldens, if the plan has any."""

    def verdict(self, case: Case) -> Verdict:
        verdict = super().verdict(case)
        if self.plan.golden and case.in_suite and verdict.cause == "unreadable":
            return Verdict("error", verdict.reason).of(case)
        return verdict

    def trial(self, case: Case) -> Trial:
        if self.plan.local_rank is not None and self.plan.device:
            adapters.collectives(FRAMEWORK).select(self.plan.device)
        return super().trial(case if case.record.world_size else shares(case, self.plan.golden)[0])


def golden_values(case: Case, reference: Implementation) -> Iterator[dict[str, Array]]:
    """Each rank's inputs, and the outputs that the reference gives it, by name."""
    ranks, declared, world_size = shares(case), case.record.outputs, case.record.world_size
    if not declared:
        raise Unsupported("the case declares no output_tensors")
    try:
        whole = Invocation(gathered(ranks) if world_size else case, reference).observe()
    except Raised as error:
        raise Unsupported(f"the reference refuses the input: {error}") from error
    for rank, share in enumerate(ranks):
        outputs = _outputs(part_of(whole, rank, world_size) if world_size else whole, declared)
        yield {name: share.read_input(name) for name in case.record.tensors} | outputs


def _outputs(observed: Observed, declared: dict[str, Tensor]) -> dict[str, Array]:
    if len(observed.result) != len(declared):
        raise Unsupported(f"the reference returned {len(observed.result)} outputs; the case has {len(declared)}")
    pairs = zip(declared.items(), observed.result.values(), strict=True)
    return {name: _as_declared(name, tensor, output) for (name, tensor), output in pairs}


def _as_declared(name: str, tensor: Tensor, output: Output) -> Array:
    """A reference may work in a wider dtype. Floats are rounded, and all else must fit."""
    if output.array is None or output.array.shape != tensor.shape:
        raise Unsupported(f"the reference returned {output} for {name}, which is {tensor}")
    own = output.array.dtype.name
    if output.is_argument and is_unmistakable(own) and still_poisoned(output.array, own).any():
        raise Unsupported(f"the reference does not write all of {name}")
    with np.errstate(all="ignore"):
        values = output.array.astype(numpy_dtype(tensor.dtype))
    if not DTYPES[tensor.dtype].inexact and not np.array_equal(values, output.array):
        raise Unsupported(f"the reference returned values for {name} that {tensor.dtype} cannot hold")
    return values
