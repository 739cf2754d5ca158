"""Recognising the results of a call that are pools themselves, so that only their named rows are read and compared.

A *pool* is a tensor of which a call touches only some rows, the *named* ones. Its other rows have a known value, the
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
from optrace.replay.calling.pools.filler import NOT_NAMED, first_other_row, lacks_filler
from optrace.runtime import adapters
from optrace.runtime.memory import key_and_unique_address
from optrace.runtime.rows.indices import some_other_rows
from optrace.runtime.rows.live import read_rows


class BuiltPool(NamedTuple):
    """A pool that was built for a call."""

    tensor: Tensor
    address: int  # of its first element, or 0 if its framework does not tell


@dataclass
class PoolResults:
    """Finds the named rows of one call's results. A `Rows` lists them, and with no indices it forbids any reading.

    Afterwards, `stray_writes` describes each copy of a pool that has lost some of its filler.
    """

    record: Record
    pools: list[BuiltPool]
    is_poison: bool  # whether the filler is NaN, and not an ordinary number
    stray_writes: list[str | None] = field(default_factory=list)

    def rows_of_result(self, tensors: dict[str, Any]) -> dict[str, Rows]:
        """Return the rows of those live tensors in the call's result that have any. Both mappings are by path."""
        outcome = self.record.outcome or CallOutcome()
        return self._find_rows(tensors, leaf_nodes(outcome.result, "result"))

    def rows_of_stored(self, tensors: dict[str, Any]) -> dict[str, Rows]:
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
                    self.stray_writes.append(self._find_lost_filler(path, live, replace(tensor, rows=rows)))
        return rows_by_path

    def _pair_with_recorded(
        self, paths: list[str], recorded_leaves: Iterable[tuple[str, JsonNode]]
    ) -> dict[str, Tensor]:
        """Return the recorded tensor for each path. They pair by path, or else by position."""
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
        """Return the rows of a result that lies in a pool's memory. Return None if it can be read whole."""
        _, address = key_and_unique_address(adapters.load(tensor.framework), live, tensor.device)
        around = [pool for pool in self.pools if _lies_in(pool, address)]
        for pool in around:
            if address == pool.address and tensor.has_same_rows_as(pool.tensor):
                return pool.tensor.rows
        is_too_large = bool(around) and all(tensor.nbytes > pool.tensor.cut_to_touched_rows.nbytes for pool in around)
        return Rows() if is_too_large else None

    def _rows_of_new_tensor(self, live: Any, tensor: Tensor, recorded: Tensor | None) -> Rows | None:
        """Return the recorded result's rows. If the case does not say, return those of a pool that was copied."""
        if recorded is not None and recorded.touched_rows is not None:
            return recorded.rows if tensor.shape[:1] == recorded.shape[:1] else None
        if recorded is not None and recorded.has_values:
            return None
        for pool in (built.tensor for built in self.pools):
            if pool.rows and tensor.shape == pool.shape and self._has_some_filler(live, tensor, pool):
                return replace(pool.rows, is_copy=True)
        return None

    def _has_some_filler(self, live: Any, tensor: Tensor, pool: Tensor) -> bool:
        sample = some_other_rows(pool.touched_rows or (), pool.shape[0])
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
    low, high = pool.tensor.relative_byte_range  # the range of bytes that it covers, counted from its address
    return bool(pool.address) and low <= address - pool.address < high
