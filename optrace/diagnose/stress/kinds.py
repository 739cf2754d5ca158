"""Sorting an op's cases into kinds of call. Calls of one kind differ only in their sizes, numbers and values."""

from collections.abc import Hashable, Iterable

from optrace.diagnose.variants.sizes import number_arguments, with_arguments
from optrace.model.record import Tensor
from optrace.store.case import Case

# A call of about this size is quick, and still has enough values to show the properties of its inputs.
_BEST_ELEMENT_COUNT = 1 << 12


def sort_into_kinds(cases: Iterable[Case]) -> list[list[Case]]:
    """Return the cases of each kind. Each list starts with the case from which other calls are best derived.

    The kinds are ordered so that each set of dtypes comes once before any set comes a second time.
    """
    by_kind: dict[Hashable, list[Case]] = {}
    for case in sorted(cases, key=_unsuitability):
        by_kind.setdefault(_kind_of(case), []).append(case)
    seen_dtypes: list[set[str]] = []
    earlier_kinds_with_same_dtypes = []
    for first, *_ in by_kind.values():
        dtypes = {tensor.dtype for tensor in first.record.tensors.values()}
        earlier_kinds_with_same_dtypes.append(seen_dtypes.count(dtypes))
        seen_dtypes.append(dtypes)
    ranked_kinds = zip(earlier_kinds_with_same_dtypes, by_kind.values(), strict=True)
    return [kind for _, kind in sorted(ranked_kinds, key=lambda pair: pair[0])]


def _kind_of(case: Case) -> Hashable:
    """Return a key that is equal for cases of the same kind."""
    record = case.record  # the content of the case's file
    numbers = {
        path: type(value).__name__ for path, value in number_arguments(record).items() if not isinstance(value, bool)
    }
    # Each number among the arguments is replaced by the name of its type.
    without_numbers = with_arguments(record, numbers)
    # `state` has the framework's settings during the call, such as autocast.
    arguments = repr((without_numbers.args, without_numbers.kwargs, without_numbers.params, record.state))
    return arguments, *map(_kind_of_tensor, record.tensors.values())


def _kind_of_tensor(tensor: Tensor) -> Hashable:
    # Traits are a framework's flags on a tensor, such as `requires_grad`.
    return tensor.dtype, len(tensor.shape), tensor.device, tensor.is_contiguous, tensor.traits


def _unsuitability(case: Case) -> tuple[object, ...]:
    """Return a sort key that is lowest for the case from which other calls are best derived.

    The best case returned normally, has its inputs' values, and has no sizes that are 1 or are equal by chance.
    """
    shapes = [tensor.shape for tensor in case.record.tensors.values()]
    element_count = max(sum(tensor.count for tensor in case.record.tensors.values()), 1)
    return (
        case.status != "ok",
        not case.record.has_exact_inputs,
        sum(size <= 1 for shape in shapes for size in shape),
        -len({size for shape in shapes for size in shape}),
        max(element_count / _BEST_ELEMENT_COUNT, _BEST_ELEMENT_COUNT / element_count),
        case.id,
    )
