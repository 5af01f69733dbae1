"""The helpers that see a tensor as a vector or a matrix, for views and traced values alike."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Self

from tensorkit.core.arguments import integer
from tensorkit.core.errors import BoundsError

__all__ = ["Reshaping"]


class Reshaping:
    """Written with the `shape`, `reshape` and indexing of the class that inherits them."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def reshape(self, *shape: Any) -> Self:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Self:
        raise NotImplementedError

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: a tensor of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def as_vector(self) -> Self:
        """All elements along one axis."""
        return self.reshape(math.prod(self.shape))

    def as_matrix(self, batch: int | None = None) -> Self:
        """The first axis by all the others; with `batch`, that matrix of the last two axes."""
        shape = self._shape_of_rank("as_matrix", 1 if batch is None else 2)
        if batch is None:
            return self.reshape(shape[0], math.prod(shape[1:]))
        rest, index = _batch_index("as_matrix", batch, math.prod(shape[:-2])), []
        for extent in reversed(shape[:-2]):
            index.append(rest % extent)
            rest //= extent
        return self[tuple(reversed(index))]

    def as_flat_matrix(self, batch: int | None = None) -> Self:
        """All the leading axes by the last; with `batch`, of that entry of the first axis."""
        shape = self._shape_of_rank("as_flat_matrix", 1 if batch is None else 2)
        part = self if batch is None else self[_batch_index("as_flat_matrix", batch, shape[0])]
        return part.reshape(math.prod(part.shape[:-1]), shape[-1])

    def as_tensor(self, batch: int | None = None) -> Self:
        """The tensor itself; with `batch`, that entry of the first axis."""
        if batch is None:
            return self
        return self[_batch_index("as_tensor", batch, self._shape_of_rank("as_tensor", 1)[0])]

    def _shape_of_rank(self, operation: str, rank: int) -> tuple[int, ...]:
        if len(shape := self.shape) < rank:
            raise ValueError(f"{operation}: needs rank {rank} or more, not {tuple(shape)}")
        return shape


def _batch_index(operation: str, batch: int, count: int) -> int:
    index = integer(batch, operation, "the batch index")
    if not -count <= index < count:
        raise BoundsError(f"{operation}: batch index {index} is out of range for {count} batches")
    return index % count
