"""x to the power y, with C's special cases for floats and wrapping for integers."""

from __future__ import annotations

import functools
import math
import operator

from tensorkit.core.dtypes import ITEMSIZE
from tensorkit.functional.basic import (
    bits,
    float_format,
    fma,
    is_finite,
    lazily,
    mul_add,
    rarely,
    rounding,
    with_sign,
)
from tensorkit.functional.exponential import exp
from tensorkit.functional.expression import Expr, constant, primitive, select
from tensorkit.functional.logarithm import is_unusual, log_pair, normal_bits

__all__ = ["power"]


def power(x: Expr, y: Expr) -> Expr:
    if not x.is_float:
        return _integer_power(x, y)
    # The common exponents have forms of their own. Which form a lane takes depends on its y alone,
    # so the bits are the same whether y is a constant, an argument or a tensor.
    square = x * x
    root = select(x == -math.inf, math.inf, primitive("sqrt", x) + 0)
    forms = {2: square, 3: square * x, 1: x, 0.5: root, -1: 1 / x}
    if y.op == "constant":
        return forms[y.data] if y.data in forms else _general_power(x, y)
    result = general = _general_power(x, y)
    if not y.varying:
        # One exponent for all lanes is cheap to test, and may spare them the general power.
        has_no_form = functools.reduce(operator.and_, (y != exponent for exponent in forms))
        result = general = lazily(has_no_form, general, x)
    for exponent, form in forms.items():
        result = lazily(y == exponent, form, result)
    # One test rules out all forms for an exponent of more than two bits.
    is_short = bits(y) & ((1 << (float_format(y).fraction - 1)) - 1) == 0
    return lazily(is_short, result, general)


def _general_power(x: Expr, y: Expr) -> Expr:
    """e^(y log |x|), with the product carried to more bits than the result has."""
    base = abs(x)
    # A zero would only send `exp` down its rare path, for a value that is not used.
    pattern = lazily(is_unusual(x), normal_bits(select(x == 0, 1, base)), bits(x))
    high, low = log_pair(pattern)
    # 1 to any power is 1, even to an infinite one or NaN.
    factor = select(high == 0, 0, y)
    product = high * factor
    magnitude = exp(product, mul_add(low, factor, fma(high, factor, -product)))
    # At a base of 0 or infinity the result is one of those two.
    limit = select((base > 1) ^ (y < 0), constant(math.inf, x.dtype), 0)
    special = select((base == 0) | (base == math.inf), limit, magnitude)
    is_whole = rounding("floor", y) == y
    is_odd = is_whole & (rounding("floor", y * 0.5) * 2 != y)
    special = select(is_odd, with_sign(special, x), special)
    is_undefined = (x != x) | (y != y) | ((x < 0) & is_finite(x) & ~is_whole)
    special = select(y == 0, 1, select(is_undefined, math.nan, special))
    return lazily(is_unusual(x), special, magnitude)


def _integer_power(x: Expr, y: Expr) -> Expr:
    """By repeated squaring, over the bits of a `y` that is not negative."""
    width = y.data.bit_length() if y.op == "constant" else 8 * ITEMSIZE[y.dtype]
    results = [constant(1, x.dtype)]
    for bit in range(width):
        results.append(select((y >> bit) & 1, results[-1] * x, results[-1]))
        x = x * x
    return rarely(y >= 2**6, results[-1], results[6]) if width > 6 else results[-1]
