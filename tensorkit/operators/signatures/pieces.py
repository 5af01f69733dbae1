"""The kernels that take the signatures of pieces of paths, and their gradient.

A path comes as one row of its points. Lanes go over the pieces or, if a kernel has `fixed` letters,
over the prefixes of that length: each lane then has the words that begin with its own.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorkit.core.dtypes import ITEMSIZE, computing_dtype
from tensorkit.functional.basic import at_least, at_most, quotient
from tensorkit.functional.expression import Expr, Scalar, convert, select
from tensorkit.kernels.kernel import kernel
from tensorkit.kernels.language import Builder, Tensor, as_index, pieces
from tensorkit.kernels.target import Target
from tensorkit.operators.signatures.blocks import Block, Form
from tensorkit.operators.signatures.tree import Tree
from tensorkit.operators.signatures.words import word_count

__all__ = ["difference_points", "lanes_for", "sign_pieces", "slopes_of_pieces"]

# For the slopes of one segment, which each lane has of its own.
_SEGMENT_BYTES = 64 * 1024


def lanes_for(target: Target, form: Form, dtype: str) -> int:
    fitting = _SEGMENT_BYTES // (form.channels * (1 + form.lead_lag) * ITEMSIZE[dtype])
    return min(target.lanes(dtype), 1 << max(fitting.bit_length() - 1, 0))


@dataclass
class _Task:
    """A path has 2**`halvings` even pieces or, if `size` is not 0, windows of so many segments
    that start `stride` apart."""

    k: Builder
    form: Form
    fixed: int
    dtype: str
    path: Tensor
    lengths: Tensor
    end_time: Tensor
    halvings: Expr
    size: Expr
    stride: Expr

    def __post_init__(self) -> None:
        self.block = Block(self.k, self.form, self.dtype, self.fixed, self.end_time)
        self.prefixes = self.form.channels**self.fixed
        points = quotient(self.path.shape[1], self.form.dimension)
        self._most = points - 1 + self.form.basepoint

    def take(
        self, number: Expr, first: Scalar, period: Scalar, each: Scalar, windows: Scalar
    ) -> None:
        """Notes the pieces of task `number`. Of every path, the tasks have `each` windows that are
        `period` apart from the `first` on. One that does not exist gets the window -1."""
        longest, pieces = self.k.variable(0), self.path.shape[0] * each
        for row in (as_index(0),) if self.fixed else self.k.range(self.k.width):
            piece = number * self.block.count + row
            path = quotient(at_most(piece, pieces - 1), each)
            window = first + (piece - path * each) * period
            window = select((piece < pieces) & (window < windows), window, -1)
            total = as_index(self.lengths[path]) - 1 + self.form.basepoint
            total = at_least(at_most(total, self._most), 0)
            start, stop = (((window + i) * total) >> self.halvings for i in (0, 1))
            count = select(window * self.stride + self.size <= total, self.size, 0)
            count = select(window < 0, 0, select(self.size, count, stop - start))
            start = select(self.size, window * self.stride, start)
            for column, value in enumerate((path, window, start, count, at_least(total, 1))):
                self.block.pieces[row, column] = value
            longest.value = at_least(longest.value, count)
        self._longest = longest.value

    def new_tree(self, group: Scalar) -> Tree:
        """For the prefixes of this `group`. Lanes past the last prefix repeat it."""
        self._first_prefix, channels = as_index(group) * self.k.width, self.form.channels
        self._prefix = at_most(self._first_prefix + self.k.lane, self.prefixes - 1)
        above = [quotient(self._prefix, channels**i) for i in range(self.fixed, -1, -1)]
        letters = [self.k.variable(y - x * channels).value for x, y in itertools.pairwise(above)]
        (tree := Tree(self.k, self.block, self.form.degree, letters)).clear()
        return tree

    def blocks(self, *, is_reversed: bool = False, skip: Scalar = 0) -> Iterator[tuple[Expr, Expr]]:
        """Reads each block, but for the first `skip`, and gives its first segment and their number.

        The loop's bound comes from the shapes, by which the work is shared out.
        """
        k, size = self.k, self.block.segments
        bound = select(self.size, self.size, (self._most >> self.halvings) + 1)
        for number in k.range(pieces(bound, size)):
            count = pieces(self._longest, size)
            with k.when(number < count):
                first = (count - 1 - number if is_reversed else number) * size
                length = at_most(self._longest - first, size)
                with k.when(number >= skip):
                    self.block.read(self.path, first, length)
                yield first, length
                with k.when(count > 1):
                    k.poll()

    def spans(self, count: Expr, *, is_reversed: bool = False) -> Iterator[tuple[Expr, Expr, Expr]]:
        """The steps up to each result: all of a block's, or those of one segment, given last."""
        copies = 1 + self.form.lead_lag
        if not self.form.is_running:
            yield as_index(0), count * copies, count
            return
        for i in self.k.range(count):
            segment = count - 1 - i if is_reversed else i
            yield segment * copies, (segment + 1) * copies, segment

    def set_clock(self, tree: Tree, segments: Expr) -> None:
        """Gives the words of time alone their exact values, which then do not vary by rounding.

        Pieces that will be joined begin and end on multiples of the last place of `end_time`, so
        that their times add up to it exactly.
        """
        form, block = self.form, self.block
        first, count = (block.pieces[block.own, column] for column in (2, 3))
        end = convert(self.end_time[()], self.dtype)
        start, stop = (convert(block.time(x), self.dtype) + end for x in (first, first + count))
        elapsed = select(self.halvings, stop - start, block.time(at_most(count, segments)))
        value = convert(1, "float64")
        for length in range(1, form.degree + 1):
            slot, value = tree.first_slot(length + 1) - 1, value * elapsed / length
            least = self.prefixes - form.channels ** max(self.fixed - length, 0)
            tree.entries[slot] = select(self._prefix >= least, value, tree.entries[slot])

    def runs(self, signatures: Tensor, segment: Expr | None) -> Iterator[tuple[Expr, Expr, Any]]:
        """Cuts the slots of a tree into runs that fit the transposer. Gives the first slot of each,
        its length, and a loop over the lanes: their places for it, and whether they own those."""
        k, form, capacity = self.k, self.form, self.block.transposer.capacity
        slot, start, width = k.variable(0), k.variable(0), k.variable(form.channels)
        for _ in k.range(form.degree if self.fixed else 1):
            size = at_least(quotient(width.value, self.prefixes), 1)
            size = size if self.fixed else as_index(word_count(form.channels, form.degree))
            sharers = at_least(quotient(self.prefixes, width.value), 1)

            for first in k.range(0, size, capacity):
                places = self._places(signatures, segment, start.value + first, size, sharers)
                yield slot.value + first, at_most(size - first, capacity), places
            slot.value, start.value = slot.value + size, start.value + width.value
            width.value *= form.channels

    def _places(
        self, signatures: Tensor, segment: Expr | None, start: Expr, size: Expr, sharers: Expr
    ) -> Iterator[tuple[Expr, Tensor, Expr]]:
        """Of the `sharers` whose prefixes begin with one short word, the first owns that."""
        for lane in self.k.range(self.k.width):
            row, prefix = (0, self._first_prefix + lane) if self.fixed else (lane, 0)
            path, window, _, count = (self.block.pieces[row, i] for i in range(4))
            number, is_own = quotient(prefix, sharers) if self.fixed else 0, window >= 0
            if segment is not None:
                window, is_own = segment + 1 - self.form.basepoint, segment < count
            is_own &= (number * sharers == prefix) & (prefix < self.prefixes)
            yield lane, signatures.row(path, window).at(start + number * size), is_own

    def write(self, tree: Tree, out: Tensor, segment: Expr | None) -> None:
        transposer = self.block.transposer
        if self.form.time_aug:
            self.set_clock(tree, self._most if segment is None else segment + 1)
        for slot, count, places in self.runs(out, segment):
            transposer.to_rows(tree.entries.at(slot), count)
            for lane, place, is_own in places:
                for i in self.k.lanes(count * is_own):
                    place[i] = transposer.rows[lane, i]

    def add_derivs(self, tree: Tree, derivs: Tensor, segment: Expr | None) -> None:
        k, transposer = self.k, self.block.transposer
        for slot, count, places in self.runs(derivs, segment):
            for lane, place, is_own in places:
                for i in k.lanes(count * is_own):
                    transposer.rows[lane, i] = place[i]
                for i in k.lanes(count * is_own, pieces(count, k.width) * k.width):
                    transposer.rows[lane, i] = 0
            transposer.to_lanes(count, functools.partial(_add_to, tree.slopes.at(slot)))


