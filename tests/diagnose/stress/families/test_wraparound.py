"""A position goes past the end of its axis only if the reference wraps it around."""

import numpy as np

from stress_support import calls_made, normal, stress

POSITIONS = np.array([5, 17, 2, 11])


def read_ring(ring, positions):
    return ring[positions % len(ring)]


def test_positions_in_a_ring_go_past_its_end():
    def wraps_once(ring, positions):
        return ring[np.where(positions < len(ring), positions, np.minimum(positions - len(ring), len(ring) - 1))]

    verdict = stress(read_ring, wraps_once, normal(32, 6), POSITIONS, only="values")
    assert "needs positions past 31, where the reference wraps around" in verdict.reason


def test_a_shift_goes_past_the_length():
    def roll(x, shift):
        return np.roll(x, shift, axis=0)

    def kernel(x, shift):
        return np.concatenate([x[len(x) - min(shift, len(x)) :], x[: len(x) - min(shift, len(x))]])

    assert "needs shift past 31" in stress(roll, kernel, normal(32, 6), 7, only="values").reason


def test_lengths_that_the_reference_only_cuts_short_stay_within_the_axis():
    def prefix_sums(x, lengths):
        return np.stack([x[:length].sum(0) for length in lengths])

    calls = calls_made(prefix_sums, normal(32, 6), POSITIONS, only="values")
    assert all(lengths.max(initial=0) <= len(x) for x, lengths in calls)
