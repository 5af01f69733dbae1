"""The eight dtypes, known by name, and how they promote. NumPy loads only when it is needed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensorkit.core.errors import DTypeError, RangeError

if TYPE_CHECKING:
    import numpy as np

__all__ = [
    "DTYPES",
    "FLOATS",
    "HALVES",
    "INTEGER_RANGE",
    "ITEMSIZE",
    "DTypeLike",
    "computing_dtype",
    "dtype_name",
    "fits",
    "float_dtype",
    "kind_rank",
    "number_dtype",
    "numpy_dtype",
    "promote",
    "to_int",
    "to_type",
]

type DTypeLike = Any

ITEMSIZE = {
    "float32": 4,
    "float64": 8,
    "int32": 4,
    "int64": 8,
    "uint8": 1,
    "bool": 1,
    "bfloat16": 2,
    "float16": 2,
}
DTYPES = tuple(ITEMSIZE)
HALVES = ("bfloat16", "float16")
FLOATS = ("float32", "float64", *HALVES)
INTEGER_RANGE = {
    "bool": range(2),
    "uint8": range(2**8),
    "int32": range(-(2**31), 2**31),
    "int64": range(-(2**63), 2**63),
}


def dtype_name(dtype: DTypeLike, operation: str = "dtype") -> str:
    """The name of a dtype given as a string or as NumPy's; raises unless tensorkit has it."""
    if isinstance(dtype, str) and dtype in ITEMSIZE:
        return dtype
    try:
        name = _numpy_name(dtype) if dtype is not None else "None"
    except TypeError:
        name = repr(dtype)
    if name not in ITEMSIZE:
        raise DTypeError(
            f"{operation}: dtype {name} is not supported; use one of {', '.join(DTYPES)}"
        )
    return name


@functools.lru_cache(maxsize=64)
def _numpy_name(dtype: DTypeLike) -> str:
    import numpy as np

    return str(np.dtype(dtype).name)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy's dtype of this name."""
    import numpy as np

    if name == "bfloat16":
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(name)


def computing_dtype(name: str) -> str:
    """The dtype in which arithmetic on `name` runs: float32 for the 16-bit floats."""
    return "float32" if name in HALVES else name


def float_dtype(name: str) -> str:
    """The dtype that a float function of `name` gives."""
    if name in FLOATS:
        return name
    return "float32" if ITEMSIZE[name] == 1 else "float64"


def number_dtype(number: float) -> str:
    """The dtype of a Python number that stands alone."""
    if isinstance(number, bool):
        return "bool"
    return "int64" if isinstance(number, int) else "float64"


def kind_rank(name: str) -> int:
    """0 for bool, 1 for integers, 2 for floats."""
    return 2 if name in FLOATS else int(name != "bool")


def fits(number: float, name: str) -> bool:
    """Whether `name` holds a Python number without wrapping or dropping a fraction."""
    if name in FLOATS:
        return not isinstance(number, int) or number.bit_length() < 1024
    return number % 1 == 0 and int(number) in INTEGER_RANGE[name]


def promote(strong: Iterable[str], weak: Iterable[str] = ()) -> str:
    """NumPy 2's common dtype. `weak` are those of Python numbers, which count only by kind.

    >>> promote(["float32"], weak=["float64"]), promote(["float32", "int32"])
    ('float32', 'float64')
    """
    result = functools.reduce(_promote_pair, strong, "bool")
    for name in weak:
        if kind_rank(name) > kind_rank(result):
            result = name
    return result


def _promote_pair(first: str, second: str) -> str:
    if first == second:
        return first
    low, high = sorted((first, second), key=lambda name: (kind_rank(name), ITEMSIZE[name]))
    if high in FLOATS and low in ("int32", "int64"):
        return "float64"
    return "float32" if low in HALVES and high in HALVES else high


def to_int(value: float) -> int:
    """`value` as an int32, with any fraction dropped; raises if it does not fit."""
    whole = operator.index(value) if hasattr(value, "__index__") else value
    if not -(2**31) - 1 < whole < 2**31:
        raise RangeError(f"to_int: {value} does not fit int32, which holds -2**31 to 2**31 - 1")
    return int(whole)


def to_type(value: float) -> np.float32:
    """`value` rounded to float32."""
    import numpy as np

    return np.float32(value)
