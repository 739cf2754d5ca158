"""Turning a case that has pools into an ordinary, small case, whose sizes, layouts and indices can then be changed.

A *pool* is a large tensor, such as a paged KV cache, of which a case stores only the rows that the call touches. A
large pool is cut down to those rows and their neighbours, and the integers that point into it are renumbered. The rows
that the case did not store are filled with made-up values.

A `Variant` is a copy of a case that can be resized. A `SizeLocation` in it is an axis of a tensor, or an
`IntArgumentPath`: the place of an integer among the arguments. A `Tensor` is the description of a tensor, and a
`CallOutcome` says what the call returned and changed.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from optrace.diagnose.variants.sizes import IntArgumentPath, SizeLocation
from optrace.diagnose.variants.variant import Variant
from optrace.model.dtypes import numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.inline import with_inline_values
from optrace.model.record import CallOutcome, Tensor
from optrace.replay.checking.poison import unwritten_pattern_for
from optrace.runtime.memory import tensors_with_touched_rows
from optrace.runtime.rows.guessing import is_index_tensor, possible_page_sizes
from optrace.store.case import Case

_LARGEST_UNCUT_BYTES = 1 << 20  # Smaller pools keep all their rows, so nothing has to be renumbered.
# If the indices into some pools are not found, only their unused last rows are cut off. What is left may be this large.
_LARGEST_BYTES_WITHOUT_RENUMBERING = 64 << 20


def with_all_rows_stored(case: Case, fills_with_nan: bool = False) -> Case:
    """Return the case with values in all rows of each pool, or the case itself if it has no pool.

    The untouched rows get a mix of the touched rows' values. With `fills_with_nan`, they get NaN, or an unlikely value
    if they hold integers. Raises `Unsupported` if a pool is large, and it is not clear how to renumber the indices into
    it.
    """
    if not any(tensor.rows for _, tensor in case.record.all_tensors):
        return case
    # If the case has no values, and so does not say which rows the call touches, this makes a guess.
    case = case.with_guessed_rows()
    variant = Variant.from_case(case, with_outputs=False)
    pools = tensors_with_touched_rows(case.record.tensors)
    # Pools with equally many rows, such as keys and values, share their indices. So there is one selection for each
    # number of rows.
    selections: dict[int, _RowSelection] = {}
    for row_count in {pool.shape[0] for pool in pools.values()}:
        alike = {name: pool for name, pool in pools.items() if pool.shape[0] == row_count}
        selections[row_count] = _select_rows(variant, alike)
    for selection in selections.values():
        variant = selection.apply(variant, fills_with_nan)
    whole = variant.to_case()
    inputs = {name: _as_recorded(tensor, case.record.tensors[name]) for name, tensor in whole.record.tensors.items()}
    record = replace(whole.record, tensors=inputs, outcome=_outcome_with_all_rows(case, variant, selections))
    return dataclasses.replace(whole, record=record)


@dataclass
class _RowSelection:
    """Which rows are kept of some pools with equally many rows, and which integers point into them."""

    pools: dict[str, Tensor]
    row_count: int
    kept: Array  # the old index of each new row, in ascending order
    # The integers to renumber, by the name of their tensor or their place among the arguments. Each has its page size:
    # the number by which it must be divided to give a row.
    indices: dict[str | IntArgumentPath, int] = dataclasses.field(default_factory=dict)

    def apply(self, variant: Variant, fills_with_nan: bool) -> Variant:
        """Return the variant in which the pools have just the kept rows, and values in all of them."""
        values = {name: self._fill(pool, variant.values[name], fills_with_nan) for name, pool in self.pools.items()}
        layouts = {name: replace(variant.layouts[name], rows=None) for name in self.pools}
        variant = variant.with_layouts(layouts).with_values(values)
        if len(self.kept) == self.row_count:
            return variant
        return self._with_renumbered_indices(self._with_fewer_rows(variant))

    def _with_fewer_rows(self, variant: Variant) -> Variant:
        """Cut each first dimension that is as long as the pools', and lower each integer that repeats that length."""
        sizes: dict[SizeLocation, int] = {}
        values = {}
        for size, length in variant.sizes.items():
            if length != self.row_count:
                continue
            if isinstance(size, IntArgumentPath):
                if size not in self.indices:
                    sizes[size] = len(self.kept)
            # The tensor is a pool, or has one value for each row of the pools.
            elif size.dim == 0 and size.tensor not in self.indices:
                sizes[size] = len(self.kept)
                if size.tensor in variant.values and size.tensor not in self.pools:
                    values[size.tensor] = variant.values[size.tensor][self.kept]
        return variant.with_sizes(sizes).with_values(values)

    def _with_renumbered_indices(self, variant: Variant) -> Variant:
        integers: dict[SizeLocation, int] = {}
        values = {}
        for place, page_size in self.indices.items():
            if isinstance(place, IntArgumentPath):
                integers[place] = int(self._renumber(np.array(variant.integer_arguments[place]), page_size))
            else:
                values[place] = self._renumber(variant.values[place], page_size)
        return variant.with_sizes(integers).with_values(values)

    def with_touched_values(self, whole: Array, tensor: Tensor, touched_values: Array) -> Array:
        """Return a copy of a pool that has been cut, with these values in the touched rows of `tensor`."""
        values = whole.copy()
        values[np.searchsorted(self.kept, tensor.touched_rows or ())] = touched_values
        return values

    def _fill(self, pool: Tensor, touched_values: Array, fills_with_nan: bool) -> Array:
        shape = (len(self.kept), *pool.shape[1:])
        if fills_with_nan:
            # This gives NaN, or an unlikely integer.
            others = unwritten_pattern_for(Tensor(pool.dtype, shape))
        elif touched_values.size:
            others = np.random.default_rng(0).choice(touched_values.reshape(-1), shape)
        else:
            others = np.zeros(shape, numpy_dtype(pool.dtype))
        return self.with_touched_values(others, pool, touched_values)

    def _renumber(self, indices: Array, page_size: int) -> Array:
        """Return the indices for the kept rows. Padding, which is negative or out of range, stays as it is."""
        rows, places_in_page = np.divmod(indices.astype(np.int64), page_size)
        new_rows = np.minimum(np.searchsorted(self.kept, rows), len(self.kept) - 1)
        is_padding = (rows < 0) | (rows >= self.row_count)
        return np.where(is_padding, indices, new_rows * page_size + places_in_page).astype(indices.dtype)


