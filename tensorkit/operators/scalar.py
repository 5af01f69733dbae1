"""The scalar ops of `functional`, as operators on tensors."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from tensorkit.core.dtypes import DTypeLike, computing_dtype, dtype_name
from tensorkit.functional.expression import Expr, convert
from tensorkit.functional.table import FORMULAS
from tensorkit.graph import primitives
from tensorkit.graph.function import Function
from tensorkit.graph.node import Constant
from tensorkit.graph.operator import ScalarOp
from tensorkit.graph.trace import Value

__all__ = ["SCALAR_OPS", "cast"]

SCALAR_OPS = {name: ScalarOp(formula) for name, formula in FORMULAS.items()}


def _negative_power(index: tuple[int, ...], exponent: Any) -> ValueError:
    return ValueError(f"pow: an integer cannot take the negative power {exponent}; use a float")


def _as_literal(exponent: Value) -> Value:
    """A small constant exponent is compiled in, which leaves out the code for all others."""
    node = exponent.node
    if isinstance(node, Constant) and node.number in (-1, 0.5, 1, 2, 3, 4):
        return Value(Constant((), (), node.dtype, node.number, is_literal=True), exponent.number)
    return exponent


def _pow(*operands: Value) -> Value:
    result = primitives.apply(
        SCALAR_OPS["pow"].formula, *operands[:1], *map(_as_literal, operands[1:])
    )
    exponent = operands[1]
    if result.dtype.kind in "iu":
        if exponent.number is None and exponent.dtype.kind == "i":
            primitives.refuse_where(exponent < 0, exponent, _negative_power)
        elif exponent.number is not None and exponent.number < 0:
            raise _negative_power((), exponent.number)
    return result


SCALAR_OPS["pow"] = ScalarOp(SCALAR_OPS["pow"].formula, _pow)


class _Cast(Function):
    def _call(
        self, given: tuple[Any, ...], out: Any, given_options: dict[str, Any], key: Hashable = None
    ) -> Any:
        if not (given and type(given[0]) is Expr):
            return super()._call(given, out, given_options, key)
        (x,), options = self._bind(given, given_options)
        dtype = dtype_name(options.get("dtype"), "cast")
        return convert(convert(x, dtype), computing_dtype(dtype))


@functools.partial(_Cast, "cast")
def cast(x: Value, dtype: DTypeLike = None) -> Value:
    """A copy of `x` in `dtype`. It also converts a scalar in a formula or a kernel.

    Floats round to nearest. Integers wrap. A float becomes an integer towards zero, saturating at
    the ends of its range, and NaN becomes 0. Anything but zero is true.

    >>> import numpy as np
    >>> cast(np.array([-1.7, 2.9, 1e10]), "int32")
    array([        -1,          2, 2147483647], dtype=int32)
    """
    return primitives.convert(x, dtype_name(dtype, "cast"))
