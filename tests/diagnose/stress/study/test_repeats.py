"""Indices repeat wherever the reference has one right answer for that, whatever the recorded ones were like."""

import numpy as np
import pytest

from stress_support import calls_made, normal, stress

IN_ORDER = np.arange(16)
SHUFFLED = np.random.default_rng(0).permutation(16)


def add_rows(table, ids, rows):
    np.add.at(table, ids, rows)


def overwrite_rows(table, ids, rows):
    table[ids] += rows


@pytest.mark.parametrize("ids", [IN_ORDER, np.arange(3), SHUFFLED], ids=["in order", "three", "shuffled"])
def test_a_scatter_that_overwrites_is_found_if_the_indices_fill_the_table(ids):
    verdict = stress(add_rows, overwrite_rows, normal(len(ids), 5), ids, normal(len(ids), 5, seed=1), only="values")
    assert "integers in ids" in verdict.reason


def test_indices_repeat_within_a_row_of_a_scatter():
    def add_in_rows(table, ids, rows):
        np.add.at(table, (np.arange(len(ids))[:, None], ids), rows)

    def kernel(table, ids, rows):
        table[np.arange(len(ids))[:, None], ids] += rows

    ids = np.tile(np.arange(8), (5, 1))
    verdict = stress(add_in_rows, kernel, normal(5, 8), ids, normal(5, 8, seed=1), only="values")
    assert "integers in ids" in verdict.reason


def test_indices_repeat_in_a_histogram():
    def count(bins, ids):
        np.add.at(bins, ids, 1)

    def kernel(bins, ids):
        bins[ids] += 1

    assert "integers in ids" in stress(count, kernel, normal(16), IN_ORDER, only="values").reason


@pytest.mark.parametrize("ids", [IN_ORDER, SHUFFLED], ids=["in order", "shuffled"])
def test_a_scatter_that_is_meant_to_overwrite_gets_no_index_twice(ids):
    def write_rows(table, ids, rows):
        table[ids] = rows

    calls = calls_made(write_rows, normal(16, 5), ids, normal(16, 5, seed=1), only="values")
    assert all(len(set(ids)) == len(ids) for _, ids, _ in calls)


@pytest.mark.parametrize("tokens", [np.ones(16, int), SHUFFLED // 2], ids=["equal", "like indices"])
def test_a_scatter_that_writes_integers_gets_no_index_twice(tokens):
    def write_tokens(table, slots, tokens):
        table[slots] = tokens

    calls = calls_made(write_tokens, np.arange(-8, 8), IN_ORDER, tokens, only="values")
    assert all(len(set(slots)) == len(slots) for _, slots, _ in calls)


@pytest.mark.parametrize("order", [IN_ORDER, SHUFFLED], ids=["in order", "shuffled"])
def test_an_op_that_scatters_positions_gets_no_index_twice(order):
    def invert(order):
        inverse = np.zeros_like(order)
        inverse[order] = np.arange(len(order))
        return inverse

    assert stress(invert, lambda order: np.argsort(order), order, only="values")
