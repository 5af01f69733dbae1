"""Every scalar op: its name, formula, derivative and promotion, on one line where they fit.

In a derivative, `r` is the op's result. An entry added to `OPS` becomes an entry of `Ops`.
"""

from __future__ import annotations

import math
import operator

from tensorkit.functional import basic, gaussian, trigonometry
from tensorkit.functional.exponential import exp, expm1, sigmoid, silu, tanh
from tensorkit.functional.expression import Expr, constant, convert, primitive, select
from tensorkit.functional.formula import Formula
from tensorkit.functional.logarithm import log, log1p, logaddexp, softplus
from tensorkit.functional.power import power

__all__ = ["ATTAINS", "FORMULAS", "OPS", "PYTHON_OPERATORS"]


def _flat(*operands_and_result: Expr) -> tuple[int, ...]:
    """The derivative of a function that is constant between its jumps."""
    return (0,) * (len(operands_and_result) - 1)


def _reaches(x: Expr, c: Expr) -> Expr:
    """|x| >= c, even for the most negative integer, whose `abs` wraps."""
    if x.is_float or x.dtype == "uint8":
        return abs(x) >= c
    return (x >= c) | (x <= -c)


def _clip(x: Expr, c: Expr) -> Expr:
    return select(_reaches(x, c) | (c != c), basic.sign(x) * c, x)


def _share(wins: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """The slopes of `max` and `min`. A tie is shared equally."""
    first = select(x == y, 0.5, convert(wins, x.dtype))
    return first, 1 - first


def _pow_slopes(x: Expr, y: Expr, r: Expr) -> tuple[Expr, Expr]:
    lowered = constant(y.data - 1, y.dtype) if y.op == "constant" else y - 1
    return select(y == 0, 0, y * power(x, lowered)), select((x == 0) & (y >= 0), 0, r * log(x))


def _logaddexp_slopes(x: Expr, y: Expr, r: Expr) -> tuple[Expr, Expr]:
    gap = select(x == y, 0, x - y)
    return sigmoid(gap), sigmoid(-gap)


def _silu_slope(x: Expr, r: Expr) -> Expr:
    s = sigmoid(x)
    return select(s == 1, 1, s + r * (1 - s))


OPS = (
    Formula("tanh", tanh, lambda x, r: 1 - r * r),
    Formula("sin", trigonometry.sin, lambda x, r: trigonometry.cos(x)),
    Formula("cos", trigonometry.cos, lambda x, r: -trigonometry.sin(x)),
    Formula("tan", trigonometry.tan, lambda x, r: 1 + r * r),
    Formula("log", log, lambda x, r: 1 / x),
    Formula("log1p", log1p, lambda x, r: 1 / (1 + x)),
    Formula("exp", exp, lambda x, r: r),
    Formula("expm1", expm1, lambda x, r: exp(x)),
    Formula("erf", gaussian.erf, lambda x, r: exp(-x * x) * (2 / math.sqrt(math.pi))),
    Formula("sqrt", lambda x: primitive("sqrt", x), lambda x, r: 0.5 / r),
    Formula("sigmoid", sigmoid, lambda x, r: r * (1 - r)),
    Formula("softplus", softplus, lambda x, r: sigmoid(x)),
    Formula("gelu", gaussian.gelu, lambda x, r: gaussian.gelu_slope(x)),
    Formula("silu", silu, _silu_slope),
    Formula("logaddexp", logaddexp, _logaddexp_slopes),
    Formula("abs", abs, lambda x, r: basic.sign(x), "common"),
    Formula("sqr", lambda x: x * x, lambda x, r: x + x, "common"),
    Formula("neg", operator.neg, lambda x, r: -1, "numeric"),
    Formula("sgn", basic.sign, _flat, "common"),
    Formula("round", basic.round_half_away, _flat, "common"),
    Formula("floor", lambda x: basic.rounding("floor", x), _flat, "common"),
    Formula("ceil", lambda x: basic.rounding("ceil", x), _flat, "common"),
    Formula("add", operator.add, lambda x, y, r: (1, 1), "common"),
    Formula("sub", operator.sub, lambda x, y, r: (1, -1), "numeric"),
    Formula("mul", operator.mul, lambda x, y, r: (y, x), "common"),
    Formula("div", operator.truediv, lambda x, y, r: (1 / y, -r / y), "division"),
    Formula("max", basic.maximum, lambda x, y, r: _share(x > y, x, y), "common"),
    Formula("min", basic.minimum, lambda x, y, r: _share(x < y, x, y), "common"),
    Formula("pow", power, _pow_slopes, "common"),
    Formula("negate", lambda x: x == 0, _flat, "common"),
    Formula("eq", operator.eq, _flat, "comparison"),
    Formula("neq", operator.ne, _flat, "comparison"),
    Formula("gt", operator.gt, _flat, "comparison"),
    Formula("lt", operator.lt, _flat, "comparison"),
    Formula("geq", operator.ge, _flat, "comparison"),
    Formula("leq", operator.le, _flat, "comparison"),
    Formula("and_", lambda x, y: (x != 0) & (y != 0), _flat, "comparison"),
    Formula("or_", lambda x, y: (x != 0) | (y != 0), _flat, "comparison"),
    Formula(
        "clip",
        _clip,
        lambda x, c, r: (~_reaches(x, c), select(_reaches(x, c), basic.sign(x), 0)),
        "common",
    ),
    Formula("bump", lambda x, c: ~_reaches(x, c), _flat, "common"),
    Formula("relu", lambda x: select(x <= 0, 0, x), lambda x, r: r > 0, "common"),
    Formula("relu_back", lambda x: x > 0, _flat, "common"),
    Formula(
        "prelu",
        lambda x, a: select(x > 0, x, a * x),
        lambda x, a, r: (select(x > 0, 1, a), select(x > 0, 0, x)),
        "common",
    ),
    Formula(
        "prelu_back", lambda x, a: select(x > 0, 1, a), lambda x, a, r: (0, ~(x > 0)), "common"
    ),
    Formula("if_then_else", select, lambda c, a, b, r: (0, c != 0, c == 0), "choice"),
)

# Whether an element is the one that a maximum or a minimum gave, which any NaN is.
ATTAINS = Formula("attains", lambda x, extreme: (x == extreme) | (x != x), _flat, "predicate")

# What Python's operators on tensors need beyond `OPS`.
PYTHON_OPERATORS = (
    Formula("equal", operator.eq, _flat, "predicate"),
    Formula("not_equal", operator.ne, _flat, "predicate"),
    Formula("greater", operator.gt, _flat, "predicate"),
    Formula("less", operator.lt, _flat, "predicate"),
    Formula("greater_equal", operator.ge, _flat, "predicate"),
    Formula("less_equal", operator.le, _flat, "predicate"),
    Formula("bitwise_and", operator.and_, _flat, "integral"),
    Formula("bitwise_or", operator.or_, _flat, "integral"),
    Formula("bitwise_xor", operator.xor, _flat, "integral"),
    Formula("floor_divide", operator.floordiv, _flat, "numeric"),
    Formula("remainder", operator.mod, lambda x, y, r: (1, -(x // y)), "numeric"),
)

FORMULAS = {formula.name: formula for formula in (*OPS, *PYTHON_OPERATORS)}
