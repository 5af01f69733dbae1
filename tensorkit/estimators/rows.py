"""Training rows in a form that depends only on which samples there are, and on their weights.

So their order makes no difference, and a weight of 2 is the same as a row that comes twice.
"""

from __future__ import annotations

import numpy as np

from tensorkit.core.arrays import Array

__all__ = ["canonical", "in_whole_batches"]

# The elements that are compared at once.
_PIECE = 1 << 20


def canonical(columns: list[Array], weights: Array) -> tuple[Array, Array]:
    """The indices of the rows to train on, and their weights.

    Equal rows are merged. One that is then heavier than the average is split into copies, since a
    stochastic optimizer would cut short the rare large steps that it causes.
    """
    tables = [each.reshape(len(each), -1) for each in columns]
    random = np.random.default_rng(0)
    is_used, keys = weights > 0, np.zeros(len(weights))
    for table in tables:
        sizes = np.max(abs(table), 0, initial=0, where=is_used[:, None]).astype(np.float64)
        with np.errstate(all="ignore"):
            factors = random.uniform(1, 2, len(sizes)) / np.where(sizes > 1e-300, sizes, 1)
            keys += np.einsum("ij,j->i", table, factors)
    order = np.argsort(keys, kind="stable")
    order = order[is_used[order]]
    is_new = np.arange(len(order)) == 0
    for table in tables:
        step = max(1, _PIECE // table.shape[1])
        for start in range(0, len(order), step):
            rows = table[order[start : start + step + 1]]
            is_new[start + 1 : start + step + 1] |= (rows[1:] != rows[:-1]).any(1)
    starts = np.flatnonzero(is_new)
    totals = np.add.reduceat(weights[order], starts)
    copies = np.maximum(np.rint(totals / totals.mean()), 1).astype(np.int64)
    return _split(order[starts], totals, copies)


def in_whole_batches(rows: Array, weights: Array, batch: int) -> tuple[Array, Array]:
    """With some rows split in two, so that no short batch needs a program of its own."""
    copies = np.ones(len(rows), np.int64)
    copies[np.linspace(0, len(rows) - 1, -len(rows) % batch).astype(np.int64)] = 2
    return _split(rows, weights, copies)


def _split(rows: Array, weights: Array, copies: Array) -> tuple[Array, Array]:
    """Each row so many times, with an even share of its weight."""
    return rows.repeat(copies), (weights / copies).repeat(copies)
