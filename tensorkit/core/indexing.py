"""The arguments of slicing and reshaping, checked alike for views and for traced tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from tensorkit.core.arguments import integer
from tensorkit.core.errors import BoundsError
from tensorkit.core.shape import MAX_RANK, Shape

__all__ = ["basic_index", "resolve_shape"]


def basic_index(index: Any, rank: int) -> tuple[Any, ...]:
    """`index` as a tuple of ints, slices, `None` and exactly one `...`: what a view can do."""
    entries: list[Any] = []
    for entry in index if isinstance(index, tuple) else (index,):
        if entry is None or entry is Ellipsis or isinstance(entry, slice):
            rank += entry is None
            entries.append(entry)
        elif (
            isinstance(entry, bool)
            or getattr(entry, "ndim", 0) > 0
            or not hasattr(entry, "__index__")
        ):
            raise BoundsError(
                f"index: a {type(entry).__name__} cannot select a view; use integers, slices, "
                "None and ..., or tk.take for a copy"
            )
        else:
            rank -= 1
            entries.append(operator.index(entry))
    if rank > MAX_RANK:
        raise ValueError(f"index: the result has rank {rank}, above the largest rank, {MAX_RANK}")
    return tuple(entries) if Ellipsis in entries else (*entries, Ellipsis)


def resolve_shape(arguments: Sequence[Any], old: Sequence[int]) -> tuple[int, ...]:
    """The shape that `reshape(*arguments)` asks for, with its -1 filled in."""
    if len(arguments) == 1 and isinstance(arguments[0], Iterable):
        arguments = tuple(arguments[0])
    asked = tuple(integer(extent, "reshape", "an extent", minimum=-1) for extent in arguments)
    size, known = math.prod(old), math.prod(extent for extent in asked if extent != -1)
    shape = asked
    if asked.count(-1) == 1 and known:
        shape = tuple(size // known if extent == -1 else extent for extent in asked)
    if -1 in shape or math.prod(shape) != size:
        raise ValueError(
            f"reshape: cannot turn {tuple(old)} into {asked}; "
            "the sizes must match, with at most one extent of -1"
        )
    return tuple(Shape(shape))
