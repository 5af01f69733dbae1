"""Python's operators for tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkit.core.upward import upward

__all__ = ["Arithmetic", "method"]


def method(name: str) -> Callable[..., Any]:
    """A method that passes its object and its arguments to the operator of this name."""

    def call(*operands: Any) -> Any:
        return upward()[name](*operands)

    return call


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def reflected(self: Any, other: Any) -> Any:
        return upward()[name](other, self)

    return method(name), reflected


def _equality(name: str) -> Callable[..., Any]:
    def compare(self: Any, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return upward()[name](self, other)

    return compare


class Arithmetic:
    """Gives a tensor Python's operators, with NumPy's meanings: comparisons give bool."""

    __slots__ = ()

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __invert__ = method("invert")
    __neg__ = method("neg")
    __pos__ = method("copy")
    __abs__ = method("abs")
    __lt__ = method("less")
    __le__ = method("less_equal")
    __gt__ = method("greater")
    __ge__ = method("greater_equal")
    __eq__ = _equality("equal")
    __ne__ = _equality("not_equal")
