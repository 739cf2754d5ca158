"""Working out which rows of its large tensors one call touches, so that only those rows are recorded.

The user names the rows, along the first dimension, with the hint `Arg(rows=...)`. An input with such a hint, such as a
paged KV cache, is a *pool*. A `Tensor` is a description, and a *live* tensor is the program's own object.

A signature describes a call without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other
arguments. Many calls share one signature, and each touches other rows. So in a shared signature a pool has `Rows()`,
which means "some rows, but not known which". This module makes a copy of the signature for one call, with the indices
filled in.
"""

from typing import Any

from msgspec.structs import replace

from optrace.model.errors import Unsupported, UsageError
from optrace.model.op import Hints
from optrace.model.record import Rows, Tensor
from optrace.recording import notices
from optrace.recording.signature.signatures import OutputSignature, Signature
from optrace.recording.signature.tensor_table import TensorTable
from optrace.runtime.rows.indices import some_other_rows, to_row_indices
from optrace.runtime.rows.live import read_rows


class CallRows:
    """The rows that one call touches. Make it before the call runs, since the call may change the tensor of indices.

    `signature` is a copy of the call's signature in which each pool's description has the indices of its rows.
    """

    def __init__(self, signature: Signature, hints: Hints, inputs: list[Any]) -> None:
        """`hints` are those of this call, and `inputs` has the live tensor for each of `signature.tensors`."""
        self._hints = hints
        self.signature = signature.with_rows(self._hinted_rows(signature))
        self._live_inputs = dict(zip(signature.tensors, inputs, strict=True))

    def forget_indices(self) -> None:
        """Remove the indices from `signature`. No values of a pool, or of a view or copy of one, are then recorded."""
        self._hints = {}
        self.signature = self.signature.with_rows(self._hinted_rows(self.signature))

    def describe_outputs(self, returned: OutputSignature, outputs: list[Any]) -> OutputSignature:
        """Return a copy of `returned` in which views and updated copies of a pool have that pool's rows.

        `outputs` has the live tensor for each of `returned.tensors`.
        """
        rows = self._hinted_rows(returned)
        for (name, tensor), live in zip(returned.tensors.items(), outputs, strict=True):
            inherited = self._rows_of_view(tensor) or self._rows_of_copy(tensor, live)
            if inherited is not None:
                rows[name] = inherited
        return returned.with_rows(rows)

    def _hinted_rows(self, table: TensorTable) -> dict[str, Rows | None]:
        """Return, by name, the touched rows of each tensor in `table` that has a hint. None means all of its rows."""
        if not self._hints:
            return dict.fromkeys(table.row_hints, Rows())
        return {
            name: _read_rows_hint([self._hints[hint_name].rows for hint_name in hint_names], table.tensors[name])
            for name, hint_names in table.row_hints.items()
        }

    def _pools(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.signature.tensors.items() if tensor.rows is not None}

    def _rows_of_view(self, output: Tensor) -> Rows | None:
        """Return the rows to record of an output that shares a pool's memory.

        Return None if the output is no such view, or is small enough to be recorded whole.
        """
        # `group` names the tensor whose memory another one shares.
        pools = [pool for name, pool in self._pools().items() if output.group == (pool.group or name)]
        for pool in pools:
            if output.offset == pool.offset and output.has_same_rows_as(pool):
                return pool.rows
        is_too_large = bool(pools) and all(output.nbytes > pool.cut_to_touched_rows.nbytes for pool in pools)
        return Rows() if is_too_large else None  # Without indices, none of its values are read.

    def _rows_of_copy(self, output: Tensor, live: Any) -> Rows | None:
        """Return the pool's rows if the output is an updated copy of a pool, as a JAX function returns. Else None."""
        for name, pool in self._pools().items():
            has_form_of_pool = (output.dtype, output.shape) == (pool.dtype, pool.shape) and not output.unsupported
            if has_form_of_pool and pool.touched_rows is None:
                return Rows()
            if has_form_of_pool and pool.rows and _matches_in_untouched_rows(live, self._live_inputs[name], pool):
                return replace(pool.rows, is_copy=True)
        return None


def _read_rows_hint(hinted_indices: list[Any], tensor: Tensor) -> Rows | None:
    """Return the rows that the user's indices name, or None if those are all the rows that the tensor has."""
    try:
        indices = to_row_indices(hinted_indices, tensor.shape[0])
    except Unsupported:  # The indices cannot be read, as while a CUDA graph is being captured.
        return Rows()
    except UsageError as error:
        notices.warn_once(f"{error}, so no rows are kept")
        return Rows()
    return None if len(indices) == tensor.shape[0] else Rows(indices)


def _matches_in_untouched_rows(live_output: Any, live_pool: Any, pool: Tensor) -> bool:
    """Return whether an output equals a pool in a sample of the rows that the call does not touch.

    An equal shape alone does not show that the output is a copy of the pool.
    """
    sample = some_other_rows(pool.touched_rows or (), pool.shape[0])
    try:
        return read_rows(live_output, sample).tobytes() == read_rows(live_pool, sample).tobytes()
    except Unsupported:  # JAX deletes an input whose memory it reuses for the output.
        return True
