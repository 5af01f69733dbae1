"""Horner's rule for a signature, as a walk over the tree of words, forwards and backwards.

A step dx changes the entry S[u] of a word u, with last letter c and parent p, through the terms

    G_n[u] = S[u] / n! + G_(n+1)[p] * dx[c],        G_n[empty word] = 1 / n!

of which G_0[u] is the new entry. So a word needs only the terms of its parent. The walk takes a
few words at a time through a block of steps, with their entries in registers.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkit.functional.basic import mul_add
from tensorkit.functional.expression import Expr, Scalar, convert
from tensorkit.kernels.lanes import per_lane
from tensorkit.kernels.language import Builder, Tensor, Variable
from tensorkit.operators.signatures.blocks import Block
from tensorkit.operators.signatures.words import word_count

__all__ = ["Tree"]

# The registers that hold terms and steps, rather than entries.
_SPARE_REGISTERS = {16: 5, 32: 10}
# The most products that are summed one after another, so that their latencies overlap.
_LONGEST_SUM = 6


@dataclass(eq=False)
class _Word:
    """One that `is_open` has children in other tiles, for which its terms go to scratch."""

    length: int
    slot: Scalar
    letter: Scalar
    children: list[_Word] = field(default_factory=list)
    is_open: bool = False

    def family(self) -> Iterator[_Word]:
        yield self
        for child in self.children:
            yield from child.family()


_Visit = Callable[[Sequence[_Word]], None]


class Tree:
    """The words that begin with `prefix`, and those that it begins with, for each lane.

    `entries` and `slopes` have a slot for each letter of the prefix, then the rest level by level.
    """

    def __init__(self, k: Builder, block: Block, degree: int, prefix: Sequence[Expr]) -> None:
        self._k, self._block, self._degree, self._prefix = k, block, degree, prefix
        self.size = len(prefix) + word_count(block.channels, degree - len(prefix))
        # Squares of lanes are moved from the start of each level on, and may pass the last slot.
        self._room = self.size + k.width * (not k.target.is_gpu)
        self.entries = per_lane(k, self._room, block.dtype)
        self.slopes = self.entries
        self._series: dict[tuple[str, int], Tensor] = {}
        self._span: tuple[Scalar, Scalar] = 0, 0

    def clear(self) -> None:
        for slot in self._k.range(self.size):
            self.entries[slot] = 0

    def add_slopes(self) -> None:
        self.slopes = per_lane(self._k, self._room, self._block.dtype)
        for slot in self._k.range(self._room):
            self.slopes[slot] = 0

    def first_slot(self, length: int) -> int:
        own = length - 1 - len(self._prefix)
        return length - 1 if own < 0 else len(self._prefix) + word_count(self._block.channels, own)

    def advance(self, first: Scalar, stop: Scalar, degree: int) -> None:
        """Takes the entries up to `degree` through these steps of the block."""

        def visit(words: Sequence[_Word]) -> None:
            self._advance(words, degree)

        self._span = first, stop
        self._walk(degree, 1, visit, visit, lambda words: None)

    def retreat(self, first: Scalar, stop: Scalar) -> None:
        """Undoes these steps for the entries below the top level, and adds up their slopes."""
        self._span = first, stop
        self._walk(self._degree, 2, self._retreat, self._rewind, self._retreat)

    def _walk(self, degree: int, weight: int, tile: _Visit, enter: _Visit, leave: _Visit) -> None:
        """Visits each `tile` of closed words, and each open word before and after its children.

        A word below the top level takes `weight` registers.
        """
        k, channels, fixed = self._k, self._block.channels, len(self._prefix)
        budget = k.target.registers - _SPARE_REGISTERS[k.target.registers]

        def word(length: int, number: Scalar, letter: Scalar, is_open: bool) -> _Word:
            below = range(0 if is_open or length == degree else channels)
            children = [word(length + 1, number * channels + c, c, False) for c in below]
            return _Word(length, self.first_slot(length) + number, letter, children, is_open)

        def registers(length: int) -> int:
            leaves: int = channels ** (degree - length)
            return weight * (1 + word_count(channels, degree - length) - leaves) + leaves

        def visit_children(length: int, parent: Scalar) -> None:
            if registers(length) > budget:
                for letter in k.range(channels):
                    enter(opened := [word(length, parent * channels + letter, letter, True)])
                    visit_children(length + 1, parent * channels + letter)
                    leave(opened)
                return
            size = -(-channels // -(-channels // (budget // registers(length))))
            whole = channels - channels % size
            for first in k.range(0, whole, size) if whole > size else (0,):
                letters = [first + i for i in range(size)]
                tile([word(length, parent * channels + c, c, False) for c in letters])
            if letters := list(range(whole, channels)):
                tile([word(length, parent * channels + c, c, False) for c in letters])

        chain: list[_Word] = []
        for length in range(min(fixed, degree), 0, -1):
            is_open = length == fixed < degree
            chain = [_Word(length, length - 1, self._prefix[length - 1], chain, is_open)]
        if degree <= fixed:
            if chain:
                tile(chain)
            return
        self._series = {
            (role, length): per_lane(k, (degree - length, self._block.steps), self._block.dtype)
            for role in ("terms", "slopes")[:weight]
            for length in range(max(fixed, 1), degree)
            if length == fixed or registers(length) > budget
        }
        if chain:
            enter(chain)
        visit_children(fixed + 1, 0)
        if chain:
            leave(chain)

    def _held(self, words: Sequence[_Word], source: Tensor, degree: int) -> dict[_Word, Variable]:
        family = (each for word in words for each in word.family() if each.length <= degree)
        return {word: self._k.variable(source[word.slot]) for word in family}

    def _parent_terms(self, words: Sequence[_Word], degree: int, t: Expr) -> list[Expr]:
        """G_1, G_2 and so on."""
        if not (length := words[0].length - 1):
            return [convert(1 / math.factorial(n + 1), self._block.dtype) for n in range(degree)]
        return [self._series["terms", length][n, t] for n in range(degree - length)]

    def _terms(self, word: _Word, entry: Expr, parent: list[Expr], dx: Expr, t: Expr) -> list[Expr]:
        terms = [mul_add(term, dx, _scaled(entry, n)) for n, term in enumerate(parent[1:], 1)]
        for n, term in enumerate(terms if word.is_open else ()):
            self._series["terms", word.length][n, t] = term
        return terms

    def _advance(self, words: Sequence[_Word], degree: int) -> None:
        entries = self._held(words, self.entries, degree)
        for t in self._k.range(*self._span):
            step = self._block.reader(t)

            def move(word: _Word, parent: list[Expr], t: Expr = t, step: Any = step) -> None:
                entry, dx = entries[word].value, step(word.letter)
                entries[word].value = mul_add(parent[0], dx, entry)
                terms = self._terms(word, entry, parent, dx, t)
                for child in word.children:
                    move(child, terms)

            parent = self._parent_terms(words, degree, t)
            for word in words:
                move(word, parent)
        for word, entry in entries.items():
            self.entries[word.slot] = entry.value

    def _backwards(self) -> Iterator[Expr]:
        first, stop = self._span
        return (first + stop - 1 - t for t in self._k.range(first, stop))

    def _undo(self, word: _Word, entry: Variable, parent: list[Expr], dx: Expr, t: Expr) -> Any:
        entry.value = before = mul_add(-parent[0], dx, entry.value)
        return self._terms(word, before, parent, dx, t)

    def _rewind(self, words: Sequence[_Word]) -> None:
        """Gives the children of an open word its terms. `_retreat` changes the entries later."""
        entries = self._held(words, self.entries, self._degree)
        for t in self._backwards():
            step, terms = self._block.reader(t), self._parent_terms(words, self._degree, t)
            for word, entry in entries.items():
                terms = self._undo(word, entry, terms, step(word.letter), t)
            for n in range(len(terms)):
                self._series["slopes", word.length][n, t] = 0

    def _retreat(self, words: Sequence[_Word]) -> None:
        entries = self._held(words, self.entries, self._degree - 1)
        slopes = self._held(words, self.slopes, self._degree)
        for t in self._backwards():
            self._retreat_step(words, entries, slopes, t)
        for word, entry in entries.items():
            self.entries[word.slot], self.slopes[word.slot] = entry.value, slopes[word].value

    def _retreat_step(
        self,
        words: Sequence[_Word],
        entries: dict[_Word, Variable],
        slopes: dict[_Word, Variable],
        t: Expr,
    ) -> None:
        step = self._block.reader(t)
        shares: defaultdict[Scalar, list[tuple[Expr, Expr]]] = defaultdict(list)

        def products(siblings: Sequence[_Word], parent: list[Expr]) -> list[Any]:
            """For each of the parent's terms, the products whose sum is its slope."""
            rows = []
            for word in siblings:
                dx, own = step(word.letter), [slopes[word].value]
                if word in entries:
                    terms = self._undo(word, entries[word], parent, dx, t)
                    if word.is_open:
                        series = self._series["slopes", word.length]
                        own += [series[n, t] for n in range(len(terms))]
                    else:
                        own += map(_sum_of_products, products(word.children, terms))
                    scaled = (_scaled(slope, n) for n, slope in enumerate(own[1:], 1))
                    slopes[word].value = sum(scaled, own[0])
                shares[word.letter] += zip(own, parent, strict=True)
                rows.append([(slope, dx) for slope in own])
            return list(zip(*rows, strict=True))

        columns = products(words, self._parent_terms(words, self._degree, t))
        for n, column in enumerate(columns if (length := words[0].length - 1) else ()):
            series = self._series["slopes", length]
            series[n, t] = _sum_of_products(column, series[n, t])
        for letter, pairs in shares.items():
            self._block.add_slope(t, letter, functools.partial(_sum_of_products, pairs))


def _scaled(value: Expr, n: int) -> Expr:
    return value if n < 2 else value * (1 / math.factorial(n))


def _sum_of_products(pairs: Sequence[tuple[Expr, Expr]], total: Expr | None = None) -> Expr:
    if len(pairs) > _LONGEST_SUM:
        half = len(pairs) // 2
        return _sum_of_products(pairs[:half], total) + _sum_of_products(pairs[half:])
    for x, y in pairs:
        total = x * y if total is None else mul_add(x, y, total)
    assert total is not None
    return total
