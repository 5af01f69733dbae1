"""Exact scalar functions, and the parts of a float that the approximations work on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensorkit.functional.expression import (
    Expr,
    Scalar,
    bitcast,
    constant,
    convert,
    eager_arguments,
    primitive,
    select,
    unify,
    walk,
)

__all__ = [
    "FloatFormat",
    "at_least",
    "at_most",
    "bits",
    "copysign",
    "float_format",
    "fma",
    "is_finite",
    "lazily",
    "library",
    "maximum",
    "minimum",
    "mul_add",
    "nearest_integer",
    "operation_count",
    "polynomial",
    "quotient",
    "rarely",
    "round_half_away",
    "rounding",
    "sign",
    "sign_bit",
    "with_bits",
    "with_sign",
]


@dataclass(frozen=True)
class FloatFormat:
    """The layout of an IEEE binary float."""

    integer: str
    width: int
    fraction: int

    @property
    def bias(self) -> int:
        return (1 << (self.width - self.fraction - 2)) - 1

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def shifter(self) -> float:
        """Adding this rounds a small number to an integer, which the low bits then hold."""
        return 1.5 * 2.0**self.fraction


_FORMATS = {"float32": FloatFormat("int32", 32, 23), "float64": FloatFormat("int64", 64, 52)}


def float_format(x: Expr) -> FloatFormat:
    return _FORMATS[x.dtype]


def bits(x: Expr) -> Expr:
    """The bits of a float, as a signed integer."""
    return bitcast(x, float_format(x).integer)


def with_bits(integer: Expr) -> Expr:
    """The inverse of `bits`."""
    return bitcast(integer, "float32" if integer.dtype == "int32" else "float64")


def sign_bit(x: Expr) -> Expr:
    return bits(x) & -(1 << (float_format(x).width - 1))


def with_sign(value: Expr, x: Expr) -> Expr:
    """`copysign`, for a `value` that is not negative unless `x` is."""
    return with_bits(bits(value) | sign_bit(x))


def copysign(magnitude: Scalar, x: Expr) -> Expr:
    return with_sign(abs(unify(magnitude, x)[0]), x)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def fma(a: Scalar, b: Scalar, c: Scalar) -> Expr:
    """a*b + c with one rounding, for steps that rely on the exact product."""
    return primitive("fma", *unify(a, b, c))


def mul_add(a: Scalar, b: Scalar, c: Scalar) -> Expr:
    """a*b + c, with one rounding where the processor can and two where it cannot."""
    x, y, z = unify(a, b, c)
    return primitive("mul_add", x, y, z) if x.is_float else x * y + z


def nearest_integer(x: Expr, factor: float, offset: int = 0) -> tuple[Expr, Expr]:
    """The integer nearest to `x * factor`, and a float whose low bits hold that plus `offset`."""
    shifter = float_format(x).shifter + offset
    shifted = mul_add(x, factor, shifter)
    return shifted - shifter, shifted


def polynomial(x: Expr, table: Mapping[str, Sequence[float]]) -> Expr:
    """The polynomial whose coefficients for this dtype `table` lists, lowest power first."""
    coefficients = table[x.dtype]
    if len(coefficients) <= 6:
        return _horner(x, coefficients)
    # Two chains in x*x halve the latency. The last step is Horner's, which is the more accurate.
    square = x * x
    rest = mul_add(_horner(square, coefficients[2::2]), x, _horner(square, coefficients[1::2]))
    return mul_add(rest, x, coefficients[0])


def _horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = mul_add(result, x, coefficient)
    return result


def lazily(condition: Expr, x: Scalar, y: Scalar) -> Expr:
    """As `select`, but `x` is computed only if some lane needs it."""
    x, y = unify(x, y)
    return Expr("branch", x.dtype, (condition, x, y), data="often")


def rarely(condition: Expr, x: Scalar, y: Scalar) -> Expr:
    """As `lazily`, for a condition that ordinary data never meets."""
    x, y = unify(x, y)
    return Expr("branch", x.dtype, (condition, x, y), data="rarely")


def library(name: str, *args: Expr) -> Expr:
    """A function of the C maths library, in float64 and one lane at a time."""
    return convert(Expr("library", "float64", unify(*args, dtype="float64"), name), args[0].dtype)


_SLOW_OPERATIONS = {"div": 8, "sqrt": 8, "quotient": 40, "library": 100}


def operation_count(roots: Iterable[Expr], known: set[Expr] | None = None) -> int:
    """About how many instructions the usual path through `roots` takes, beyond those `known`."""
    known = set() if known is None else known

    def usual(expr: Expr) -> tuple[Expr, ...]:
        return eager_arguments(expr) if expr.data == "rarely" else expr.args

    found = [expr for expr in walk(roots, known, usual) if expr.args]
    known.update(found)
    return sum(_SLOW_OPERATIONS.get(expr.op, 1) for expr in found if expr.op != "bitcast")


def at_most(x: Expr, limit: Scalar) -> Expr:
    """`x` clamped from above in one instruction. NaN in `x` passes through."""
    return select(x > limit, limit, x)


def at_least(x: Expr, limit: Scalar) -> Expr:
    """`x` clamped from below in one instruction. NaN in `x` passes through."""
    return select(x < limit, limit, x)


def maximum(x: Expr, y: Expr) -> Expr:
    """The larger one, or NaN if either is."""
    return select(y != y, y, at_least(x, y)) if y.is_float else at_least(x, y)


def minimum(x: Expr, y: Expr) -> Expr:
    """The smaller one, or NaN if either is."""
    return select(y != y, y, at_most(x, y)) if y.is_float else at_most(x, y)


def sign(x: Expr) -> Expr:
    """-1, 0 or 1, or NaN for NaN."""
    return select(x > 0, 1, select(x < 0, -constant(1, x.dtype), abs(x)))


def rounding(direction: str, x: Expr) -> Expr:
    """`floor`, `ceil` or `trunc`, which leave an integer as it is."""
    return primitive(direction, x) if x.is_float else x


def round_half_away(x: Expr) -> Expr:
    if not x.is_float:
        return x
    # Adding exactly one half would carry the float just below it up to 1.
    almost_half = 0.5 - 2.0 ** -(float_format(x).fraction + 2)
    return rounding("trunc", x + copysign(almost_half, x))


def quotient(x: Scalar, y: Scalar) -> Expr:
    """The cheap `x // y` for indices: `x` is known not to be negative, and `y` to be positive."""
    return primitive("quotient", *unify(x, y, dtype="int64"))
