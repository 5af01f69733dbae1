"""A block of the steps of some pieces of paths, transformed as they are read into scratch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensorkit.core.dtypes import ITEMSIZE
from tensorkit.functional.basic import at_least, at_most
from tensorkit.functional.expression import Expr, Scalar, convert, select
from tensorkit.kernels.lanes import Transposer, per_lane
from tensorkit.kernels.language import Builder, Tensor, as_index

__all__ = ["Block", "Form"]

# The values of a block for each lane, which then stay in the nearest cache.
_BLOCK_VALUES = 256
_MOST_STEPS = 64
# Up to so many channels a lane picks its own by comparisons, which beat a gather.
_FEW_CHANNELS = 4


class Form(NamedTuple):
    """What a signature's kernels are compiled for. `dimension` is that of the path as given."""

    dimension: int
    degree: int
    time_aug: bool
    lead_lag: bool
    basepoint: bool
    is_running: bool

    @property
    def channels(self) -> int:
        return self.dimension * (1 + self.lead_lag) + self.time_aug


class Block:
    """Each lane has a piece or, with `fixed` letters, all share one. A segment joins two points
    of the path, the base point being one, and lead-lag makes two steps of it.

    `pieces` has a row for each: its path, window, first segment, segments, and the path's segments.
    """

    def __init__(self, k: Builder, form: Form, dtype: str, fixed: int, end_time: Tensor) -> None:
        is_shared, depth = fixed > 0, max(form.degree - fixed, 1)
        self._k, self._form, self.dtype, self.is_shared = k, form, dtype, is_shared
        self.channels, self._copies = form.channels, 1 + form.lead_lag
        values = _BLOCK_VALUES * 64 // max(64, k.width * ITEMSIZE[dtype])
        # A tree keeps terms for each step too, whose number grows as the square of its depth.
        steps = min(_MOST_STEPS, values * (1 + is_shared) // self.channels, 2 * values // depth**2)
        self.segments = max(1, steps // self._copies)
        self.steps, self.count = self.segments * self._copies, 1 if is_shared else k.width
        self.pieces, self._end_time = k.scratch((self.count, 5), "int64"), end_time
        self.transposer = Transposer(k, values, dtype)
        self._is_plain = self.channels == form.dimension
        make: Any = k.scratch if is_shared else functools.partial(per_lane, k)
        self._steps: Tensor = make(self.steps * self.channels, dtype)
        self._moves = self._steps if self._is_plain else make(self.segments * form.dimension, dtype)
        self._slopes = self._steps

    @property
    def own(self) -> Expr:
        """The row of `pieces` for each lane."""
        return as_index(0) if self.is_shared else self._k.lane

    def time(self, segments: Scalar) -> Expr:
        """That which so many segments of each lane's path take, in float64."""
        share = convert(segments, "float64") / self.pieces[self.own, 4]
        elapsed: Expr = convert(self._end_time[()], "float64") * share
        return elapsed

    def add_slopes(self) -> None:
        self._slopes = per_lane(self._k, self.steps * self.channels, self.dtype)

    def reader(self, t: Expr) -> Callable[[Scalar], Expr]:
        """From a letter to that channel of step `t`."""

        @functools.cache
        def step(letter: Scalar) -> Any:
            if not (as_index(letter).varying and self.channels <= _FEW_CHANNELS):
                return self._steps[t * self.channels + letter]
            chosen = step(0)
            for c in range(1, self.channels):
                chosen = select(convert(letter, "int32") == c, step(c), chosen)
            return chosen

        return step

    def add_slope(self, t: Expr, letter: Scalar, add: Callable[[Any], Expr]) -> None:
        """`add(start)` gives the slope's share plus `start`, if that is not `None`."""
        slopes = self._slopes.at(t * self.channels)
        if not (as_index(letter).varying and self.channels <= _FEW_CHANNELS):
            slopes[letter] = add(slopes[letter])
            return
        share = add(None)
        for c in range(self.channels):
            before = slopes[c]
            slopes[c] = select(convert(letter, "int32") == c, before + share, before)

    def _spans(self, first: Expr, count: Expr, path: Tensor) -> Iterator[tuple[Expr, Tensor, Any]]:
        """Each piece's row, its path from the end of its segment `first` on, and its first segment
        of the block with how many values it has there."""
        form = self._form
        for row in (as_index(0),) if self.is_shared else self._k.range(self.count):
            segment, left = self.pieces[row, 2] + first, self.pieces[row, 3] - first
            ends = path.row(self.pieces[row, 0]).at((segment + 1 - form.basepoint) * form.dimension)
            yield row, ends, (segment, at_least(at_most(left, count), 0) * form.dimension)

    def read(self, path: Tensor, first: Expr, count: Expr) -> None:
        """Fills the block from `count` segments. Past the end of a piece its steps are zeros."""
        k, dimension = self._k, self._form.dimension
        k.barrier()
        for row, ends, (segment, filled) in self._spans(first, count, path):
            moves = self._moves if self.is_shared else self.transposer.rows.row(row)
            head: Scalar = 0
            if self._form.basepoint:
                head = select(segment == 0, at_most(filled, dimension), 0)
                for i in k.lanes(head):
                    moves[i] = ends[i]
            for i in k.lanes(head, filled):
                moves[i] = convert(ends[i], self.dtype) - convert(ends[i - dimension], self.dtype)
            for i in () if self.is_shared else k.lanes(filled, count * dimension):
                moves[i] = 0
        if not self.is_shared:
            self.transposer.to_lanes(count * dimension, self._moves.__setitem__)
        k.barrier()
        if not self._is_plain:
            self._transform(first, count)

    def _transform(self, first: Expr, count: Expr) -> None:
        k, form, dimension = self._k, self._form, self._form.dimension
        tick = convert(self.time(1 / self._copies), self.dtype)
        left = convert(at_most(self.pieces[self.own, 3] - first, count), "int32")
        for t in k.range(count):
            steps = [
                self._steps.at((t * self._copies + i) * self.channels) for i in range(self._copies)
            ]
            for c in (k.lanes if self.is_shared else k.range)(dimension):
                steps[-1][c] = move = self._moves[t * dimension + c]
                if form.lead_lag:
                    steps[0][dimension + c] = move
                    steps[0][c] = steps[1][dimension + c] = 0
            for step in steps if form.time_aug else ():
                step[self.channels - 1] = select(convert(t, "int32") < left, tick, 0)
        k.barrier()

    def clear_slopes(self, count: Expr) -> None:
        for i in self._k.range(count * self._copies * self.channels):
            self._slopes[i] = 0

    def write_slopes(self, out: Tensor, first: Expr, count: Expr) -> None:
        """Adds the slope of each segment to the entry of `out` for the point at its end."""
        k, dimension, slopes = self._k, self._form.dimension, self._slopes
        for t in () if self._is_plain else k.range(count):
            lead, lag = (slopes.at((t * self._copies + i) * self.channels) for i in (0, 1))
            for c in k.range(dimension):
                slopes[t * dimension + c] = (
                    lead[dimension + c] + lag[c] if self._form.lead_lag else lead[c]
                )
        capacity = self.transposer.capacity
        for start in k.range(0, count * dimension, capacity):
            stop = at_most(start + capacity, count * dimension)
            self.transposer.to_rows(slopes.at(start), stop - start, is_summed=self.is_shared)
            for row, ends, (_, filled) in self._spans(first, count, out):
                for i in k.lanes(start, at_most(stop, filled)):
                    ends[i] = ends[i] + self.transposer.rows[row, i - start]