def _add_to(sums: Tensor, i: Expr, values: Expr) -> None:
    sums[i] = sums[i] + values


def _groups(form: Form, fixed: int, lanes: int, count: Expr) -> tuple[Expr, int]:
    """How many tasks `count` pieces need, and how many groups of prefixes there are."""
    return count if fixed else pieces(count, lanes), math.ceil(form.channels**fixed / lanes)


@kernel
def sign_pieces(k: Builder, out: Tensor, *arguments: Any, form: Form, fixed: int) -> None:
    """`out` has a signature for each path and window or, if the form `is_running`, each point."""
    dtype = computing_dtype(out.dtype)
    lanes, windows = lanes_for(k.target, form, dtype), 1 if form.is_running else out.shape[1]
    for number, group in k.tasks(*_groups(form, fixed, lanes, out.shape[0] * windows), lanes=lanes):
        task = _Task(k, form, fixed, dtype, *arguments)
        task.take(number, 0, 1, windows, windows)
        tree = task.new_tree(group)
        for first, count in task.blocks():
            for start, stop, segment in task.spans(count):
                tree.advance(start, stop, form.degree)
                if form.is_running:
                    task.write(tree, out, first + segment)
        if not form.is_running:
            task.write(tree, out, None)


@kernel
def slopes_of_pieces(
    k: Builder,
    derivs: Tensor,
    out: Tensor,
    turn: tuple[Expr, Expr, Expr],
    *arguments: Any,
    form: Form,
    fixed: int,
) -> None:
    """Adds the slope of each segment to `out`, at the point where it ends.

    With `turn` as (start, run, period), a lane takes `run` windows in turn, from `start` plus a
    multiple of `period` on. Those of different lanes must not overlap.
    """
    lanes, (start, run, period) = lanes_for(k.target, form, out.dtype), turn
    windows = as_index(1) if form.is_running else derivs.shape[1]
    runs = pieces(windows - start, period)
    tasks, groups = _groups(form, fixed, lanes, out.shape[0] * runs)
    for (number,) in k.tasks(tasks, lanes=lanes):
        task = _Task(k, form, fixed, out.dtype, *arguments)
        task.block.add_slopes()
        for place in k.range(run):
            task.take(number, start + place, period, runs, windows)
            for group in k.range(groups):
                _retrace(task, task.new_tree(group), derivs, out)
                k.poll()


