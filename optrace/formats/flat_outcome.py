"""The outcome of a case from a format that only lists its outputs, as suites and prototxt files do."""

from optrace.model.record import Outcome, Tensor


def flat_outcome(outputs: dict[str, Tensor], ignored: str | None = None) -> Outcome | None:
    """Return the outcome of a call that returns these tensors: one alone, or several as a tuple. None if there is none.

    `ignored` is the reason why the stored values of the outputs must not be used, if there is such a reason.
    """
    if not outputs:
        return None
    references = [{"tensor": name} for name in outputs]
    result = references[0] if len(references) == 1 else {"tuple": references}
    return Outcome(result, outputs, ignored=ignored)
