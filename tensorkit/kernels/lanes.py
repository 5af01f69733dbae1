"""For kernels in which each lane has a job of its own, whose data lies in a row of memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tensorkit.core.alignment import align_up
from tensorkit.functional.expression import Expr, Scalar
from tensorkit.kernels.language import Builder, Tensor

__all__ = ["Transposer", "per_lane"]


def per_lane(k: Builder, shape: int | tuple[int, ...], dtype: str) -> Tensor:
    """Scratch of which each lane has its own. A vector has room for whole squares of lanes."""
    extents = (align_up(shape, k.width),) if isinstance(shape, int) else shape
    tile = k.scratch((*extents, k.width), dtype)
    return replace(tile, shape=tile.shape[:-1], strides=tile.strides[:-1], offset=k.lane)


class Transposer:
    """Moves up to `capacity` values for each lane between its own vector and a row of `rows`."""

    def __init__(self, k: Builder, capacity: int, dtype: str) -> None:
        self._k, self.capacity = k, align_up(capacity, k.width)
        # Spare columns keep the rows in different sets of a cache, or banks of shared memory.
        self.rows = k.scratch((k.width, self.capacity + (1 if k.target.is_gpu else k.width)), dtype)

    def to_lanes(self, count: Scalar, take: Callable[[Expr, Expr], None]) -> None:
        k = self._k
        k.barrier()
        if k.target.is_gpu:
            for place in k.range(count):
                take(place, self.rows[k.lane, place])
        else:
            for start in k.range(0, count, k.width):
                square = k.transpose_lanes([self.rows[r, start + k.lane] for r in range(k.width)])
                for i, values in enumerate(square):
                    take(start + i, values)
        k.barrier()

    def to_rows(self, own: Tensor, count: Scalar, *, is_summed: bool = False) -> None:
        """If it `is_summed`, the first row gets the sum of all."""
        k = self._k
        k.barrier()
        if k.target.is_gpu:
            for place in k.range(count):
                if is_summed:
                    self.rows[0, place] = k.reduce_lanes(Expr.__add__, own[place])
                else:
                    self.rows[k.lane, place] = own[place]
        else:
            for start in k.range(0, count, k.width):
                square = k.transpose_lanes([own[start + i] for i in range(k.width)])
                while is_summed and len(square) > 1:
                    square = [x + y for x, y in zip(square[::2], square[1::2], strict=True)]
                for r, values in enumerate(square):
                    self.rows[r, start + k.lane] = values
        k.barrier()
