"""Making aliasing, strides and values plain, and saying which of them the failure needs."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from optrace.diagnose.reduce.oracle import Oracle
from optrace.diagnose.variants.layout import contiguous, tightened
from optrace.diagnose.variants.variant import Variant
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array, resolve_conj_neg
from optrace.model.record import Tensor
from optrace.replay.checking.verdict import Verdict
from optrace.runtime.memory import storage_groups

_MOST_TRIES = 48  # at parts of one tensor's values
_MOST_NAMED = 3


def simplify_layouts(oracle: Oracle) -> Iterator[str]:
    free = (name for name in oracle.best.record.tensors if name not in oracle.best.packed)
    for group in storage_groups({name: oracle.best.layouts[name] for name in free}):
        apart = {name: replace(tensor, group=None) for name, tensor in group.items()}
        if len(group) > 1 and not oracle.takes(oracle.best.laid_out(apart)):
            yield f"needs {' and '.join(group)} to share memory"
        else:
            for name in group:
                yield from _simplify_layout(name, oracle)


def _simplify_layout(name: str, oracle: Oracle) -> Iterator[str]:
    def takes(layout: Tensor) -> bool:
        return layout == oracle.best.layouts[name] or oracle.takes(oracle.best.laid_out({name: layout}))

    if not takes(contiguous(oracle.best.layouts[name])):
        takes(tightened(oracle.best.layouts[name]))
        tensor = oracle.best.tensors[name]
        strides = list(tensor.element_strides)
        yield f"needs the strides {strides} in {name}" if tensor.is_contiguous else f"needs a non-contiguous {name}"
    if not takes(replace(oracle.best.layouts[name], offset=0)):
        yield f"needs {name} to start {oracle.best.layouts[name].offset % 64} bytes past an aligned address"


def simplify_values(oracle: Oracle) -> Iterator[str]:
    """Integers beside floats are indices, lengths and the like, which cannot be made up."""
    tensors = {name: oracle.best.tensors[name] for name, values in oracle.best.values.items() if values.size}
    has_floats = any(DTYPES[tensor.dtype].inexact for tensor in tensors.values())
    for number, (name, tensor) in enumerate(tensors.items()):
        dtype = DTYPES[tensor.dtype]
        if tensor.real or dtype.kind == "bool" or (has_floats and not dtype.inexact):
            needed = [range(tensor.count)] * _passes_with_zeros(name, oracle)
        else:
            needed = _simplify_values(name, _plain_values(tensor, oracle.best.values[name], number), oracle)
        yield from _describe_values(name, needed, resolve_conj_neg(oracle.best.settled_values()[name], tensor))


def _passes_with_zeros(name: str, oracle: Oracle) -> bool:
    zeroed = oracle.best.holding({name: np.zeros_like(oracle.best.values[name])})
    return oracle.has_reference and oracle.judge(zeroed).passed and not oracle.judge(zeroed).weak


def _plain_values(tensor: Tensor, like: Array, number: int) -> Array:
    """Eighths, which suit logarithms and probabilities. A constant would hide misplaced elements."""
    counting = np.resize(np.roll(np.arange(1, 8, dtype=np.float32), -2 * number), tensor.shape)
    return np.asarray(counting / 8 if DTYPES[tensor.dtype].inexact else counting).astype(like.dtype)


def _simplify_values(name: str, plain: Array, oracle: Oracle) -> list[range]:
    """Returns the runs of elements, in row-major order, that had to stay as they were."""

    def takes(run: range, given: Array | int) -> bool:
        values = oracle.best.values[name].copy()
        values.reshape(-1)[run.start : run.stop] = given
        return _takes_values(oracle.best.holding({name: values}), oracle)

    pending, needed = deque([range(plain.size)]), []
    for _ in range(_MOST_TRIES):
        if not pending:
            break
        run = pending.popleft()
        if takes(run, plain.reshape(-1)[run.start : run.stop]):
            continue
        if len(run) > 1:
            pending += [run[: len(run) // 2], run[len(run) // 2 :]]
        elif not takes(run, 1 if DTYPES[oracle.best.tensors[name].dtype].inexact else 8):
            needed.append(run)  # the second try rules out that its plain value hid the bug by chance
    return [*needed, *pending]


def _takes_values(draft: Variant, oracle: Oracle) -> bool:
    """Other values must not trade a NaN for a number, or a gross error for one that could be rounding."""
    before, after = _error(oracle.verdict), _error(oracle.judge(draft))
    return math.isfinite(before) == math.isfinite(after) and not after < before / 1000 and oracle.takes(draft)


def _error(verdict: Verdict) -> float:
    return verdict.metrics.get("max_abs_error", 0.0)


def _describe_values(name: str, needed: list[range], values: Array) -> Iterator[str]:
    if sum(map(len, needed)) > _MOST_NAMED:
        yield f"needs the values of {name}"
        return
    for position in sorted(position for run in needed for position in run):
        index = [int(i) for i in np.unravel_index(position, values.shape)]
        yield f"needs {name}{index or ''} = {values[tuple(index)]!s}"
