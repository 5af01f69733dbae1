"""Rounding sizes up to the alignment that every `Buffer` has."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

from tensorkit.core.arguments import integer
from tensorkit.core.dtypes import ITEMSIZE, DTypeLike, dtype_name
from tensorkit.core.shape import Shape
from tensorkit.core.spec import TensorSpec

__all__ = [
    "ALIGN_BYTES",
    "ALIGN_ELEMENTS",
    "align_up",
    "get_aligned_bytes",
    "get_aligned_size",
    "is_aligned",
]

ALIGN_BYTES = 64
ALIGN_ELEMENTS = ALIGN_BYTES // ITEMSIZE["float32"]


def align_up(value: int, alignment: int = ALIGN_BYTES) -> int:
    """The least multiple of `alignment` that is not below `value`.

    >>> align_up(65, 64), align_up(10, 6)
    (128, 12)
    """
    value = integer(value, "align_up", "the value", minimum=0)
    alignment = integer(alignment, "align_up", "the alignment", minimum=1)
    return value + -value % alignment


def is_aligned(target: Any, alignment: int = ALIGN_BYTES) -> bool:
    """Whether an address, or the first element of an array, view or buffer, is aligned."""
    if isinstance(target, int) or (hasattr(target, "__index__") and not hasattr(target, "__len__")):
        address = integer(target, "is_aligned", "the address", minimum=0)
    elif hasattr(target, "ptr"):
        address = target.ptr
    else:
        # By name, because the module that reads arrays allocates with this one's constants.
        arrays = importlib.import_module("tensorkit.core.arrays")
        address = arrays.shared_array(target, "is_aligned").ctypes.data
    return address % integer(alignment, "is_aligned", "the alignment", minimum=1) == 0


def get_aligned_size(size: Any) -> int:
    """An element count rounded up to `ALIGN_ELEMENTS`.

    Takes a count, a spec, a shape, or nested lists of them, whose members are rounded one by one.

    >>> get_aligned_size([TensorSpec((3,)), TensorSpec((4, 5))])
    48
    """
    members = _members(size, "get_aligned_size")
    return sum(align_up(count, ALIGN_ELEMENTS) for count, _ in members)


def get_aligned_bytes(size: Any, dtype: DTypeLike = None) -> int:
    """A size in bytes rounded up to `ALIGN_BYTES`.

    Takes what `get_aligned_size` takes. A bare count is of bytes, or of elements if `dtype` is
    given. `dtype` overrides that of a spec, and a shape needs it.

    >>> get_aligned_bytes(65), get_aligned_bytes(9, "float64"), get_aligned_bytes([(3,)], "int32")
    (128, 128, 64)
    """
    name = None if dtype is None else dtype_name(dtype, "get_aligned_bytes")
    total = 0
    for count, own in _members(size, "get_aligned_bytes"):
        member_dtype = name or own
        if member_dtype is None:
            raise ValueError("get_aligned_bytes: a shape has no size in bytes without a dtype")
        total += align_up(count * ITEMSIZE[member_dtype])
    return total


def _members(size: Any, operation: str) -> Iterator[tuple[int, str | None]]:
    """The element count and the dtype, if it has one, of each thing to be aligned."""
    if isinstance(size, TensorSpec):
        yield size.size, size.dtype_name
    elif isinstance(size, Shape) or (
        isinstance(size, tuple) and size and all(hasattr(each, "__index__") for each in size)
    ):
        yield Shape(size).size, None
    elif isinstance(size, (list, tuple, dict)):
        for member in size.values() if isinstance(size, dict) else size:
            yield from _members(member, operation)
    else:
        yield integer(size, operation, "the size", minimum=0), "uint8"
