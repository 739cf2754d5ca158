"""Sorting an op's cases into kinds of call. Calls of one kind differ only in their sizes, numbers and values."""

from collections.abc import Hashable, Iterable

from optrace.diagnose.variants.sizes import number_arguments, with_arguments
from optrace.model.record import Tensor
from optrace.store.case import Case

_BEST_ELEMENT_COUNT = 1 << 12  # A call of about this size is quick, and yet shows what its inputs are like.


def sort_into_kinds(cases: Iterable[Case]) -> list[list[Case]]:
    """Return the cases of each kind, with the one that suits stress best first.

    The kinds are ordered so that each set of dtypes comes once before any comes again.
    """
    by_kind: dict[Hashable, list[Case]] = {}
    for case in sorted(cases, key=_unsuitability):
        by_kind.setdefault(_kind_of(case), []).append(case)
    seen_dtypes: list[set[str]] = []
    places = []
    for first, *_ in by_kind.values():
        dtypes = {tensor.dtype for tensor in first.record.tensors.values()}
        places.append(seen_dtypes.count(dtypes))
        seen_dtypes.append(dtypes)
    return [kind for _, kind in sorted(zip(places, by_kind.values(), strict=True), key=lambda pair: pair[0])]


def _kind_of(case: Case) -> Hashable:
    record = case.record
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
    """Return a sort key. A good case has its inputs' values, and no sizes that are 1 or are equal by chance."""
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
