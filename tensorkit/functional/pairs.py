"""Arithmetic on pairs of floats whose sum is the value, for results that need more bits."""

from __future__ import annotations

import math
from fractions import Fraction

from tensorkit.functional import coefficients
from tensorkit.functional.basic import fma, mul_add, polynomial, two_sum
from tensorkit.functional.exponential import Reduced
from tensorkit.functional.expression import Expr, Scalar, constant

__all__ = ["Pair", "exp_pair", "fma_pair", "ordered_sum"]

type Pair = tuple[Expr, Expr]


def ordered_sum(larger: Expr, smaller: Expr) -> Pair:
    """`two_sum`, when the first is zero or has the larger magnitude."""
    total = larger + smaller
    return total, (larger - total) + smaller


def fma_pair(a: Expr, b: Expr, c: Scalar) -> Pair:
    """a*b + c, for a product that is at most half of c."""
    total = fma(a, b, c)
    return total, fma(a, b, c - total)


def exp_pair(x: Expr, terms: int, paired_terms: int) -> tuple[Expr, Pair]:
    """2^n and p, where e^x is 2^n + p, for a float64 `x` at which 2^n is a normal float.

    Of the `terms` of Taylor's series, all but the first `paired_terms` are summed in one float.
    """
    reduced, (high, low) = Reduced.of(x), coefficients.LN2[x.dtype]
    step = reduced.n * -low
    r, r_tail = two_sum(mul_add(reduced.n, -high, x), step)
    r_tail = r_tail + fma(reduced.n, -low, -step)
    exact = [Fraction(1, math.factorial(power)) for power in range(1, terms + 1)]
    head = polynomial(r, {x.dtype: list(map(float, exact[paired_terms:]))})
    tail = constant(0, x.dtype)
    for term in reversed(exact[:paired_terms]):
        head, error = fma_pair(head, r, float(term))
        tail = mul_add(tail, r, error + float(term - Fraction(float(term))))
    p, power_of_two = head * r, reduced.power()
    p_tail = mul_add(r_tail, p + 1, mul_add(tail, r, fma(head, r, -p)))
    return power_of_two, (p * power_of_two, p_tail * power_of_two)
