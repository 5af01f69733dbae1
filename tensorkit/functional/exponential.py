"""exp, and the functions that share its range reduction: expm1, tanh, sigmoid and silu.

Each writes x = n ln 2 + r with |r| <= ln 2 / 2, approximates on r, and puts n in the exponent.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from tensorkit.functional import coefficients
from tensorkit.functional.basic import (
    at_least,
    at_most,
    bits,
    float_format,
    fma,
    mul_add,
    nearest_integer,
    polynomial,
    rarely,
    with_bits,
    with_sign,
)
from tensorkit.functional.expression import Expr, constant, select
from tensorkit.functional.pairs import Pair, fma_pair, two_sum

__all__ = ["Reduced", "exp", "exp_of_negative", "exp_pair", "expm1", "sigmoid", "silu", "tanh"]

# Up to here 2^n, and its product with a number near 1, are normal floats.
_NORMAL_RANGE = {"float32": 86.0, "float64": 707.0}
# From here on exp is zero or infinite, even times its argument.
_WHOLE_RANGE = {"float32": 120.0, "float64": 770.0}
# From here on tanh rounds to 1.
_SATURATION = {"float32": 10.0, "float64": 20.0}


def _doublings(x: Expr, times: int = 1) -> tuple[Expr, Expr]:
    """`Reduced.n` and `Reduced.shifted` of that multiple of `x`."""
    return nearest_integer(x, times * math.log2(math.e), float_format(x).bias)


@dataclass(frozen=True, eq=False)
class Reduced:
    """An argument as `n` ln 2 + `r`. The low bits of `shifted` hold n plus the exponent's bias."""

    r: Expr
    n: Expr
    shifted: Expr

    @classmethod
    def of(cls, x: Expr, tail: Expr | None = None) -> Reduced:
        """Reduces `x`, or `x + tail` where `tail` holds what `x` was too short for."""
        n, shifted = _doublings(x)
        high, low = coefficients.LN2[x.dtype]
        r = mul_add(n, -high, x)
        return cls(mul_add(n, -low, r) if tail is None else r + mul_add(n, -low, tail), n, shifted)

    @classmethod
    def of_product(cls, x: Expr, y: Expr) -> Reduced:
        """Reduces `x` times `y`, which is never rounded."""
        n, shifted = _doublings(x * y)
        high, low = coefficients.LN2[x.dtype]
        return cls(mul_add(n, -low, fma(x, y, n * -high)), n, shifted)

    def power(self) -> Expr:
        """2^n, for n in the range of normal floats."""
        return with_bits(bits(self.shifted) << float_format(self.r).fraction)

    def scale(self, value: Expr) -> Expr:
        """`value` 2^n, by two factors, so that it overflows and underflows gradually."""
        layout = float_format(value)
        # Twice the bias, so that each half has its own; the shifter's bits leave at the top.
        exponent = bits(self.shifted) + layout.bias
        half = exponent >> 1
        return (
            value
            * with_bits(half << layout.fraction)
            * with_bits((exponent - half) << layout.fraction)
        )

    def exp(self) -> Expr:
        """e^r."""
        return mul_add(mul_add(polynomial(self.r, coefficients.EXP), self.r, 1), self.r, 1)

    def expm1(self) -> Expr:
        """e^r - 1."""
        return mul_add(self.r * self.r, polynomial(self.r, coefficients.EXPM1), self.r)


def _is_extreme(x: Expr) -> Expr:
    return abs(x) > _NORMAL_RANGE[x.dtype]


def exp(x: Expr, tail: Expr | None = None) -> Expr:
    """e^x, or e^(x + tail) for a `tail` below the precision of `x`."""
    reduced = Reduced.of(x, tail)
    near_one, limit = reduced.exp(), _WHOLE_RANGE[x.dtype]
    extreme = select(x > limit, math.inf, select(x < -limit, 0, reduced.scale(near_one)))
    return rarely(_is_extreme(x), extreme, near_one * reduced.power())


def exp_of_negative(x: Expr) -> Expr:
    """e^x for x up to about 0, with no branch: 0 takes the place of the smallest results."""
    reduced = Reduced.of(x)
    return select(x < -_NORMAL_RANGE[x.dtype], 0, reduced.exp() * reduced.power())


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


def expm1(x: Expr) -> Expr:
    reduced = Reduced.of(x)
    power = reduced.power()
    # The sum would turn -0 into 0.
    usual = with_sign(mul_add(reduced.expm1(), power, power - 1), x)
    return rarely(_is_extreme(x), exp(x) - 1, usual)


def tanh(x: Expr) -> Expr:
    """(e^2x - 1) / (e^2x + 1), where |x| = n ln 2 / 2 + h.

    With D = h coth h - h, e^2h is (D + 2h) / D. D needs half the terms that e^2h would, and its
    denominator merges with that of tanh.
    """
    magnitude = at_most(abs(x), _SATURATION[x.dtype])
    n, shifted = _doublings(magnitude, 2)
    # One constant is enough: its error grows as n, and the slope of tanh falls as 2^-n.
    h = mul_add(n, -math.log(2) / 2, magnitude)
    square, power = h * h, Reduced(h, n, shifted).power()
    d = 1 + mul_add(square, polynomial(square, coefficients.COTH), -h)
    excess = (power + power) * h
    return with_sign(mul_add(power - 1, d, excess) / mul_add(power + 1, d, excess), x)


def _logistic(x: Expr, *, times_x: bool) -> Expr:
    """1 / (1 + e^-x), or x times that."""
    numerator = x if times_x else 1
    reduced = Reduced.of(-x)
    power = reduced.power()
    usual = numerator / mul_add(reduced.expm1(), power, power + 1)
    # Far to the left the denominator is e^-x alone; far to the right it is 1.
    clamped = at_least(x, -_WHOLE_RANGE[x.dtype])
    left = Reduced.of(clamped)
    tiny = left.scale(mul_add(clamped, left.expm1(), clamped) if times_x else left.exp())
    return rarely(_is_extreme(x), select(x < 0, tiny, numerator), usual)


def sigmoid(x: Expr) -> Expr:
    return _logistic(x, times_x=False)


def silu(x: Expr) -> Expr:
    return _logistic(x, times_x=True)