def _select_rows(variant: Variant, pools: dict[str, Tensor]) -> _RowSelection:
    """Choose which rows of these pools to keep. Raises `Unsupported` if the pools cannot be made small."""
    first = next(iter(pools.values()))
    row_count = first.shape[0]
    total_bytes = sum(pool.nbytes for pool in pools.values())
    if total_bytes <= _LARGEST_UNCUT_BYTES:
        return _RowSelection(pools, row_count, np.arange(row_count))
    touched = np.array(sorted({row for pool in pools.values() for row in pool.touched_rows or ()}), np.int64)
    # The neighbours stay, so that a kernel that is off by one row still finds a wrong one.
    kept = np.unique(np.clip(np.concatenate([touched - 1, touched, touched + 1, [0]]), 0, row_count - 1))
    # If the case does not say which rows the call touches, they have been guessed.
    is_guess = first.rows is not None and first.rows.is_guess
    if not is_guess and (indices := _find_indices(variant, first, touched)):
        return _RowSelection(pools, row_count, kept, indices)
    rows_in_use = int(kept[-1]) + 1
    if total_bytes * rows_in_use // row_count <= _LARGEST_BYTES_WITHOUT_RENUMBERING:
        return _RowSelection(pools, row_count, np.arange(rows_in_use))
    why = "the case has no values" if is_guess else "no integer argument has the indices of the rows that are kept"
    raise Unsupported(f"{' and '.join(pools)} cannot be made small enough to be changed, since {why}")


