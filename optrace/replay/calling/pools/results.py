"""Recognising the results of a call that are pools themselves, so that only their named rows are read and compared.

A *pool* is a tensor of which a call touches only some rows, the *named* ones. Its other rows have a known value, the
*filler*. A result may be a view of a pool, or an updated copy of one, as a function in JAX returns it.

A `Record` is the content of a case. A `Tensor` is a description, and a *live* tensor is the framework's own object. An
`Output` is one value that a call gave, and its *path* is its place in the result, such as `result[0]`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from optrace.model.errors import Unsupported
from optrace.model.nodes import leaves, tag_of
from optrace.model.record import Node, Outcome, Record, Rows, Tensor
from optrace.replay.calling.pools.filler import NOT_NAMED, first_other_row, lacks_filler
from optrace.runtime import adapters
from optrace.runtime.memory import locate_in_memory
from optrace.runtime.rows.indices import some_other_rows
from optrace.runtime.rows.live import read_rows


class BuiltPool(NamedTuple):
    """A pool that was built for a call."""

    tensor: Tensor
    address: int  # of its first element, or 0 if its framework does not tell


@dataclass
class PoolResults:
    """Finds the named rows of one call's results. Afterwards, `stray_write` says if a copy has lost its filler."""

    record: Record
    pools: list[BuiltPool]
    is_poison: bool  # whether the filler is the kernel's, and not the reference's
    stray_write: str | None = None

    def find_rows(self, results: dict[str, Any]) -> dict[str, Rows]:
        """Return the rows of those live results that have any, by path. Rows without indices must not be read."""
        recorded = self._recorded_results(list(results))
        found = {}
        for path, live in results.items():
            tensor = adapters.describe(live)
            if tensor.unsupported or not tensor.count:
                continue
            rows = self._rows_of_view(live, tensor) or self._rows_of_new_tensor(live, tensor, recorded.get(path))
            if rows is not None:
                found[path] = rows
                if rows.is_copy and self.stray_write is None:
                    self.stray_write = self._find_lost_filler(path, live, replace(tensor, rows=rows))
        return found

    def _recorded_results(self, paths: list[str]) -> dict[str, Tensor]:
        """Return the recorded tensor for each path. They pair by path, or else by position."""
        recorded = {}
        for path, leaf in self._recorded_leaves(are_stored=not all(path.startswith("result") for path in paths)):
            if tag_of(leaf) == "tensor":
                tensor = (self.record.tensors | self.record.outputs)[leaf["tensor"]]
                if tensor.rows and (tensor.group or leaf["tensor"]) in self.record.tensors:
                    # The recorded call returned the pool itself. A kernel may return an updated copy in its place.
                    tensor = replace(tensor, rows=replace(tensor.rows, is_copy=True))
                recorded[path] = tensor
        if recorded.keys() == set(paths) or len(recorded) != len(paths):
            return recorded
        return dict(zip(paths, recorded.values(), strict=True))

    def _recorded_leaves(self, are_stored: bool) -> Iterable[tuple[str, Node]]:
        """Return, with their paths, the leaves of the recorded result, or else what the call put into its arguments."""
        outcome = self.record.outcome or Outcome()
        return outcome.stored.items() if are_stored else leaves(outcome.result, "result")

    def _rows_of_view(self, live: Any, tensor: Tensor) -> Rows | None:
        """Return the rows of a result that lies in a pool's memory. Return None if it can be read whole."""
        _, address = locate_in_memory(adapters.load(tensor.framework), live, tensor.device)
        around = [pool for pool in self.pools if _lies_in(pool, address)]
        for pool in around:
            if address == pool.address and tensor.has_same_rows_as(pool.tensor):
                return pool.tensor.rows
        is_too_large = bool(around) and all(tensor.nbytes > pool.tensor.named_part.nbytes for pool in around)
        return Rows() if is_too_large else None

    def _rows_of_new_tensor(self, live: Any, tensor: Tensor, recorded: Tensor | None) -> Rows | None:
        """Return the recorded result's rows. If the case does not say, return those of a pool that was copied."""
        if recorded is not None and recorded.row_indices is not None:
            return recorded.rows if tensor.shape[:1] == recorded.shape[:1] else None
        if recorded is not None and recorded.has_values:
            return None
        for pool in (built.tensor for built in self.pools):
            if pool.rows and tensor.shape == pool.shape and self._has_some_filler(live, tensor, pool):
                return replace(pool.rows, is_copy=True)
        return None

    def _has_some_filler(self, live: Any, tensor: Tensor, pool: Tensor) -> bool:
        sample = some_other_rows(pool.row_indices or (), pool.shape[0])
        try:
            return bool(sample) and not lacks_filler(tensor, self.is_poison, read_rows(live, sample)).all()
        except Unsupported:
            return False

    def _find_lost_filler(self, path: str, live: Any, tensor: Tensor) -> str | None:
        if not any((pool.tensor.dtype, pool.tensor.shape) == (tensor.dtype, tensor.shape) for pool in self.pools):
            return None  # A conversion changes the filler. If it is wrong, the check of dtypes will say so.
        row = first_other_row(live, tensor, partial(lacks_filler, tensor, self.is_poison))
        return None if row is None else f"changed row {row} in {path}, {NOT_NAMED}"


def _lies_in(pool: BuiltPool, address: int) -> bool:
    low, high = pool.tensor.extent  # the range of bytes that it covers, counted from its address
    return bool(pool.address) and low <= address - pool.address < high
