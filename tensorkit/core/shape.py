"""`Shape`, and the checks of axes and broadcasting that shape rules share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, SupportsIndex

from tensorkit.core.arguments import integer
from tensorkit.core.errors import BoundsError, RangeError

__all__ = [
    "MAX_RANK",
    "Shape",
    "ShapeLike",
    "broadcast_shapes",
    "normalize_axes",
    "normalize_axis",
]

MAX_RANK = 8
_SIZE_LIMIT = 2**63

type ShapeLike = SupportsIndex | Iterable[SupportsIndex]


class Shape(tuple[int, ...]):
    """Up to `MAX_RANK` extents. Immutable, hashable, and equal to the tuple of them.

    >>> shape = Shape(2, 3)
    >>> shape == (2, 3), shape.rank, shape.size, shape.back
    (True, 2, 6, 3)
    """

    __slots__ = ()
    MAX_RANK = MAX_RANK

    def __new__(cls, *extents: Any) -> Shape:
        if len(extents) == 1 and isinstance(extents[0], Iterable) and _has_axes(extents[0]):
            extents = tuple(islice(extents[0], MAX_RANK + 1))
        if len(extents) > MAX_RANK:
            raise ValueError(f"Shape: got more than {MAX_RANK} extents, the largest rank")
        values = [integer(extent, "Shape", "an extent", minimum=0) for extent in extents]
        if max([math.prod(values), *values]) >= _SIZE_LIMIT:
            raise RangeError(f"Shape: {tuple(values)} is too large; the size must be below 2**63")
        return super().__new__(cls, values)

    @classmethod
    def filled(cls, rank: int, value: int) -> Shape:
        """The shape of `rank` extents that all equal `value`."""
        return cls(value for _ in range(integer(rank, "Shape.filled", "the rank", minimum=0)))

    @property
    def rank(self) -> int:
        return len(self)

    @property
    def size(self) -> int:
        """The number of elements: 1 at rank 0."""
        return math.prod(self)

    @property
    def back(self) -> int:
        """The last extent."""
        if not self:
            raise BoundsError("Shape.back: a shape of rank 0 has no last extent")
        return self[-1]

    def dim_or_zero(self, i: int) -> int:
        """Extent `i`, or 0 if the shape has no such axis."""
        return self[i] if 0 <= i < len(self) else 0

    def append(self, other: ShapeLike) -> Shape:
        """A new shape: these extents, then those of `other`."""
        return Shape(*self, *Shape(other))

    def __repr__(self) -> str:
        return f"Shape({', '.join(map(str, self))})"

    def __str__(self) -> str:
        return str(tuple(self))


def _has_axes(value: object) -> bool:
    """False for a rank-0 array, which claims to be iterable but stands for one integer."""
    return getattr(value, "ndim", 1) != 0


def broadcast_shapes(operation: str, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """The shape that all of `shapes` broadcast to, by NumPy's rule."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                listed = " with ".join(str(tuple(each)) for each in shapes)
                raise ValueError(
                    f"{operation}: cannot broadcast {listed}; "
                    "counted from the last axis, extents must be equal or 1"
                )
    return tuple(result)


def normalize_axis(operation: str, axis: Any, rank: int) -> int:
    """`axis` counted from the front."""
    index = integer(axis, operation, "axis")
    if not -rank <= index < rank:
        raise BoundsError(f"{operation}: axis {index} is out of range for rank {rank}")
    return index % rank


def normalize_axes(operation: str, axes: Any, rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given; `None` means all."""
    if axes is None:
        return tuple(range(rank))
    listed = axes if isinstance(axes, Iterable) and _has_axes(axes) else (axes,)
    result = tuple(normalize_axis(operation, axis, rank) for axis in listed)
    if len(set(result)) < len(result):
        raise ValueError(f"{operation}: the axes {tuple(listed)} name one axis twice")
    return result
