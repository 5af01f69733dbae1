"""erf and gelu."""

from __future__ import annotations

import math

from tensorkit.functional import coefficients
from tensorkit.functional.basic import (
    at_least,
    at_most,
    mul_add,
    polynomial,
    rarely,
)
from tensorkit.functional.exponential import Reduced
from tensorkit.functional.expression import Expr, constant, primitive, select

__all__ = ["erf", "gelu", "gelu_slope"]

# From here on erf rounds to 1.
ERF_LIMIT = {"float32": 4.1, "float64": 6.1}
# From here on the lower tail of gelu rounds to 0.
GELU_LIMIT = {"float32": 14.6, "float64": 38.8}


def erf(x: Expr) -> Expr:
    """u / sqrt(1 + u^2), for an odd polynomial u: one form that is accurate near 0 and near 1."""
    x = at_least(at_most(x, ERF_LIMIT[x.dtype]), -ERF_LIMIT[x.dtype])
    u = mul_add(x, polynomial(x * x, coefficients.ERF), x)
    return u / primitive("sqrt", mul_add(u, u, 1))


def _lower_tail(a: Expr, factor: Expr) -> tuple[Expr, Reduced]:
    """`factor` times the normal distribution at -a, for 0 <= a <= `GELU_LIMIT`, less its 2^n.

    That is e^(-a^2/2) / (2 + 2.5 a + a k(a)), where k is small enough for its errors not to count.
    """
    k = polynomial(a, coefficients.GELU_ABOVE) / polynomial(a, coefficients.GELU_BELOW)
    reduced = Reduced.of_product(a * -0.5, a)
    return mul_add(factor, reduced.expm1(), factor) / mul_add(a, 2.5, mul_add(a, k, 2)), reduced


def gelu(x: Expr) -> Expr:
    """x times the normal distribution at x."""
    a, positive = at_most(abs(x), GELU_LIMIT[x.dtype]), at_least(x, -0.0)
    tail, reduced = _lower_tail(a, a)
    usual = mul_add(-tail, reduced.power(), positive)
    return rarely(a > 12, positive - reduced.scale(tail), usual)


def gelu_slope(x: Expr) -> Expr:
    a = at_most(abs(x), GELU_LIMIT[x.dtype])
    tail, reduced = _lower_tail(a, constant(1, x.dtype))
    left = mul_add((reduced.expm1() + 1) * a, -1 / math.sqrt(2 * math.pi), tail)
    left = rarely(a > 12, reduced.scale(left), left * reduced.power())
    return select(x < 0, left, 1 - left)
