"""log, log1p, and the sums of exponentials that end in one: softplus and logaddexp.

A logarithm writes its argument as 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tensorkit.functional import coefficients
from tensorkit.functional.basic import (
    at_least,
    at_most,
    bits,
    float_format,
    fma,
    lazily,
    mul_add,
    polynomial,
    rarely,
    with_bits,
)
from tensorkit.functional.exponential import Reduced, exp, exp_pair
from tensorkit.functional.expression import Expr, constant, convert, select
from tensorkit.functional.pairs import Pair, fma_pair, ordered_sum, two_sum

__all__ = ["is_unusual", "log", "log1p", "log_pair", "logaddexp", "normal_bits", "softplus"]


def _split(pattern: Expr) -> tuple[Expr, Expr]:
    """-n as a float, and -n in the place of an exponent, for the bits of a positive normal."""
    root = constant(math.sqrt(2), with_bits(pattern).dtype)
    layout, offset = float_format(root), bits(root) - 1 - pattern
    exponent = offset & -(1 << layout.fraction)
    # Through int32, since few processors convert a vector of int64.
    whole = convert(offset >> (layout.width - 32), "int32") >> (layout.fraction % 32)
    return convert(whole, root.dtype), exponent


def _parts(pattern: Expr) -> tuple[Expr, Expr]:
    """-n and f."""
    minus_n, exponent = _split(pattern)
    return minus_n, with_bits(pattern + exponent) - 1


def _log_of_parts(minus_n: Expr, f: Expr) -> Expr:
    """n ln 2 + log(1 + f). With n negated, an f of -0 keeps its sign."""
    leading = mul_add(minus_n, -math.log(2), f)
    if f.dtype == "float32":
        return mul_add(f * f, polynomial(f, coefficients.LOG), leading)
    # At this precision a division costs less than the terms that it saves.
    return _by_atanh(f, leading, coefficients.ATANH)


def _by_atanh(f: Expr, leading: Expr, table: Mapping[str, Sequence[float]]) -> Expr:
    """`leading` + log(1 + f) - f. The logarithm is 2 atanh(s), where 2s = f - s f."""
    s = f / (f + 2)
    # The negligible term keeps the square from being subnormal, which processors are slow at.
    square = mul_add(s, s, 4.0 ** -float_format(f).fraction)
    return mul_add(s, mul_add(square, polynomial(square, table), -f), leading)


def is_unusual(x: Expr, headroom: int = 1) -> Expr:
    """Whether `x` is not a positive normal float, or is among the `headroom` top exponents.

    Raising the exponent by that much makes larger floats and NaN negative, so one test is enough.
    """
    unit = 1 << float_format(x).fraction
    return bits(x) + headroom * unit < (headroom + 1) * unit


def normal_bits(x: Expr) -> Expr:
    """The bits of an `x` that is not negative, as if exponents had no lower end."""
    layout = float_format(x)
    lifted = bits(x * 2.0**layout.fraction) - (layout.fraction << layout.fraction)
    return select(x < layout.smallest_normal, lifted, bits(x))


def _log_of_any(x: Expr) -> Expr:
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), _log_of_parts(*_parts(normal_bits(x))), special)


def log(x: Expr) -> Expr:
    return rarely(is_unusual(x), _log_of_any(x), _log_of_parts(*_parts(bits(x))))


def log1p(x: Expr) -> Expr:
    minus_n, exponent = _split(bits(x + 1))
    # f = (1 + x) 2^-n - 1, without ever rounding 1 + x.
    inverse = with_bits(bits(constant(1, x.dtype)) + exponent)
    usual = _log_of_parts(minus_n, mul_add(x, inverse, -(1 - inverse)))
    return rarely(is_unusual(x + 1, headroom=4), _log_of_any(x + 1), usual)


def _log1p_of_small(x: Expr) -> Expr:
    """From -1/2 to 1, where it needs no reduction."""
    return _by_atanh(x, x, coefficients.ATANH_WIDE)


def softplus(x: Expr) -> Expr:
    """log(1 + e^x)."""
    return at_least(x, 0) + _log1p_of_small(exp(-abs(x)))


def logaddexp(x: Expr, y: Expr) -> Expr:
    """log(e^x + e^y): the larger operand plus log(1 + e^-|x - y|).

    Where those two terms would cancel, it is log(1 + excess), with more bits in the excess.
    """
    larger, smaller = at_least(x, y), at_most(y, x)
    # The gap's tail counts only where `larger` is the nearer to zero. Equal infinities have no gap.
    ratio = select(x == y, 1, exp(*ordered_sum(smaller, -larger)))
    # Just above the second term, but negative where `smaller` is too small for `exp_pair`.
    bound = mul_add(ratio, mul_add(ratio, -0.307, 1), -1e-304)
    cancels = abs(larger + bound) < bound
    excess = _excess(select(cancels, larger, 0), smaller)
    return select(cancels, 0, larger) + _log1p_of_small(lazily(cancels, excess, ratio))


def _excess(larger: Expr, smaller: Expr) -> Expr:
    """e^larger + e^smaller - 1."""
    if larger.dtype == "float32":
        first, second = (Reduced.of(convert(each, "float64")) for each in (larger, smaller))
        rest = mul_add(second.exp(), second.power(), first.power() - 1)
        return convert(mul_add(first.expm1(), first.power(), rest), larger.dtype)

    def with_precision(terms: int, paired_terms: int) -> Expr:
        (first, first_rest), (second, second_rest) = (
            exp_pair(each, terms, paired_terms) for each in (larger, smaller)
        )
        total, tail = first - 1, first_rest[1] + second_rest[1]
        for part in (second, first_rest[0], second_rest[0]):
            total, error = two_sum(total, part)
            tail = tail + error
        return total + tail

    # About 66 bits, and 95 where more than 10 of those cancel.
    usual = with_precision(15, 4)
    return rarely(abs(usual) < larger * -(2.0**-10), with_precision(20, 10), usual)


def log_pair(pattern: Expr) -> Pair:
    """The logarithm, from `normal_bits`, with 6 more bits than float32 has or 11 than float64."""
    minus_n, f = _parts(pattern)
    # log(1 + f) = 2s + s t, where s = f / (2 + f) and t = s^2 (2/3 + s^2 P(s^2)).
    s = f / (f + 2)
    square, twice = s * s, s + s
    third, third_tail = coefficients.TWO_THIRDS[f.dtype]
    rest = square * mul_add(square, polynomial(square, coefficients.ATANH_TAIL), third_tail)
    t = fma(square, third, rest)
    head, tail = fma_pair(s, t, twice)
    # What the division left over counts 1 / (1 + s) times.
    slope = mul_add(1 - s, square, 1 - s)
    if f.dtype == "float64":
        t_tail = mul_add(fma(s, s, -square), third, fma(square, third, -t) + rest)
        slope, tail = mul_add(slope, square, 1 - s), mul_add(s, t_tail, tail)
    tail = mul_add(fma(-s, f, f - twice), slope, tail)
    high, low = coefficients.LN2[f.dtype]
    total, error = ordered_sum(minus_n * -high, head)
    return total, mul_add(minus_n, -low, tail + error)
