"""sin, cos and tan. Past `_LIMIT` the reduction needs more digits of pi than three floats hold,
and the C library takes over."""

from __future__ import annotations

import math

from tensorkit.functional import coefficients
from tensorkit.functional.basic import (
    at_least,
    at_most,
    bits,
    float_format,
    fma,
    library,
    mul_add,
    nearest_integer,
    polynomial,
    rarely,
    sign_bit,
    with_bits,
)
from tensorkit.functional.expression import Expr, select

__all__ = ["cos", "sin", "tan"]

_LIMIT = {"float32": 2.0**17, "float64": 2.0**30}
# Below this the cosine rounds to 1, which the sine's polynomial need not hit exactly.
_FLAT = {"float32": 2.0**-12, "float64": 2.0**-27}


def _reduce(x: Expr, turns: Expr, unit: float = 1.0) -> Expr:
    """x - turns * unit * pi."""
    for part in coefficients.PI[x.dtype]:
        x = fma(turns, -part * unit, x)
    return x


def _parity(shifted: Expr) -> Expr:
    """A sign bit that is set if the integer held in the low bits of `shifted` is odd."""
    return bits(shifted) << (float_format(shifted).width - 1)


def _sine(r: Expr, flip: Expr) -> Expr:
    """sin(r) for |r| <= pi/2, negated by the sign bit `flip`, and never past 1."""
    square = r * r
    value = mul_add(r * square, polynomial(square, coefficients.SIN), r)
    return with_bits(bits(at_least(at_most(value, 1), -1)) ^ flip)


def _or_library(name: str, x: Expr, usual: Expr) -> Expr:
    return rarely(abs(x) > _LIMIT[x.dtype], library(name, x), usual)


def sin(x: Expr) -> Expr:
    turns, shifted = nearest_integer(abs(x), 1 / math.pi)
    r = _reduce(abs(x), turns)
    return _or_library("sin", x, _sine(r, _parity(shifted) ^ sign_bit(x)))


def cos(x: Expr) -> Expr:
    shifter = float_format(x).shifter
    shifted = mul_add(abs(x), 1 / math.pi, 0.5) + shifter
    r = _reduce(abs(x), shifted - shifter - 0.5)
    return _or_library("cos", x, select(abs(x) < _FLAT[x.dtype], 1, _sine(r, _parity(shifted))))


def tan(x: Expr) -> Expr:
    """r / (r cot r), or minus its reciprocal after an odd number of quarter turns."""
    turns, shifted = nearest_integer(abs(x), 2 / math.pi)
    r = _reduce(abs(x), turns, 0.5)
    square = r * r
    r_cot = mul_add(square, polynomial(square, coefficients.COT), 1)
    is_odd = _parity(shifted) < 0
    ratio = select(is_odd, r_cot, r) / select(is_odd, r, r_cot)
    return _or_library("tan", x, with_bits(bits(ratio) ^ _parity(shifted) ^ sign_bit(x)))
