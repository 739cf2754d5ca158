"""Finding the preconditions that an op does not state, but that all its recorded calls meet, and not by chance.

A kernel may rely on such a precondition, even if its trusted reference accepts other inputs. None are assumed for a
framework's own op, since its documentation says what it accepts. A `Case` is a recorded call, and a `Variant` is a copy
of one whose input values are in memory.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from optrace.diagnose.stress.valid_inputs.arrays import as_double
from optrace.diagnose.variants.variant import Variant
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.model.errors import CaseError, Unsupported
from optrace.replay.calling.widening import input_values
from optrace.runtime import adapters
from optrace.store.case import Case

_MOST_CASES_READ = 64
_MOST_ROWS_MEASURED = 4096
_SHORTEST_PERMUTATION = 8  # Fewer random integers may form a permutation by chance.
# Mishandling repeated indices is a common bug, so repeats are avoided only if the evidence is very strong.
_LARGEST_CHANCE_OF_NO_REPEATS = 1e-9
_NORM_TOLERANCE = 1e-4  # This is tight, since random weights of a wide layer often have norms near 1.


class EvidenceOfAllCalls:
    """Tells what is true of one input, both in the `recorded` call and in the op's other `cases`."""

    def __init__(self, recorded: Variant, cases: Sequence[Case]) -> None:
        self._recorded = recorded
        self._cases = cases
        self._is_builtin = adapters.is_builtin(recorded.record.op)

    def is_permutation(self, name: str) -> bool:
        """Return whether the input has each integer below its size once, and is not simply counting up or down."""
        values = self._recorded.values[name]
        is_shuffled = values.size >= _SHORTEST_PERMUTATION and not _are_consecutive(values.reshape(-1))
        return is_shuffled and self._is_always_true(name, lambda values: are_permutations(values.reshape(-1)))

    def has_permuted_rows(self, name: str) -> bool:
        """Return whether each row of the input is a permutation, and the rows do not all simply count up or down."""
        values = np.atleast_1d(self._recorded.values[name])
        is_shuffled = values.shape[-1] >= _SHORTEST_PERMUTATION and not _are_consecutive(values)
        return is_shuffled and self._is_always_true(name, are_permutations)

    def never_repeats(self, name: str) -> bool:
        """Return whether the input has no index twice, although random indices would surely have had some."""
        if not self._is_always_true(name, is_distinct):
            return False
        # Many calls may have been given the same indices. They count once.
        chances = {hash(values.tobytes()): _chance_of_no_repeats(values) for values in self._values_in_all_calls(name)}
        return math.prod(chances.values()) < _LARGEST_CHANCE_OF_NO_REPEATS

    def has_unit_rows(self, name: str) -> bool:
        """Return whether each row of a float input has the Euclidean norm 1, apart from rows of zeros."""
        values = self._recorded.values[name]
        has_rows = values.ndim > 0 and values.shape[-1] > 1 and bool(values.any())
        return has_rows and self._is_always_true(name, _has_unit_rows)

    def _is_always_true(self, name: str, condition: Callable[[Array], bool]) -> bool:
        return not self._is_builtin and all(map(condition, self._values_in_all_calls(name)))

    def _values_in_all_calls(self, name: str) -> Iterator[Array]:
        """Yield the input's values in the recorded call, and then in each other case that stores values for it."""
        yield np.atleast_1d(self._recorded.values[name])
        for case in islice(self._cases, _MOST_CASES_READ):
            tensor = case.record.tensors.get(name)
            if tensor is not None and tensor.has_values and tensor.count:
                with suppress(Unsupported, CaseError):  # A damaged case is reported later, when it is replayed.
                    yield np.atleast_1d(input_values(case, name))


def is_distinct(values: Array) -> bool:
    """Return whether no integer occurs twice. Negative ones, which are padding, do not count."""
    present = values[values >= 0]
    return np.unique(present).size == present.size


def are_permutations(rows: Array) -> bool:
    """Return whether each row has each integer below the row's length once."""
    return bool((np.sort(rows) == np.arange(rows.shape[-1])).all())


def _are_consecutive(rows: Array) -> bool:
    """Return whether the integers of each row count up or down by one, as positions do."""
    steps = np.diff(rows.astype(np.int64))
    return bool((steps == 1).all() or (steps == -1).all())


def _chance_of_no_repeats(values: Array) -> float:
    """Return the probability that as many random integers from the same range would all differ."""
    present = values[values >= 0]
    if _are_consecutive(present):  # Hand-written examples have consecutive indices, whatever the op allows.
        return 1.0
    choices = int(present.max()) - int(present.min()) + 1
    return float(np.prod(1 - np.arange(present.size) / choices))


def _has_unit_rows(values: Array) -> bool:
    rows = values.reshape(-1, values.shape[-1])
    norms = np.linalg.norm(as_double(rows[:: 1 + len(rows) // _MOST_ROWS_MEASURED]), axis=-1)
    tolerance = max(_NORM_TOLERANCE, DTYPES[values.dtype.name].eps)
    return bool((np.abs(norms[norms != 0] - 1) <= tolerance).all())
