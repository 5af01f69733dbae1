"""Arithmetic on pairs of float64 whose sum is the value, for results that need more bits."""

from __future__ import annotations

import math
from fractions import Fraction

from tensorkit.functional import coefficients
from tensorkit.functional.basic import fma, mul_add, two_sum
from tensorkit.functional.exponential import Reduced
from tensorkit.functional.expression import Expr, constant

__all__ = ["Pair", "exp_pair", "ordered_sum"]

type Pair = tuple[Expr, Expr]

# Taylor's series of e^r to about 95 bits. The later terms are too small to need a pair.
_TERMS, _PAIRED_TERMS = 20, 10


def ordered_sum(larger: Expr, smaller: Expr) -> Pair:
    """`two_sum`, when the first is zero or has the larger magnitude."""
    total = larger + smaller
    return total, (larger - total) + smaller


def _times(pair: Pair, factor: Expr) -> Pair:
    product = pair[0] * factor
    return product, mul_add(pair[1], factor, fma(pair[0], factor, -product))


def exp_pair(x: Expr) -> tuple[Expr, Pair]:
    """2^n and p, where e^x is 2^n + p, for an `x` at which 2^n is a normal float."""
    reduced, (high, low) = Reduced.of(x), coefficients.LN2[x.dtype]
    step = reduced.n * -low
    r, r_tail = two_sum(mul_add(reduced.n, -high, x), step)
    r_tail = r_tail + fma(reduced.n, -low, -step)
    series = constant(0, x.dtype), constant(0, x.dtype)
    for power in range(_TERMS, 0, -1):
        exact = Fraction(1, math.factorial(power))
        if power > _PAIRED_TERMS:
            series = mul_add(series[0], r, float(exact)), series[1]
            continue
        product, error = _times(series, r)
        total, rounding = ordered_sum(constant(float(exact), x.dtype), product)
        series = total, rounding + (error + float(exact - Fraction(float(exact))))
    p, p_tail = _times(series, r)
    power_of_two = reduced.power()
    return power_of_two, (p * power_of_two, mul_add(r_tail, p + 1, p_tail) * power_of_two)