def _find_indices(variant: Variant, pool: Tensor, touched: Array) -> dict[str | IntArgumentPath, int]:
    """Return the places of the integers that point into a pool, each with its page size.

    The result is empty unless those integers together point to all the touched rows.
    """
    # The first and the last row may count as touched only because of padding, so they show nothing.
    inner_rows = set(touched.tolist()) - {0, pool.shape[0] - 1}
    indices: dict[str | IntArgumentPath, int] = {}
    explained: set[int] = set()
    for places, values in _integer_arguments(variant):
        for page_size in possible_page_sizes(pool):
            rows = {row for row in np.unique(values // page_size).tolist() if 0 < row < pool.shape[0] - 1}
            # A table may have stale entries that the call ignores, and the touched rows may be spread over several
            # tables.
            if rows and inner_rows and (rows <= inner_rows or inner_rows <= rows):
                indices |= dict.fromkeys(places, page_size)
                explained |= rows
                break
    return indices if inner_rows <= explained else {}


def _integer_arguments(variant: Variant) -> list[tuple[list[str | IntArgumentPath], Array]]:
    """Return the places and the values of the integers in each argument: in a tensor, or as Python numbers."""
    arguments: list[tuple[list[str | IntArgumentPath], Array]] = [
        ([name], values.astype(np.int64))
        for name, values in variant.values.items()
        if is_index_tensor(variant.layouts[name])
    ]
    by_argument: dict[object, list[IntArgumentPath]] = {}
    for place, value in variant.integer_arguments.items():
        if abs(value) < 2**63:
            by_argument.setdefault(place.path[:2], []).append(place)  # A path starts like `("args", 2)`.
    for places in by_argument.values():
        arguments.append(([*places], np.array([variant.integer_arguments[place] for place in places])))
    return arguments


def _as_recorded(tensor: Tensor, recorded: Tensor) -> Tensor:
    """Return the input, but without its values if those were generated because the recorded case had none."""
    return tensor if recorded.has_values else replace(tensor, values=recorded.values)


def _outcome_with_all_rows(case: Case, variant: Variant, selections: dict[int, _RowSelection]) -> CallOutcome | None:
    """Return the case's outcome for the cut pools. Its values are held in the outcome itself, and not in files."""
    outcome = case.record.outcome
    if outcome is None:
        return None
    tensors = {
        name: _output_with_all_rows(case, name, tensor, variant, selections) for name, tensor in outcome.tensors.items()
    }
    changed = {
        name: _output_with_all_rows(case, name, tensor, variant, selections) for name, tensor in outcome.changed.items()
    }
    return replace(outcome, tensors=tensors, changed=changed)


def _output_with_all_rows(
    case: Case, name: str, output: Tensor, variant: Variant, selections: dict[int, _RowSelection]
) -> Tensor:
    """Return one output for the cut pools. If it is a pool, or a copy of one, it keeps the same rows as that pool."""
    pools = tensors_with_touched_rows(case.record.tensors)
    sources = [pool_name for pool_name, pool in pools.items() if _may_come_from(output, pool)]
    if not sources:
        is_whole = output.rows is None and output.has_values
        return with_inline_values(output, case.read_tensor(name, output)) if is_whole else _without_values(output)
    selection = selections[output.shape[0]]
    whole = replace(
        _without_values(output), shape=(len(selection.kept), *output.shape[1:]), strides=None, stride_unit=None
    )
    # The untouched rows get the values of the same input if the call changed it, or else of the pool that the result is
    # a copy of.
    source = name if name in pools else _source_of_copy(case, name, output, sources)
    if source is None or not output.has_values:
        return whole
    other_rows = variant.values[source].reshape(whole.shape)
    return with_inline_values(whole, selection.with_touched_values(other_rows, output, case.read_tensor(name, output)))


def _may_come_from(output: Tensor, pool: Tensor) -> bool:
    """Return whether an output has the pool's dtype and size, and either has the same touched rows or has no values."""
    is_alike = output.dtype == pool.dtype and output.shape[:1] == pool.shape[:1] and output.count == pool.count
    return is_alike and (output.touched_rows == pool.touched_rows or not output.has_values)


def _source_of_copy(case: Case, name: str, output: Tensor, candidates: list[str]) -> str | None:
    """Return the pool that a result is a view or a copy of: the one with which it has the most values in common."""
    if not output.has_values or output.rows is None or not (output.rows.is_copy or output.group):
        return None
    values = np.frombuffer(case.read_tensor(name, output).tobytes(), np.uint8)
    return max(candidates, key=lambda pool: (np.frombuffer(case.read_input(pool).tobytes(), np.uint8) == values).sum())


def _without_values(tensor: Tensor) -> Tensor:
    return replace(tensor, rows=None, values=None if tensor.has_values else tensor.values)
