"""Changing the factors of a matrix to equally correct ones that are nearest to the expected factors.

Orthonormal factors are not unique. Each vector may have either sign. And the vectors of equal eigenvalues, or those
that only complete a basis, may be any basis of their space. So a kernel's vectors count as the expected ones if they
are orthonormal and give the same product. If they do not, only their signs are changed, and the judge compares them.

`actual` holds the kernel's results. Each array may have leading axes for a batch of matrices.
"""

import numpy as np

from optrace.model.protocols import Array

# This is in eps, and is multiplied by the square root of the matrix's size. LAPACK's errors are about a sixth of it.
_MAX_ERROR = 8


def nearest_eigh(actual: list[Array], expected: list[Array]) -> list[Array]:
    """Return the eigenvalues and the eigenvectors of a symmetric or Hermitian matrix."""
    values, vectors = actual
    product = _product(vectors, values, _adjoint(vectors))
    expected_product = _product(expected[1], expected[0], _adjoint(expected[1]))
    has_same_product = _is_near(product, expected_product, vectors.dtype, axes=(-2, -1))
    if has_same_product and _is_orthonormal(vectors) and _are_values_near(values, expected[0]):
        return expected
    return [values, vectors * nearest_phases(vectors, expected[1])]


def nearest_svd(actual: list[Array], expected: list[Array]) -> list[Array]:
    """Return the left vectors, the singular values and the right vectors."""
    left, values, right = actual
    has_same_product = _is_near(_product(*actual), _product(*expected), left.dtype, axes=(-2, -1))
    are_orthonormal = _is_orthonormal(left) and _is_orthonormal(_adjoint(right))
    if has_same_product and are_orthonormal and _are_values_near(values, expected[1]):
        return expected
    left, right = _align_factors(left, right, expected[0], expected[2])
    return [left, values, right]


def nearest_qr(actual: list[Array], expected: list[Array]) -> list[Array]:
    """Return the orthonormal factor and the triangular factor."""
    q, r = actual
    if not q.size:  # The call asked for the triangular factor alone. Each of its rows may have either sign.
        return [q, _adjoint(_adjoint(r) * nearest_phases(_adjoint(r), _adjoint(expected[1])))]
    # Each column of the product is measured by itself, because a small column is factored as accurately as a large one.
    has_same_product = _is_near(_widen(q) @ r, _widen(expected[0]) @ expected[1], q.dtype, axes=(-2,))
    if has_same_product and _is_orthonormal(q) and not np.tril(r, -1).any():
        return expected
    return list(_align_factors(q, r, expected[0], expected[1]))


def _product(left: Array, values: Array, right: Array) -> Array:
    """Return `left @ diag(values) @ right`. Vectors that have no value only complete a basis, and are left out."""
    count = values.shape[-1]
    product: Array = (_widen(left[..., :count]) * values[..., None, :]) @ right[..., :count, :]
    return product


def _is_orthonormal(columns: Array) -> bool:
    overlaps = _adjoint(_widen(columns)) @ columns
    return _is_near(overlaps, np.eye(columns.shape[-1]), columns.dtype, axes=(-2,))


def _are_values_near(values: Array, expected: Array) -> bool:
    """Compare eigenvalues or singular values as one vector, since each has the error of the largest."""
    return _is_near(values[..., None], expected[..., None], values.dtype, axes=(-2,))


def _is_near(values: Array, expected: Array, dtype: np.dtype, axes: tuple[int, ...]) -> bool:
    """Return whether each norm over these axes of the errors is as small as rounding in the dtype makes it."""
    if dtype not in (np.float32, np.float64, np.complex64, np.complex128):
        return False
    scales = np.abs(expected).max(axes, keepdims=True) + np.finfo(np.float64).tiny  # Squares must not overflow.
    errors = np.linalg.norm((values - expected) / scales, axis=axes)
    sizes = np.linalg.norm(expected / scales, axis=axes)
    return bool((errors <= _MAX_ERROR * max(values.shape[-2:]) ** 0.5 * np.finfo(dtype).eps * sizes).all())


def _adjoint(matrices: Array) -> Array:
    return matrices.conj().swapaxes(-1, -2)


def _widen(values: Array) -> Array:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def nearest_phases(vectors: Array, expected: Array) -> Array:
    """Return, for each column, the sign or the complex phase that brings it nearest to the expected column."""
    overlaps = (vectors.conj() * expected).sum(axis=-2, keepdims=True)
    overlaps[overlaps == 0] = 1
    return np.asarray(overlaps / np.abs(overlaps), vectors.dtype)


def _align_factors(left: Array, right: Array, expected_left: Array, expected_right: Array) -> tuple[Array, Array]:
    """Return two factors with signs or complex phases nearest to the expected ones, and with the same product.

    Each column of `left` is multiplied by a phase, and the matching row of `right` by its conjugate.
    """
    column_phases = nearest_phases(left, expected_left)
    row_phases = nearest_phases(right.swapaxes(-1, -2), expected_right.swapaxes(-1, -2))
    paired_count = min(left.shape[-1], right.shape[-2])  # Further columns or rows do not affect the product.
    row_phases[..., :paired_count] = column_phases[..., :paired_count].conj()
    return left * column_phases, right * row_phases.swapaxes(-1, -2)
