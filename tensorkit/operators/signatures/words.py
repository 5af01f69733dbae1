"""Counting words, and the tables that pick a log-signature out of a logarithm.

Within its level, a word is numbered by its letters as the digits of a number.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from tensorkit.core.arrays import Array

__all__ = ["bracket_matrix", "largest_block", "lyndon_count", "lyndon_places", "word_count"]

_CHUNK = 1 << 20


def word_count(channels: int, degree: int) -> int:
    """How many words have from 1 to `degree` letters."""
    return sum(channels**length for length in range(1, degree + 1))


def lyndon_count(channels: int, degree: int) -> int:
    """Each word is a power of a primitive one, of whose rotations exactly one is a Lyndon word."""
    primitive: dict[int, int] = {}
    for length in range(1, degree + 1):
        primitive[length] = channels**length - sum(
            x for n, x in primitive.items() if length % n == 0
        )
    return sum(count // length for length, count in primitive.items())


def _are_lyndon(words: Array, channels: int, length: int) -> Array:
    """Those of `words` that are smaller than each of their rotations."""
    for shift in range(1, length):
        head, tail = np.divmod(words, channels**shift)
        words = words[words < tail * channels ** (length - shift) + head]
    return words


def _lyndon_words(channels: int, length: int) -> Array:
    count = channels**length
    chunks = (np.arange(first, min(first + _CHUNK, count)) for first in range(0, count, _CHUNK))
    return np.concatenate([_are_lyndon(each, channels, length) for each in chunks])


def lyndon_places(channels: int, degree: int) -> tuple[Array]:
    """Where the Lyndon words are in a signature."""
    levels = [
        _lyndon_words(channels, n) + word_count(channels, n - 1) for n in range(1, degree + 1)
    ]
    return (np.concatenate(levels).astype(np.int32),)


def largest_block(channels: int, degree: int) -> int:
    """About the most Lyndon words that are anagrams of each other."""
    size, longer = divmod(degree, channels)
    repeats = math.factorial(size + 1) ** longer * math.factorial(size) ** (channels - longer)
    return int(math.factorial(degree) // repeats // degree)


def _bracket_inverse(words: list[tuple[int, ...]], letters: int) -> Array:
    """For the Lyndon words with some letters, in order: from a Lie element's entries at those
    words to its coordinates. A word's bracket is that word plus later anagrams of it."""

    @functools.cache
    def expanded(word: tuple[int, ...]) -> tuple[Array, Array]:
        if len(word) == 1:
            return np.array(word), np.ones(1)
        cut = min(range(1, len(word)), key=lambda i: word[i:])
        (u, x), (v, y) = expanded(word[:cut]), expanded(word[cut:])
        joined = u[:, None] * letters ** (len(word) - cut) + v, v * letters**cut + u[:, None]
        numbers, places = np.unique(np.ravel(joined), return_inverse=True)
        return numbers, np.bincount(places, np.ravel([x[:, None] * y, x[:, None] * -y]))

    own = np.array(words) @ letters ** np.arange(len(words[0]))[::-1]
    inverse = np.eye(len(words))
    for column, word in enumerate(words):
        numbers, weights = expanded(word)
        _, rows, found = np.intersect1d(own, numbers, assume_unique=True, return_indices=True)
        inverse[rows[1:], : column + 1] -= weights[found[1:], None] * inverse[column, : column + 1]
    return inverse


def _bracket_entries(channels: int, length: int) -> Iterator[tuple[Array, Array, Array]]:
    """Rows, columns and values within a level. Only the order of a word's letters matters."""
    level, powers = _lyndon_words(channels, length), np.arange(length)[::-1]
    for letters in range(1, min(channels, length) + 1):
        digits = _lyndon_words(letters, length)[:, None] // letters**powers % letters
        counts = (digits[:, :, None] == np.arange(letters)).sum(1)
        choices = np.array(list(itertools.combinations(range(channels), letters)))
        for pattern in np.unique(counts[counts.all(1)], axis=0):
            words = digits[(counts == pattern).all(1)]
            inverse = _bracket_inverse(list(map(tuple, words.tolist())), letters)
            places = np.searchsorted(level, choices[:, words] @ channels**powers)
            rows, columns = np.nonzero(inverse)
            values = np.tile(inverse[rows, columns], len(choices))
            yield places[:, rows].ravel(), places[:, columns].ravel(), values


def bracket_matrix(channels: int, degree: int, is_transposed: bool) -> tuple[Array, Array, Array]:
    """From the entries at Lyndon words to the coordinates in their brackets, as where each row
    starts, and the column and the value of each entry."""
    parts = [
        (rows + first, columns + first, values)
        for length in range(1, degree + 1)
        for first in [lyndon_count(channels, length - 1)]
        for rows, columns, values in _bracket_entries(channels, length)
    ]
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    rows, columns = (columns, rows) if is_transposed else (rows, columns)
    order, starts = np.argsort(rows, kind="stable"), np.append(0, np.bincount(rows).cumsum())
    return starts, columns[order].astype(np.int32), values[order]
