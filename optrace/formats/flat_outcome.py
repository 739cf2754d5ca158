"""The outcome of a case from a format that only lists its outputs, as suites and prototxt files do."""

from optrace.model.record import Outcome, Tensor


def flat_outcome(outputs: dict[str, Tensor], ignored: str | None = None) -> Outcome | None:
    """Return the outcome of a call that returns these tensors: one alone, or several as a tuple.

    Return None if there are no outputs. `ignored` is the reason why the stored values of the outputs must not be used,
    if there is such a reason.
    """
    if not outputs:
        return None
    nodes = [{"tensor": name} for name in outputs]
    result = nodes[0] if len(nodes) == 1 else {"tuple": nodes}
    return Outcome(result, outputs, ignored=ignored)
