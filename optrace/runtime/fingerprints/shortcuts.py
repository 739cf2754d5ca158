"""Shortcuts to the fingerprint of a short vector on the host, which call NumPy as few times as can be.

Most results of a model that generates text are short, and each call of NumPy then costs more than its work. A shortcut
serves vectors of one length, and gives what the general method in `sums.py` gives.

A fingerprint's projections and its hash are sums of the values with fixed weights. Each weight is the product of a
row's and a column's, in a *grid* that has the values in row-major order, `GRID_WIDTH` in each row. Extremes are
*usual* if they are finite, their squares neither overflow nor underflow, and the lowest is no attention mask's value.

A fingerprint is a few numbers that stand for a tensor's values. `HOST_MATH.piece_size` is the most values that the
general method sums at one time.
"""

from functools import cache, lru_cache

import numpy as np

from optrace.model.elements import Array
from optrace.model.fingerprints import PROJECTION_COUNT, ValueFingerprint
from optrace.runtime.fingerprints.host import HOST_MATH
from optrace.runtime.fingerprints.unusual import are_usual_extremes, format_hash
from optrace.runtime.fingerprints.weights import GRID_WIDTH, column_weights, row_weights

_ROWS_OF_TINY_VECTOR = 4
_LARGEST_EXACT_INTEGER = 2**24  # in float32
_PROJECTION_BYTES = 4 * PROJECTION_COUNT
_INT32 = np.dtype(np.int32)


class VectorShortcut:
    """Takes the fingerprints of vectors of one length. The base class suits the shortest, up to a few rows."""

    def __init__(self, count: int) -> None:
        projection_weights, hash_weights = _weights_of_each_value()
        self._count = count
        self._projection_weights = projection_weights[:count]
        self._hash_weights = hash_weights[:count]

    @np.errstate(all="ignore")  # The program may have made NumPy's warnings into errors.
    def take(self, floats: Array, integers: Array | None = None) -> ValueFingerprint | None:
        """Return the fingerprint of float32 values, or None if they need the general method.

        If the values were made from integers, give those too.
        """
        low = floats.item(floats.argmin())  # `argmin` is several times quicker to call than `min`.
        high = floats.item(floats.argmax())
        if not are_usual_extremes(low, high):
            return None
        if integers is None:
            integers = floats.view(_INT32)
        elif max(high, -low) >= _LARGEST_EXACT_INTEGER:
            return None
        sums, total_hash = self._sum(floats, integers)
        mean = sums.item(PROJECTION_COUNT) / self._count
        norm = float(floats.dot(floats)) ** 0.5
        return ValueFingerprint(low, high, mean, norm, format_hash(total_hash), sums.tobytes()[:_PROJECTION_BYTES])

    def _sum(self, floats: Array, integers: Array) -> tuple[Array, int]:
        """Return a vector with the projections and then the plain sum, and the hash."""
        return floats.dot(self._projection_weights), int(self._hash_weights.dot(integers))


class _GridShortcut(VectorShortcut):
    """The shortcut for longer vectors. It adds up the rows of the grid first, which reads far fewer weights."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._row_count, self._tail_count = divmod(count, GRID_WIDTH)  # The tail is the last row, which is not full.
        self._columns = column_weights()
        self._ones = _ones()[:count]
        self._rows = row_weights(0, self._row_count + 1)
        self._tail_hash_weights = self._columns.hash[: self._tail_count] * self._rows.hash[-1]

    def _sum(self, floats: Array, integers: Array) -> tuple[Array, int]:
        tail_start = self._count - self._tail_count
        row_sum = self._rows.projection[:-1].dot(floats[:tail_start].reshape(-1, GRID_WIDTH))
        row_sum[: self._tail_count] += self._rows.projection[-1] * floats[tail_start:]
        grid = integers[:tail_start].astype(np.int64).reshape(-1, GRID_WIDTH)
        grid_hash = HOST_MATH.dot(grid, self._columns.hash).dot(self._rows.hash[:-1])
        tail_hash = self._tail_hash_weights.dot(integers[tail_start:])
        sums = np.empty(PROJECTION_COUNT + 1, np.float32)
        self._columns.projection.dot(row_sum, sums[:PROJECTION_COUNT])
        sums[PROJECTION_COUNT] = floats.dot(self._ones)
        return sums, int(grid_hash) + int(tail_hash)


@lru_cache(1024)
def shortcut_for(count: int) -> VectorShortcut | None:
    """Return the shortcut for vectors of this length, or None if they are too long for one."""
    if count <= _ROWS_OF_TINY_VECTOR * GRID_WIDTH:
        return VectorShortcut(count)
    return _GridShortcut(count) if count <= HOST_MATH.piece_size else None


@cache
def _weights_of_each_value() -> tuple[Array, Array]:
    """For each place in the first few rows, return its weights in the projections and the sum, and in the hash."""
    rows = row_weights(0, _ROWS_OF_TINY_VECTOR)
    columns = column_weights()
    projections = np.kron(rows.projection, columns.projection)
    return np.column_stack([*projections, np.ones_like(projections[0])]), np.kron(rows.hash, columns.hash)


@cache
def _ones() -> Array:
    return np.ones(HOST_MATH.piece_size, np.float32)
