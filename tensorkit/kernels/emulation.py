"""Primitives written with others, for processors that lack the instruction."""

from __future__ import annotations

import functools

from tensorkit.functional.basic import (
    bits,
    copysign,
    float_format,
    is_finite,
    lazily,
    rounding,
    with_bits,
)
from tensorkit.functional.expression import Expr, bitcast, constant, convert, select
from tensorkit.functional.pairs import two_sum
from tensorkit.kernels.target import C99, Target

__all__ = ["emulate"]

# Marks a primitive that an emulation falls back on, and that is not to be emulated again.
_LANE_BY_LANE = "lane by lane"
# Added to an integer below 2^51, it leaves that in its low bits: a conversion that any vector has.
_SHIFTER = constant(1.5 * 2.0**52, "float64")


def emulate(expr: Expr, target: Target) -> Expr | None:
    """An equivalent of `expr` if `target` has no instruction for it."""
    if expr.op == "convert":
        (x,) = expr.args
        if "bfloat16" in (x.dtype, expr.dtype):
            return _widen_bfloat16(x) if expr.dtype == "float32" else _narrow_to_bfloat16(x)
        if "float16" in (x.dtype, expr.dtype) and (target is C99 or _lacks(target, "f16c")):
            return _widen_float16(x) if expr.dtype == "float32" else _narrow_to_float16(x)
    if expr.op in ("fma", "mul_add") and _lacks(target, "fma"):
        a, b, c = expr.args
        if expr.dtype == "float32":
            return convert(convert(a, "float64") * b + c, "float32")
        return a * b + c if expr.op == "mul_add" else _fused_multiply_add(a, b, c)
    if expr.op in ("floor", "ceil", "trunc") and _lacks(target, "avx2"):
        return _round(expr.op, expr.args[0])
    if target.is_native and expr.varying and expr.data != _LANE_BY_LANE:
        if expr.op == "quotient" and expr.args[1].op != "constant":
            return _quotient(expr)
        if expr.op == "convert" and expr.dtype == "int64" and expr.args[0].is_float:
            return _truncated(expr) if _lacks(target, "avx512dq") else None
    return None


@functools.cache
def _lacks(target: Target, feature: str) -> bool:
    return target.is_x86 and not target.has(feature)


def _widen_bfloat16(x: Expr) -> Expr:
    return with_bits(bitcast(x, "int32") << 16)


def _narrow_to_bfloat16(x: Expr) -> Expr:
    nearest_even = (bits(x) + 0x7FFF + ((bits(x) >> 16) & 1)) >> 16
    return bitcast(select(x == x, nearest_even, 0x7FC0), "bfloat16")


def _widen_float16(x: Expr) -> Expr:
    half = bitcast(x, "int32")
    # The product moves the exponent to float32's bias, and makes subnormals normal.
    magnitude = with_bits((half & 0x7FFF) << 13) * 2.0**112
    exponent = select(magnitude >= 2.0**16, constant(0x7F800000, "int32"), 0)
    return with_bits(bits(magnitude) | exponent | ((half & 0x8000) << 16))


def _narrow_to_float16(x: Expr) -> Expr:
    magnitude = bits(abs(x))
    normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # Beside 0.5, float32 has the spacing of float16's subnormals.
    subnormal = bits(abs(x) + 0.5) - bits(constant(0.5, "float32"))
    finite = select(abs(x) < 2.0**-14, subnormal, normal)
    half = select(x == x, select(abs(x) < 2.0**16, finite, 0x7C00), 0x7E00)
    return bitcast(half | ((bits(x) >> 16) & 0x8000), "float16")


def _fused_multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    """Dekker's exact product, so that the result is within one rounding of the fused one."""

    def halves(x: Expr) -> tuple[Expr, Expr]:
        high = with_bits((bits(x) + (1 << 26)) & -(1 << 27))
        return high, x - high

    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, sum_error = two_sum(product, c)
    error = product_error + sum_error
    return select(is_finite(error) & (error != 0), total + error, total)


def _unless_large(is_large: Expr, expr: Expr, ratio: Expr) -> Expr:
    """The float64 `ratio` as an int64, towards zero; or `expr` one lane at a time."""
    whole = bits(rounding("trunc", ratio) + _SHIFTER) - bits(_SHIFTER)
    return lazily(is_large, Expr(expr.op, expr.dtype, expr.args, _LANE_BY_LANE), whole)


def _truncated(expr: Expr) -> Expr:
    (x,) = expr.args
    return _unless_large(abs(x) >= 2**51, expr, convert(x, "float64"))


def _quotient(expr: Expr) -> Expr:
    """No processor divides vectors of integers, but floats that hold them give the same."""
    x, y = expr.args
    if expr.dtype != "int64":
        return Expr("convert", expr.dtype, (x / y,))
    dividend, divisor = (with_bits(each + bits(_SHIFTER)) - _SHIFTER for each in (x, y))
    is_large = ((x + 2**51) | (y + 2**51)) & -(2**52) != 0
    return _unless_large(is_large, expr, dividend / divisor)


def _round(direction: str, x: Expr) -> Expr:
    integral = 2.0 ** float_format(x).fraction
    nearest = abs(x) + integral - integral
    whole = copysign(select(nearest > abs(x), nearest - 1, nearest), x)
    if direction == "floor":
        whole = select(whole > x, whole - 1, whole)
    elif direction == "ceil":
        whole = select(whole < x, whole + 1, whole)
    return select(abs(x) < integral, whole, x)
