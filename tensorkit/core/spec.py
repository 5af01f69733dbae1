"""`TensorSpec`: a tensor described before it is stored."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorkit.core.dtypes import FLOATS, ITEMSIZE, DTypeLike, dtype_name, numpy_dtype
from tensorkit.core.shape import Shape, ShapeLike

if TYPE_CHECKING:
    import numpy as np

__all__ = ["TensorSpec"]


@dataclass(frozen=True, init=False, repr=False)
class TensorSpec:
    """A shape and a dtype, with no storage.

    >>> TensorSpec((2, 3), "float64").nbytes
    48
    """

    shape: Shape
    dtype_name: str

    def __init__(self, shape: ShapeLike, dtype: DTypeLike = "float32") -> None:
        object.__setattr__(self, "shape", Shape(shape))
        object.__setattr__(self, "dtype_name", dtype_name(dtype, "TensorSpec"))

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.dtype_name)

    @property
    def is_float(self) -> bool:
        """Unlike NumPy's `kind`, this knows bfloat16."""
        return self.dtype_name in FLOATS

    @property
    def ndim(self) -> int:
        return self.shape.rank

    @property
    def size(self) -> int:
        return self.shape.size

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZE[self.dtype_name]

    def __repr__(self) -> str:
        return f"TensorSpec({tuple(self.shape)}, {self.dtype_name!r})"
