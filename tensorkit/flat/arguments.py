"""How the entry points read their arguments, and the statuses that they give."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkit import checked
from tensorkit.core.arrays import Array, shared_array
from tensorkit.core.views import TensorView, unwrap
from tensorkit.graph.entry import touch

__all__ = ["BAD_ARGUMENT", "BAD_SIZE", "SIZE_MAX", "as_number", "memory_of", "success"]

BAD_SIZE, BAD_ARGUMENT = checked.SizeError.status, checked.ArgumentError.status
SIZE_MAX = 2**64 - 1
_OWN_KINDS = np.ndarray, TensorView


def memory_of(tensor: Any, dtype: np.dtype[Any]) -> tuple[Array | None, int]:
    """The array, if it can stand for a pointer to `dtype`, and how many elements it holds.

    What is not an array is missing memory, which counts as large as a size can be.
    """
    if type(tensor) is TensorView:
        tensor = unwrap(tensor)
    elif type(tensor) is not np.ndarray:
        try:
            tensor = shared_array(tensor, "flat")
        except Exception:
            return None, SIZE_MAX
    flags = tensor.flags
    is_usable = flags.c_contiguous and flags.aligned and tensor.dtype == dtype
    return tensor if is_usable else None, tensor.size


def as_number(value: Any) -> float:
    """As `float`, which would also parse text."""
    if type(value) is not float and isinstance(value, str | bytes | np.complexfloating):
        raise TypeError(f"expected a real number, not {value!r}")
    return float(value)


def success(output: Any) -> int:
    """The status of success, after telling the output's library that its memory has changed."""
    if type(output) not in _OWN_KINDS:
        touch(output)
    return 0
