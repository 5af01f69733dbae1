"""Python's `//` and `%`, with NumPy's values where those would raise."""

from __future__ import annotations

from tensorkit.core.dtypes import ITEMSIZE
from tensorkit.functional.basic import (
    bits,
    copysign,
    float_format,
    fma,
    library,
    mul_add,
    rarely,
    rounding,
    sign_bit,
    with_bits,
)
from tensorkit.functional.expression import Expr, primitive, select

__all__ = ["divide"]


def divide(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """`x // y` and `x % y`."""
    return _divide_floats(x, y) if x.is_float else _divide_integers(x, y)


def _divide_integers(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    if y.op == "constant" and y.data > 0 and y.data.bit_count() == 1:
        return x >> (y.data.bit_length() - 1), x & (y.data - 1)
    # The hardware traps on x / 0 and on INT_MIN / -1, where 0 and -x are wanted.
    traps = (y == 0) if y.dtype == "uint8" else (y == 0) | (y == -1)
    divisor = select(traps, 1, y)
    whole = primitive("quotient", x, divisor)
    rest = x - whole * divisor
    if y.dtype == "uint8":
        return select(traps, 0, whole), rest
    # All ones where the signs differ. The second term is negative unless `rest` is zero.
    overshot = ((rest ^ y) & (rest | -rest)) >> (8 * ITEMSIZE[y.dtype] - 1)
    return select(traps, -x & y, whole + overshot), rest + (y & overshot)


def _floored(whole: Expr, rest: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Goes down one step if the signs of `rest` and `y` differ."""
    overshot = with_bits(bits(rest) ^ sign_bit(y)) < 0
    return select(overshot, whole - 1, whole), select(overshot, rest + y, rest)


def _divide_floats(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    ratio, layout = x / y, float_format(x)
    # The rounded ratio may reach the next integer, which the exact product reveals.
    guess = rounding("floor", ratio)
    whole, rest = _floored(guess, fma(-guess, y, x), y)
    # That needs a ratio with bits after the point, and operands that are far from overflowing.
    size = mul_add(abs(x) + abs(y), 2.0 ** (layout.fraction - layout.bias), abs(ratio))
    is_hard = ~(size < 2.0 ** (layout.fraction - 2))
    exact_rest = library("fmod", x, y)
    near_whole, hard_rest = _floored((x - exact_rest) / y, exact_rest, y)
    below = rounding("floor", near_whole)
    hard_whole = select(y == 0, ratio, select(near_whole - below > 0.5, below + 1, below))
    return (
        copysign(rarely(is_hard, hard_whole, whole), ratio),
        copysign(rarely(is_hard, hard_rest, rest), y),
    )
