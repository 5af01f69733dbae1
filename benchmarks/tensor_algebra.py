"""Signatures and their gradients in NumPy, straight from the definitions, as a reference.

An element is the list of its levels from the first, each with its words along the last axis.
A function that gives a `Pullback` beside its value takes the value's gradient to its input's.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

__all__ = ["Algebra"]

Levels = list[np.ndarray]
Pullback = Callable[[Any], Any]
Word = tuple[int, ...]


def _outer(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a[..., :, None] * b[..., None, :]).reshape(*a.shape[:-1], -1)


def _outer_slopes(a: np.ndarray, b: np.ndarray, grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    grad = grad.reshape(*a.shape, -1)
    return (grad @ b[..., :, None])[..., 0], (a[..., None, :] @ grad)[..., 0, :]


def _pairs(degree: int) -> list[tuple[int, int]]:
    """The indices of the levels whose product is within the degree. Its index is i + j + 1."""
    return [(i, j) for i in range(degree) for j in range(degree - i - 1)]


def _product(a: Levels, b: Levels, scalar: float) -> tuple[Levels, Pullback]:
    """Of two elements whose level zero is `scalar`, which is 0 or 1."""
    result = [x + y if scalar else np.zeros_like(x) for x, y in zip(a, b, strict=True)]
    for i, j in _pairs(len(a)):
        result[i + j + 1] += _outer(a[i], b[j])

    def pullback(grad: Levels) -> tuple[Levels, Levels]:
        of_a, of_b = ([scalar * level for level in grad] for _ in "ab")
        for i, j in _pairs(len(a)):
            left, right = _outer_slopes(a[i], b[j], grad[i + j + 1])
            of_a[i] += left
            of_b[j] += right
        return of_a, of_b

    return result, pullback


def _exponential(x: np.ndarray, degree: int) -> tuple[Levels, Pullback]:
    levels = [x]
    for order in range(2, degree + 1):
        levels.append(_outer(levels[-1], x / order))

    def pullback(grad: Levels) -> np.ndarray:
        above, total = grad[-1], 0
        for order in range(degree, 1, -1):
            left, right = _outer_slopes(levels[order - 2], x / order, above)
            above, total = grad[order - 2] + left, total + right / order
        return total + above

    return levels, pullback


def _joined(pieces: Levels) -> tuple[Levels, Pullback]:
    """The product of the elements along the first axis, as that of neighbours, and so on."""
    if (count := len(pieces[0])) == 1:
        return [level[0] for level in pieces], lambda grad: [level[None] for level in grad]
    if count % 2:
        pieces = [np.concatenate([level, np.zeros_like(level[:1])]) for level in pieces]
    pairs, of_pairs = _product(*([level[i::2] for level in pieces] for i in (0, 1)), 1)
    result, of_result = _joined(pairs)

    def pullback(grad: Levels) -> Levels:
        halves = zip(*of_pairs(of_result(grad)), strict=True)
        return [np.stack(both, 1).reshape(-1, both[0].shape[-1])[:count] for both in halves]

    return result, pullback


def _added(a: Levels, b: Levels, factor: float = 1) -> Levels:
    return [x + factor * y for x, y in zip(a, b, strict=True)]


def _logarithm(x: Levels) -> tuple[Levels, Pullback]:
    """log(1 + x) = x - x^2 / 2 + x^3 / 3 and so on."""
    result, power, terms = x, x, []
    for order in range(2, len(x) + 1):
        power, of_power = _product(power, x, 0)
        terms.append((-((-1) ** order) / order, of_power))
        result = _added(result, power, terms[-1][0])

    def pullback(grad: Levels) -> Levels:
        total, above = grad, [0 * level for level in grad]
        for factor, of_power in reversed(terms):
            above, right = of_power(_added(above, grad, factor))
            total = _added(total, right)
        return _added(total, above)

    return result, pullback


def _is_lyndon(word: Word) -> bool:
    return all(word < word[cut:] for cut in range(1, len(word)))


def _bracket(word: Word) -> Counter[Word]:
    """A Lyndon word's bracket as a sum of words. It splits before its longest Lyndon suffix."""
    if len(word) == 1:
        return Counter([word])
    cut, terms = next(cut for cut in range(1, len(word)) if _is_lyndon(word[cut:])), Counter()
    for (u, m), (v, n) in itertools.product(
        *(_bracket(x).items() for x in (word[:cut], word[cut:]))
    ):
        terms[u + v] += m * n
        terms[v + u] -= m * n
    return terms


@dataclass(frozen=True)
class Algebra:
    """With a `basis`, "words" or "brackets", the features of a path are its log-signature."""

    channels: int
    degree: int
    basis: str | None = None

    @property
    def words(self) -> int:
        return sum(self.channels**order for order in range(1, self.degree + 1))

    @property
    def length(self) -> int:
        """How many features a path has."""
        return len(self._lyndon) if self.basis else self.words

    @functools.cached_property
    def _lyndon(self) -> dict[Word, int]:
        """Each Lyndon word, and its place in a signature."""
        letters, orders = range(self.channels), range(1, self.degree + 1)
        words = (word for order in orders for word in itertools.product(letters, repeat=order))
        return {word: place for place, word in enumerate(words) if _is_lyndon(word)}

    @functools.cached_property
    def _to_brackets(self) -> np.ndarray:
        brackets = map(_bracket, self._lyndon)
        return np.linalg.inv([[terms[word] for word in self._lyndon] for terms in brackets])

    def _levels(self, flat: np.ndarray) -> Levels:
        return np.split(flat, np.cumsum(self.channels ** np.arange(1, self.degree)), -1)

    def _of_path(self, path: np.ndarray) -> tuple[np.ndarray, Pullback]:
        pieces, of_pieces = _exponential(np.diff(path, axis=0), self.degree)
        signature, of_signature = _joined(pieces)
        found, of_found = self._coordinates(signature)

        def pullback(grad: np.ndarray) -> np.ndarray:
            steps = of_pieces(of_signature(of_found(grad)))
            return -np.diff(steps, axis=0, prepend=0, append=0)

        return found, pullback

    def _coordinates(self, signature: Levels) -> tuple[np.ndarray, Pullback]:
        if not self.basis:
            return np.concatenate(signature), self._levels
        (logarithm, of_logarithm), places = _logarithm(signature), list(self._lyndon.values())
        found, has_brackets = np.concatenate(logarithm)[places], self.basis == "brackets"

        def pullback(grad: np.ndarray) -> Levels:
            flat = np.zeros(self.words)
            flat[places] = self._to_brackets @ grad if has_brackets else grad
            return of_logarithm(self._levels(flat))

        return found @ self._to_brackets if has_brackets else found, pullback

    def features(self, paths: np.ndarray) -> np.ndarray:
        """A path at a time, since each of its segments has a signature of its own."""
        return np.stack([self._of_path(path)[0] for path in paths])

    def gradient(self, paths: np.ndarray, derivs: np.ndarray) -> np.ndarray:
        pairs = zip(paths, derivs, strict=True)
        return np.stack([self._of_path(path)[1](grad) for path, grad in pairs])

    def combined(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.concatenate(_product(self._levels(a), self._levels(b), 1)[0], -1)

    def combined_gradients(self, a: np.ndarray, b: np.ndarray, derivs: np.ndarray) -> np.ndarray:
        pullback = _product(self._levels(a), self._levels(b), 1)[1]
        return np.stack([np.concatenate(each, -1) for each in pullback(self._levels(derivs))])
