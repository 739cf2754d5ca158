"""Making a `CallOutcome` (how a call ended) for a file format that gives only a flat list of output tensors."""

from optrace.model.record import CallOutcome, Tensor


def flat_outcome(outputs: dict[str, Tensor], ignored: str | None = None) -> CallOutcome | None:
    """Return the outcome of a call that returns these tensors. Several tensors are returned as a tuple.

    Return None if there are no outputs. `ignored` is the reason why the stored values of the outputs must not be used,
    if there is such a reason.
    """
    if not outputs:
        return None
    # In a case's JSON, `{"tensor": "x"}` stands for the tensor named x.
    tensor_references = [{"tensor": name} for name in outputs]
    result = tensor_references[0] if len(tensor_references) == 1 else {"tuple": tensor_references}
    return CallOutcome(result, outputs, ignored=ignored)
