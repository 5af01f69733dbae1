"""Arithmetic on pairs of floats whose sum is the value, for results that need more bits."""

from __future__ import annotations

from tensorkit.functional.basic import fma
from tensorkit.functional.expression import Expr, Scalar

__all__ = ["Pair", "fma_pair", "ordered_sum", "two_sum"]

type Pair = tuple[Expr, Expr]


def two_sum(a: Expr, b: Expr) -> Pair:
    """The rounded sum and its exact error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def ordered_sum(larger: Expr, smaller: Expr) -> Pair:
    """`two_sum`, when the first is zero or has the larger magnitude."""
    total = larger + smaller
    return total, (larger - total) + smaller


def fma_pair(a: Expr, b: Expr, c: Scalar) -> Pair:
    """a*b + c, for a product that is at most half of c."""
    total = fma(a, b, c)
    return total, fma(a, b, c - total)
