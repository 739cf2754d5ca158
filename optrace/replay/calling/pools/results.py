"""Recognising the results of a call that are pools themselves, so that only their touched rows are read and compared.

A *pool* is a tensor, such as a KV cache, of which a call touches only some rows. Its other rows have a known value, the
*filler*. A result may be a view of a pool, or an updated copy of one, as a function in JAX returns it.

A `Record` is the content of a case. A `Tensor` is a description, and a *live* tensor is the framework's own object. A
*path* is a place in the result, such as `result[0]`, and a `JsonNode` is what the case has there, as JSON.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from optrace.model.errors import Unsupported
from optrace.model.nodes import leaf_nodes, tag_of
from optrace.model.record import CallOutcome, JsonNode, Record, Rows, Tensor
from optrace.replay.calling.pools.filler import UNTOUCHED_ROW_CLAUSE, first_wrong_untouched_row, lacks_filler
from optrace.runtime import adapters
from optrace.runtime.memory import key_and_unique_address
from optrace.runtime.rows.indices import some_other_rows
from optrace.runtime.rows.live import read_rows


class BuiltPool(NamedTuple):
    """A pool that was built for a call."""

    tensor: Tensor
    address: int  # of its first element, or 0 if its framework does not tell


@dataclass
class PoolsAmongResults:
    """Finds which rows to read of each result of one call. A `Rows` without indices means that none may be read.

    Afterwards, `stray_writes` has a message for each copy of a pool in which the call changed the filler.
    """

    record: Record
    pools: list[BuiltPool]
    is_filler_poison: bool  # whether the filler is NaN, and not an ordinary number
    stray_writes: list[str | None] = field(default_factory=list)

    def rows_of_result(self, tensors: dict[str, Any]) -> dict[str, Rows]:
        """Take the live tensors of the call's result by path, and return the touched rows of those that are pools."""
        outcome = self.record.outcome or CallOutcome()
        return self._find_rows(tensors, leaf_nodes(outcome.result, "result"))

    def rows_of_stored_tensors(self, tensors: dict[str, Any]) -> dict[str, Rows]:
        """Do what `rows_of_result` does, for the tensors that the call put into its arguments."""
        outcome = self.record.outcome or CallOutcome()
        return self._find_rows(tensors, outcome.stored.items())

    def _find_rows(self, tensors: dict[str, Any], recorded_leaves: Iterable[tuple[str, JsonNode]]) -> dict[str, Rows]:
        recorded = self._pair_with_recorded(list(tensors), recorded_leaves)
        rows_by_path = {}
        for path, live in tensors.items():
            tensor = adapters.describe(live)
            if tensor.unsupported or not tensor.count:
                continue
            rows = self._rows_of_view(live, tensor) or self._rows_of_new_tensor(live, tensor, recorded.get(path))
            if rows is not None:
                rows_by_path[path] = rows
                if rows.is_copy:
                    self.stray_writes.append(self._find_changed_filler(path, live, replace(tensor, rows=rows)))
        return rows_by_path

    def _pair_with_recorded(
        self, paths: list[str], recorded_leaves: Iterable[tuple[str, JsonNode]]
    ) -> dict[str, Tensor]:
        """Return the recorded tensor for each path. If the recorded paths are different ones, they pair by position."""
        names = {path: leaf["tensor"] for path, leaf in recorded_leaves if tag_of(leaf) == "tensor"}
        if names.keys() != set(paths) and len(names) == len(paths):
            names = dict(zip(paths, names.values(), strict=True))
        return {path: self._recorded_tensor(name) for path, name in names.items()}

    def _recorded_tensor(self, name: str) -> Tensor:
        tensor = (self.record.tensors | self.record.outputs)[name]
        # `group` names the tensor whose memory this one shares.
        if tensor.touched_rows is not None and (tensor.group or name) in self.record.tensors:
            # The recorded call returned the pool itself. A kernel may return an updated copy in its place.
            return replace(tensor, rows=Rows(tensor.touched_rows, is_copy=True))
        return tensor

    def _rows_of_view(self, live: Any, tensor: Tensor) -> Rows | None:
        """Return the rows to read of a result that lies in a pool's memory. Return None if it can be read whole."""
        _, address = key_and_unique_address(adapters.load(tensor.framework), live, tensor.device)
        containing_pools = [pool for pool in self.pools if _lies_in(pool, address)]
        for pool in containing_pools:
            if address == pool.address and tensor.has_same_rows_as(pool.tensor):
                return pool.tensor.rows
        is_too_large = bool(containing_pools) and all(
            tensor.nbytes > pool.tensor.cut_to_touched_rows.nbytes for pool in containing_pools
        )
        return Rows() if is_too_large else None

    def _rows_of_new_tensor(self, live: Any, tensor: Tensor, recorded: Tensor | None) -> Rows | None:
        """Return the rows to read of a result that has its own memory, or None if it can be read whole.

        They are the touched rows of the recorded result. If the case does not say, and the result looks like a copy of
        a pool, they are the touched rows of that pool.
        """
        if recorded is not None and recorded.touched_rows is not None:
            return recorded.rows if tensor.shape[:1] == recorded.shape[:1] else None
        if recorded is not None and recorded.has_values:
            return None
        for pool in (built.tensor for built in self.pools):
            if pool.rows and tensor.shape == pool.shape and self._has_filler_in_sampled_rows(live, tensor, pool):
                return replace(pool.rows, is_copy=True)
        return None

    def _has_filler_in_sampled_rows(self, live: Any, tensor: Tensor, pool: Tensor) -> bool:
        sampled_rows = some_other_rows(pool.touched_rows or (), pool.shape[0])
        try:
            return (
                bool(sampled_rows)
                and not lacks_filler(tensor, self.is_filler_poison, read_rows(live, sampled_rows)).all()
            )
        except Unsupported:
            return False

    def _find_changed_filler(self, path: str, live: Any, tensor: Tensor) -> str | None:
        if not any((pool.tensor.dtype, pool.tensor.shape) == (tensor.dtype, tensor.shape) for pool in self.pools):
            return None  # Another dtype changes the filler's bits. A wrong dtype is reported by a later check.
        row = first_wrong_untouched_row(live, tensor, partial(lacks_filler, tensor, self.is_filler_poison))
        return None if row is None else f"changed row {row} in {path}, {UNTOUCHED_ROW_CLAUSE}"


def _lies_in(pool: BuiltPool, address: int) -> bool:
    low, high = pool.tensor.relative_byte_range  # the range of bytes that it covers, counted from its address
    return bool(pool.address) and low <= address - pool.address < high
