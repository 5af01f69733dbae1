"""The matrix product."""

from __future__ import annotations

from tensorkit.core.dtypes import promote
from tensorkit.graph.function import function
from tensorkit.graph.primitives import convert, dot, multiply
from tensorkit.graph.trace import Value

__all__ = ["matmul"]


@function
def matmul(a: Value, b: Value) -> Value:
    """The matrix product, as NumPy's: leading axes broadcast, and a vector stands for a row on the
    left and a column on the right.

    >>> import numpy as np
    >>> matmul(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([1.0, 1.0]))
    array([3., 7.])
    """
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        rule = "the inner sizes must match" if a.ndim and b.ndim else "each needs at least one axis"
        raise ValueError(f"matmul: cannot multiply {a.shape} by {b.shape}; {rule}")
    common = promote([a.dtype.name, b.dtype.name])
    dtype = "int64" if common == "bool" else common
    if b.ndim == 1:
        result = dot(a, b, -1, dtype, keepdims=False)
    elif a.ndim == 1:
        result = dot(a[:, None], b, -2, dtype, keepdims=False)
    else:
        result = multiply(a, b, dtype)
    return convert(result, common)
