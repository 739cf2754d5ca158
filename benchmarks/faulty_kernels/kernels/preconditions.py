"""Right kernels with a precondition that their callers keep, and that neither they nor their references check.

Each kernel names its precondition in a call of `assume`. That call does nothing, unless STATE_PRECONDITIONS=1 is set.
Then it refuses the call. So a false alarm that goes away with that variable came from a broken precondition.
"""

import os

import numpy as np

from benchmarks.faulty_kernels.pairs import KernelPair, normal, require


def assume(condition, message):
    if os.environ.get("STATE_PRECONDITIONS") == "1":
        require(condition, message)


def right_kernel(*, reference, friendly):
    """Return a decorator that adds a kernel with no fault to the collection."""
    return lambda kernel: KernelPair(kernel, None, reference, friendly, None)


def log_softmax(x):
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def probabilities(*shape):
    return np.exp(log_softmax(normal(*shape)))


def is_one(values):
    return np.allclose(values, 1, rtol=0, atol=5e-7)


@right_kernel(
    reference=lambda probs, draws: np.minimum((probs.cumsum(axis=1) < draws[:, None]).sum(axis=1), probs.shape[1] - 1),
    friendly=lambda: (probabilities(8, 100), np.random.random(8).astype(np.float32)),
)
def sample_tokens(probs, draws):
    """Search the cumulative probabilities by halving, which needs them to rise."""
    assume((probs >= 0).all(), "probabilities are not negative")
    tokens = [np.searchsorted(row.cumsum(), draw) for row, draw in zip(probs, draws, strict=True)]
    return np.minimum(np.array(tokens, np.int64), probs.shape[1] - 1)


@right_kernel(
    reference=lambda logits, targets: -(targets * log_softmax(logits)).sum(axis=1),
    friendly=lambda: (normal(16, 50), probabilities(16, 50)),
)
def soft_cross_entropy(logits, targets):
    """Add the logarithm of the softmax's denominator once, which is right because the targets sum to 1."""
    require(logits.shape == targets.shape, "the shapes must be equal")
    assume((targets >= 0).all() and is_one(targets.sum(axis=1)), "each row of targets is a distribution")
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.log(np.exp(shifted).sum(axis=1)) - np.einsum("ij,ij->i", targets, shifted)


@right_kernel(
    reference=lambda x, order: x[np.argsort(order)],
    friendly=lambda: (normal(48, 32), np.random.permutation(48)),
)
def unpermute(x, order):
    """Scatter the rows, where the reference gathers them by the inverse permutation."""
    assume(np.array_equal(np.sort(order), np.arange(len(x))), "the order is a permutation of the rows")
    out = np.empty(x.shape, x.dtype)
    out[order] = x
    return out


@right_kernel(
    reference=lambda x, mean, variance, eps: (x - mean) / np.sqrt(variance + eps),
    friendly=lambda: (normal(16, 64), normal(64), np.exp(normal(64)), 1e-5),
)
def batch_norm(x, mean, variance, eps):
    """Multiply by a reciprocal root, with a variance below 0 taken for a rounding error."""
    assume((variance >= 0).all(), "a variance is not negative")
    return (x - mean) * (np.maximum(variance, 0) + eps) ** -0.5


def paged_attention_reference(q, k_pool, v_pool, page_table, lengths):
    outputs = []
    for query, pages, length in zip(q, page_table, lengths, strict=True):
        k, v = (np.concatenate(pool[pages])[:length] for pool in (k_pool, v_pool))
        outputs.append(np.exp(log_softmax(k @ query / len(query) ** 0.5)) @ v)
    return np.stack(outputs)


def paged_call():
    page_table = np.array([[7, 2, 9, -1], [4, -1, -1, -1], [0, 11, 5, 3], [7, 2, 6, -1], [8, 1, -1, -1]], np.int32)
    return normal(5, 32), normal(12, 16, 32), normal(12, 16, 32), page_table, np.array([40, 9, 64, 33, 17], np.int32)


