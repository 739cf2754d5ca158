"""Each derived call is one that the op's callers could make, even if its reference would take worse ones."""

from itertools import pairwise

import numpy as np

from stress_support import calls_made, normal, stress

FAMILIES = "sizes,values,layout"


def test_a_slot_that_is_written_is_never_named_twice():
    def write_cache(cache, slots, rows):
        cache[slots] = rows

    calls = calls_made(write_cache, normal(64, 5), np.array([9, 40, 3, 61, 22, 7]), normal(6, 5), only=FAMILIES)
    assert all(len(set(slots)) == len(slots) for _, slots, _ in calls)
    assert all(((slots >= 0) & (slots < len(cache))).all() for cache, slots, _ in calls)
    assert len({len(slots) for _, slots, _ in calls}) > 10


def test_offsets_stay_sorted_and_end_at_the_size_and_their_longest_segment_follows():
    def segment_sums(x, offsets, longest):
        return np.stack([x[start:stop].sum(0) for start, stop in pairwise(offsets)])

    calls = calls_made(segment_sums, normal(40, 6), np.array([0, 7, 20, 31, 40]), 13, only=FAMILIES)
    for x, offsets, longest in calls:
        assert (offsets[0], offsets[-1]) == (0, len(x))
        assert 0 <= np.diff(offsets).min() <= np.diff(offsets).max() <= longest
    assert any(0 in np.diff(offsets) for _, offsets, _ in calls)
    assert any(len(x) > 1000 for x, _, _ in calls)


def test_a_length_stays_within_its_cache_and_two_caches_stay_equally_long():
    def prefix_dot(keys, values, length):
        return (keys[:length] * values[:length]).sum(0)

    calls = calls_made(prefix_dot, normal(32, 6), normal(32, 6, seed=1), 19, only=FAMILIES)
    assert all(length <= len(keys) == len(values) for keys, values, length in calls)
    assert any(len(keys) < 19 for keys, _, _ in calls)


def test_equally_shaped_tensors_stay_so_if_the_reference_only_fails_to_check_that():
    def multiply(a, b):
        return a * np.resize(b, a.shape)

    assert all(a.shape == b.shape for a, b in calls_made(multiply, normal(6, 10), normal(6, 10, seed=1), only="sizes"))


def test_pages_and_lengths_stay_in_range():
    def paged_sum(pool, table, lengths):
        rows = pool[table].reshape(len(table), -1)
        return np.array([row[:length].sum() for row, length in zip(rows, lengths, strict=True)], pool.dtype)

    table = np.array([[5, 2, 9, -1], [7, -1, -1, -1], [1, 11, 3, 8]])
    for pool, pages, lengths in calls_made(paged_sum, normal(12, 8), table, np.array([20, 6, 29]), only=FAMILIES):
        for row, length in zip(pages, lengths, strict=True):
            assert length <= len(row) * pool.shape[1]
            assert (row[np.arange(len(row)) * pool.shape[1] < length] >= 0).all()


def test_starts_stay_before_their_ends():
    def range_sums(x, starts, ends):
        return np.array([x[start:end].sum() for start, end in zip(starts, ends, strict=True)], x.dtype)

    calls = calls_made(range_sums, normal(50), np.array([8, 0, 30]), np.array([20, 9, 44]), only=FAMILIES)
    assert all(((starts <= ends) & (ends <= len(x))).all() for x, starts, ends in calls)


def test_sorted_positive_and_normalised_floats_stay_so():
    def mix(x, edges, weights, variance):
        return np.searchsorted(edges, x).astype(x.dtype) + (weights**2).sum() + variance.sum()

    weights = np.float32([0.1, 0.4, 0.2, 0.25, 0.05])
    calls = calls_made(mix, normal(9), np.sort(normal(7)), weights, 2 + normal(6) ** 2, only=FAMILIES)
    for _, edges, weights, variance in calls:
        assert (np.diff(edges) >= 0).all()
        assert not weights.size or abs(weights.sum() - 1) < 1e-3
        assert (variance > 0).all()


def test_a_width_that_is_split_in_halves_stays_even():
    def gate(x):
        half = x.shape[1] // 2
        return x[:, :half] * x[:, half:]  # A width of 3 would broadcast.

    assert all(x.shape[1] % 2 == 0 for (x,) in calls_made(gate, normal(5, 12), only="sizes"))


def test_rows_stay_within_a_block_that_only_the_kernel_uses():
    def row_sums(x, block):
        return x.sum(-1)

    assert stress(row_sums, lambda x, block: x[:, :block].sum(-1), normal(200, 50), 64, only="sizes")


def test_statistics_that_only_the_kernel_reads_keep_the_call_as_it_is():
    def centre(x, means):
        return x - x.mean(-1, keepdims=True)

    x = normal(6, 10)
    verdict = stress(centre, lambda x, means: x - means, x, x.mean(-1, keepdims=True))
    assert verdict
    assert any("the kernel reads means and the reference does not" in note for note in verdict.notes)


def test_a_precondition_that_the_reference_raises_on_is_kept():
    def halve(x):
        if x.shape[1] > 100:
            raise ValueError("too wide")
        return x / 2

    assert max(x.shape[1] for (x,) in calls_made(halve, normal(4, 20), only="sizes")) == 100
