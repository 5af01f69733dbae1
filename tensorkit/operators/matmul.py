"""The matrix product."""

from __future__ import annotations

from tensorkit.core.dtypes import promote
from tensorkit.graph.function import function
from tensorkit.graph.node import NARROW_SUM, SUM
from tensorkit.graph.primitives import convert, dot, multiply
from tensorkit.graph.trace import Value

__all__ = ["matmul"]

_MANY_RESULTS = 32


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
    # With few results, each accumulator would take many more terms than a product's does.
    matrix = a if b.ndim == 1 else b
    is_wide = matrix.ndim > 1 and min(matrix.shape[-2:]) >= _MANY_RESULTS
    reducer = NARROW_SUM if dtype == "float32" and is_wide else SUM
    if b.ndim == 1:
        result = dot(a, b, -1, dtype, False, reducer)
    elif a.ndim == 1:
        result = dot(a[:, None], b, -2, dtype, False, reducer)
    else:
        result = multiply(a, b, dtype)
    return convert(result, common)