@right_kernel(reference=paged_attention_reference, friendly=paged_call)
def paged_attention(q, k_pool, v_pool, page_table, lengths):
    """Walk each sequence's pages until the -1 that pads its row of the table."""
    require(k_pool.shape[:2] == v_pool.shape[:2], "the pools must have the same pages")
    outputs = []
    for query, pages, length in zip(q, page_table, lengths, strict=True):
        used_pages = pages[np.logical_and.accumulate(pages >= 0)]
        assume(0 < length <= len(used_pages) * k_pool.shape[1], "a sequence has tokens, and pages for all of them")
        scores = np.concatenate([k_pool[page] @ query for page in used_pages])[:length] * len(query) ** -0.5
        weights = np.exp(scores - scores.max())
        outputs.append(weights @ np.concatenate(v_pool[used_pages])[:length] / weights.sum())
    return np.stack(outputs)


def covariance(size):
    samples = normal(4 * size, size)
    matrix = samples.T @ samples / len(samples)
    return (matrix + matrix.T) / 2


@right_kernel(
    reference=lambda lower, b: np.linalg.solve(lower, b),
    friendly=lambda: (np.linalg.cholesky(covariance(24)), normal(24, 8)),
)
def solve_lower(lower, b):
    """Substitute forwards, which never reads above the diagonal."""
    assume(not np.triu(lower, 1).any(), "the matrix is lower triangular")
    solution = b.astype(np.float64)
    for row in range(len(lower)):
        solution[row] = (solution[row] - lower[row, :row] @ solution[:row]) / lower[row, row]
    return solution.astype(b.dtype)


@right_kernel(reference=lambda matrix, x: matrix @ x, friendly=lambda: (covariance(48), normal(48)))
def symmetric_matvec(matrix, x):
    """Read only the upper triangle, as BLAS's `symv` does."""
    assume(np.array_equal(matrix, matrix.T), "the matrix is symmetric")
    return np.triu(matrix) @ x + x @ np.triu(matrix, 1)


def unit_rows(rows, width):
    x = normal(rows, width)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


@right_kernel(
    reference=lambda queries, keys: np.square(queries[:, None] - keys).sum(axis=2),
    friendly=lambda: (unit_rows(8, 64), unit_rows(40, 64)),
)
def squared_distances(queries, keys):
    """Use 2 - 2 cos, which is the squared distance between unit vectors."""
    assume(all(is_one(np.linalg.norm(rows, axis=1)) for rows in (queries, keys)), "each row has length 1")
    return 2 - 2 * (queries @ keys.T)


def rope_reference(x, cos, sin):
    first, second = np.split(x, 2, axis=1)
    return x * cos + np.hstack([-second, first]) * sin


def rope_call():
    angles = np.arange(24)[:, None] * 10000 ** (-np.arange(32) / 32)
    angles = np.hstack([angles, angles]).astype(np.float32)
    return normal(24, 64), np.cos(angles), np.sin(angles)


@right_kernel(reference=rope_reference, friendly=rope_call)
def rope(x, cos, sin):
    """Load only the first half of each table, which the model repeats in the second."""
    first, second = np.split(x, 2, axis=1)
    (cos, cos_again), (sin, sin_again) = np.split(cos, 2, axis=1), np.split(sin, 2, axis=1)
    assume(np.array_equal(cos, cos_again) and np.array_equal(sin, sin_again), "the tables' halves are equal")
    return np.hstack([first * cos - second * sin, second * cos + first * sin])


def grouped_matmul_reference(x, weights, counts):
    groups = np.split(x, counts.cumsum()[:-1])
    return np.vstack([group @ weight for group, weight in zip(groups, weights, strict=True)])


@right_kernel(
    reference=grouped_matmul_reference,
    friendly=lambda: (normal(48, 32), normal(4, 32, 16), np.array([20, 5, 14, 9])),
)
def grouped_matmul(x, weights, counts):
    """Give each expert its count of rows. The reference gives the last expert all that remain."""
    assume((counts >= 0).all() and counts.sum() == len(x), "the counts add up to the rows")
    out = np.empty((len(x), weights.shape[2]), x.dtype)
    for weight, count, end in zip(weights, counts, counts.cumsum(), strict=True):
        out[end - count : end] = np.einsum("ik,kj->ij", x[end - count : end], weight)
    return out
