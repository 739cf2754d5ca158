"""PyTorch's built-in ops whose CPU kernels keep running sums in 16 bits, and so have large rounding errors.

This module does not import PyTorch.
"""

import re

# These ops add the contribution of each row or window straight into a result that has the inputs' dtype.
_ADDS_INTO_ITS_RESULT = re.compile(
    r"aten\.(native_layer_norm_backward|embedding_dense_backward|_?(adaptive_)?(avg|max)_pool\dd\w*_backward"
    r"|_?upsample_\w+_backward|(reflection|replication)_pad\dd_backward|unfold_backward|col2im"
    r"|index_add_?|scatter_add_?|index_put_?|_index_put_impl_)\.\w+"
)


def sums_coarsely_on_cpu(op: str) -> bool:
    """Return whether PyTorch's own CPU kernel for the op rounds each partial sum of 16-bit inputs to 16 bits."""
    return _ADDS_INTO_ITS_RESULT.fullmatch(op) is not None
