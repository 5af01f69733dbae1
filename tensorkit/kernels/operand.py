"""`Operand`: a tensor as a schedule sees it, with its layout known but not yet its address."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tensorkit.core.dtypes import ITEMSIZE, DTypeLike, dtype_name
from tensorkit.core.errors import BoundsError
from tensorkit.core.indexing import basic_index
from tensorkit.core.shape import Shape, ShapeLike, broadcast_shapes, normalize_axes

__all__ = ["Operand", "Storage", "merge_axes", "row_major"]


@dataclass(eq=False)
class Storage:
    """The memory of argument number `argument` of a call, or else `nbytes` of its workspace.

    `is_cold` marks an output that nothing reads and that is not freshly allocated: it is not
    likely to be in the caches. `is_number` marks a number that a GPU gets by value.
    """

    argument: int | None = None
    nbytes: int = 0
    is_writable: bool = True
    is_cold: bool = False
    is_number: bool = False


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of C order, in elements."""
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent or 1
    return tuple(reversed(strides))


@dataclass(eq=False, slots=True)
class Operand:
    """A strided window on a `Storage`, in elements. Every method gives another window on it.

    Without storage, each element is its own offset, which gives a kernel positions to work with.
    """

    storage: Storage | None
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def temporary(cls, shape: ShapeLike, dtype: DTypeLike) -> Self:
        """C-ordered workspace that lasts from the first kernel that is given it to the last."""
        extents, name = Shape(shape), dtype_name(dtype, "Operand.temporary")
        storage = Storage(nbytes=extents.size * ITEMSIZE[name])
        return cls(storage, name, tuple(extents), row_major(extents))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZE[self.dtype]

    def is_same(self, other: Operand) -> bool:
        layouts = ((x.storage, x.shape, x.strides, x.offset) for x in (self, other))
        return next(layouts) == next(layouts)

    def with_layout(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Operand:
        return Operand(self.storage, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def permute(self, axes: Sequence[int]) -> Operand:
        """The axes listed, in that order. Any other is held at index 0."""
        axes = normalize_axes("permute", tuple(axes), self.ndim)
        return self.with_layout([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def swapped(self) -> Operand:
        """With its last two axes swapped."""
        return self.permute([*range(self.ndim - 2), -1, -2])

    def broadcast_to(self, shape: tuple[int, ...]) -> Operand:
        if shape == self.shape:
            return self
        if broadcast_shapes("broadcast_to", [self.shape, shape]) != shape:
            raise ValueError(f"broadcast_to: cannot broadcast {self.shape} to {shape}")
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.with_layout(shape, [0] * (len(shape) - self.ndim) + own)

    def reshaped(self, shape: tuple[int, ...]) -> Operand | None:
        """The same elements in C order under `shape`, or `None` if strides cannot say that."""
        if self.size <= 1:
            return self.with_layout(shape, row_major(shape))
        (merged,) = merge_axes([self], [range(self.ndim)])
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides, left, step = [], 1, 1
        for extent in reversed(shape):
            if left == 1 and extent > 1:
                left, step = runs.pop()
            if left % extent:
                return None
            strides.append(step)
            left, step = left // extent, step * extent
        return self.with_layout(shape, strides[::-1])

    def __getitem__(self, index: Any) -> Operand:
        entries = list(basic_index(index, self.ndim))
        spare = self.ndim - sum(entry is not None and entry is not Ellipsis for entry in entries)
        if spare < 0 or entries.count(Ellipsis) > 1:
            raise BoundsError(f"index: {index!r} has too many entries for shape {self.shape}")
        place = entries.index(Ellipsis)
        entries[place : place + 1] = [slice(None)] * spare
        axes = zip(self.shape, self.strides, strict=True)
        shape, strides, shift = [], [], 0
        for entry in entries:
            extent, stride = (1, 1) if entry is None else next(axes)
            if isinstance(entry, int):
                if not -extent <= entry < extent:
                    raise BoundsError(f"index: {entry} is out of range for an extent of {extent}")
                shift += entry % extent * stride
                continue
            chosen = range(extent)[entry or slice(None)]
            shape.append(len(chosen))
            strides.append(stride * chosen.step if len(chosen) > 1 else stride)
            shift += chosen.start * stride if chosen else 0
        return self.with_layout(shape, strides, shift)


def merge_axes(operands: Sequence[Operand], groups: Sequence[Sequence[int]]) -> list[Operand]:
    """Reorders the axes as `groups` lists them, with each group in as few axes as it can be.

    Neighbours merge where every operand steps evenly across them, and axes of extent 1 go. A group
    keeps at least one axis. The operands agree in the extents of every group that has several axes.
    """
    shapes: list[list[int]] = [[] for _ in operands]
    strides: list[list[int]] = [[] for _ in operands]
    for group in groups:
        axes = [axis for axis in group if any(each.shape[axis] != 1 for each in operands)]
        for position, axis in enumerate(axes):
            merges = position > 0 and all(
                steps[-1] == each.strides[axis] * each.shape[axis]
                for each, steps in zip(operands, strides, strict=True)
            )
            for each, shape, steps in zip(operands, shapes, strides, strict=True):
                if merges:
                    shape[-1] *= each.shape[axis]
                    steps[-1] = each.strides[axis]
                else:
                    shape.append(each.shape[axis])
                    steps.append(each.strides[axis])
        if not axes:
            for each, shape, steps in zip(operands, shapes, strides, strict=True):
                shape.append(1)
                # Any stride would do. This one picks the kernel that longer inputs use.
                steps.append(int(any(each.strides[axis] for axis in group)))
    return list(map(Operand.with_layout, operands, shapes, strides))
