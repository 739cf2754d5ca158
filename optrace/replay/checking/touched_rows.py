"""Explaining a failure in a call on a pool: a tensor, such as a KV cache, of which the call touches only some rows.

Only the touched rows of a pool are compared, and its other rows hold NaN when the kernel runs. A tensor's
`touched_rows` is None if it is not a pool. An `ObservedValue` is one value that a call returned or changed.
"""

import math
from collections.abc import Mapping

from optrace.model.record import Tensor
from optrace.replay.checking.observation import ObservedValue
from optrace.replay.checking.verdict import Verdict

_ROWS_SHOWN = 12


def remark_on_row_positions(output: ObservedValue) -> str:
    """Return words to add to a failure of this output, if the positions in the message count only its touched rows."""
    indices = output.description.touched_rows if output.description else None
    if indices is None:
        return ""
    shown = [str(row) for row in indices[:_ROWS_SHOWN]]
    if len(indices) > _ROWS_SHOWN:
        shown.append("...")
    return f"; the first index counts only the rows {', '.join(shown)}"


def remark_on_untouched_rows(failure: Verdict, inputs: Mapping[str, Tensor]) -> str:
    """Return words to add to a failure whose NaN may come from a row that the kernel should not have read."""
    pools = [name for name, tensor in inputs.items() if tensor.touched_rows is not None]
    if not pools or failure.cause != "values" or math.isfinite(failure.metrics.get("max_abs_error", 0.0)):
        return ""
    return f"; it may have read a row of {' or '.join(pools)} that Arg(rows=...) does not name, since those hold NaN"