def _retrace(task: _Task, tree: Tree, derivs: Tensor, out: Tensor) -> None:
    """Goes to the end of the pieces and back. The top level is not needed on the way there."""
    form, block = task.form, task.block
    for _, count in task.blocks():
        tree.advance(0, count * (1 + form.lead_lag), form.degree - 1)
    tree.add_slopes()
    if not form.is_running:
        task.add_derivs(tree, derivs, None)
    for first, count in task.blocks(is_reversed=True, skip=1):
        block.clear_slopes(count)
        for start, stop, segment in task.spans(count, is_reversed=True):
            if form.is_running:
                task.add_derivs(tree, derivs, first + segment)
            tree.retreat(start, stop)
        block.write_slopes(out, first, count)


@kernel
def difference_points(k: Builder, slopes: Tensor, dimension: Expr) -> None:
    """From the slopes of the segments to those of the points, in place, and so in order."""
    stop = slopes.shape[1] - dimension
    for (path,) in k.tasks(slopes.shape[0], lanes=256 if k.target.is_gpu else None):
        row, stage = slopes.row(path), k.scratch(1024, slopes.dtype)
        for first in k.range(0, stop, 1024):
            for i in k.lanes(at_most(stop - first, 1024)):
                stage[i] = row[first + i] - row[first + i + dimension]
            k.barrier()
            for i in k.lanes(at_most(stop - first, 1024)):
                row[first + i] = stage[i]
            k.barrier()
