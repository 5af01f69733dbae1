"""`Expr`: one scalar computed from others by the few primitives that every renderer spells.

Primitives, by `Expr.op`:

    constant                                    the number in `data`
    add sub mul neg                             floats round once; integers wrap
    div abs sqrt floor ceil trunc               floats only
    fma mul_add                                 a*b + c: rounded once; as the target likes best
    quotient                                    integers, towards zero; the divisor is not 0 or -1
    and or xor shl shr                          integers and bool; `shr` keeps the sign
    lt le eq ne                                 give bool
    select branch                               choose; `branch` skips what no lane needs
    convert bitcast                             keep the value; keep the bits
    library                                     the C maths function named in `data`

Any other `op` is a leaf whose meaning belongs to whoever made it.
"""

from __future__ import annotations

import ctypes
import numbers
import operator
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from tensorkit.core.dtypes import (
    FLOATS,
    INTEGER_RANGE,
    computing_dtype,
    dtype_name,
    fits,
    float_dtype,
    number_dtype,
    promote,
)
from tensorkit.core.errors import DTypeError, RangeError

__all__ = [
    "Expr",
    "Scalar",
    "as_expr",
    "bitcast",
    "constant",
    "convert",
    "eager_arguments",
    "primitive",
    "python_number",
    "select",
    "substitute",
    "unify",
    "walk",
]

type Scalar = Expr | float

_COMPARISONS = ("lt", "le", "eq", "ne")
_BITWISE = ("and", "or", "xor")
_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def _binary(op: str, *, swap: bool = False) -> Callable[[Expr, Scalar], Expr]:
    def apply(self: Expr, other: Scalar) -> Expr:
        return _combine(op, other, self) if swap else _combine(op, self, other)

    return apply


class Expr:
    """A typed scalar. Python's operators build larger ones, and promote as NumPy does.

    `varying` says that the value may differ between the lanes that compute it side by side.

    >>> x = Expr("x", "float32")
    >>> x * x + 1
    add(mul(x, x), 1.0)
    """

    __slots__ = ("args", "data", "dtype", "op", "varying")
    __array_ufunc__ = None

    def __init__(
        self,
        op: str,
        dtype: str,
        args: tuple[Expr, ...] = (),
        data: Any = None,
        *,
        varying: bool = False,
    ) -> None:
        self.op, self.dtype, self.args, self.data = op, dtype, args, data
        self.varying: bool = varying or any(arg.varying for arg in args)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def is_constant(self, value: float) -> bool:
        return self.op == "constant" and self.data == value

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __and__, __rand__ = _binary("and"), _binary("and", swap=True)
    __or__, __ror__ = _binary("or"), _binary("or", swap=True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", swap=True)
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)

    def __eq__(self, other: Scalar) -> Expr:  # type: ignore[override]
        return _combine("eq", self, other)

    def __ne__(self, other: Scalar) -> Expr:  # type: ignore[override]
        return _combine("ne", self, other)

    # Sets and dicts compare hashes first, so they never call `__eq__` on two different objects.
    __hash__ = object.__hash__

    def __neg__(self) -> Expr:
        return primitive("neg", self) if self.is_float else 0 - self

    def __invert__(self) -> Expr:
        span = INTEGER_RANGE.get(self.dtype, range(0))
        return self ^ (True if self.dtype == "bool" else span.start + span.stop - 1)

    def __abs__(self) -> Expr:
        return primitive("abs", self) if self.is_float else select(self < 0, -self, self)

    def __floordiv__(self, other: Scalar) -> Expr:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Scalar) -> Expr:
        return _divide(other, self)[0]

    def __mod__(self, other: Scalar) -> Expr:
        return _divide(self, other)[1]

    def __rmod__(self, other: Scalar) -> Expr:
        return _divide(other, self)[1]

    def __pow__(self, other: Scalar) -> Expr:
        from tensorkit.functional.power import power

        return power(*unify(self, other))

    def __rpow__(self, other: Scalar) -> Expr:
        return unify(other, self)[0] ** self

    def __bool__(self) -> bool:
        raise TypeError(
            "bool: a scalar expression has no value until its kernel runs; choose with "
            "Ops.if_then_else, Ops.min or Ops.max, and combine conditions with & and |"
        )

    def __repr__(self) -> str:
        return self._describe(depth=6)

    def _describe(self, depth: int) -> str:
        if not self.args:
            return repr(self.data) if self.op == "constant" else self.op
        inner = ", ".join(arg._describe(depth - 1) for arg in self.args) if depth else "..."
        return f"{self.dtype if self.op == 'convert' else self.op}({inner})"


def _divide(x: Scalar, y: Scalar) -> tuple[Expr, Expr]:
    from tensorkit.functional.division import divide

    return divide(*unify(x, y))


def python_number(value: Any) -> float:
    """A Python or NumPy number as a Python bool, int or float."""
    if type(value) in (bool, int, float):
        return value  # type: ignore[no-any-return]
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise DTypeError(f"expected a number or a scalar expression, not {type(value).__name__}")


def constant(value: float, dtype: str) -> Expr:
    """`value` in `dtype`. A float is rounded; an integer dtype must hold it exactly."""
    value = python_number(value)
    if not fits(value, dtype):
        raise RangeError(f"the number {value} does not fit {dtype}")
    if dtype not in FLOATS:
        return Expr("constant", dtype, data=int(value))
    if dtype == "float64":
        return Expr("constant", dtype, data=float(value))
    if dtype == "float32":
        return Expr("constant", dtype, data=ctypes.c_float(value).value)
    return convert(constant(value, "float64"), dtype)


def as_expr(value: Scalar) -> Expr:
    """`value` itself, or a Python number as a bool, int64 or float64 constant."""
    return value if isinstance(value, Expr) else constant(value, number_dtype(python_number(value)))


def primitive(op: str, *args: Expr) -> Expr:
    """A primitive whose operands and result all have one dtype."""
    return Expr(op, args[0].dtype, args)


def unify(*values: Scalar, dtype: str | None = None) -> tuple[Expr, ...]:
    """The values in `dtype`, or else in the dtype in which NumPy would compute on them all."""
    dtype = dtype or _common_dtype(values)
    return tuple(
        convert(value, dtype) if isinstance(value, Expr) else constant(value, dtype)
        for value in values
    )


def _common_dtype(values: tuple[Scalar, ...]) -> str:
    strong = [value.dtype for value in values if isinstance(value, Expr)]
    weak = [number_dtype(python_number(value)) for value in values if not isinstance(value, Expr)]
    return computing_dtype(promote(strong, weak))


def _combine(op: str, left: Scalar, right: Scalar) -> Expr:
    dtype = _common_dtype((left, right))
    if op == "div":
        dtype = float_dtype(dtype)
    elif dtype in FLOATS and op in (*_BITWISE, "shl", "shr"):
        raise DTypeError(f"{op}: needs integers or bool, not {dtype}")
    elif dtype == "bool" and op not in _BITWISE:
        dtype = "uint8"
    x, y = unify(left, right, dtype=dtype)
    if op in _COMPARISONS:
        return Expr(op, "bool", (x, y))
    if dtype == "int64" and op in _FOLDS:
        return _fold_index(op, x, y)
    return primitive(op, x, y)


def _fold_index(op: str, x: Expr, y: Expr) -> Expr:
    """Simplifies index arithmetic, so that a renderer can see which accesses are contiguous."""
    if x.op == y.op == "constant" and fits(folded := _FOLDS[op](x.data, y.data), "int64"):
        return constant(folded, "int64")
    neutral = int(op == "mul")
    if y.is_constant(neutral) or (op == "mul" and x.is_constant(0)):
        return x
    if (op != "sub" and x.is_constant(neutral)) or (op == "mul" and y.is_constant(0)):
        return y
    return primitive(op, x, y)


def select(condition: Expr, x: Scalar, y: Scalar) -> Expr:
    """`x` where `condition` is not zero, else `y`. Both are computed."""
    x, y = unify(x, y)
    return Expr("select", x.dtype, (convert(condition, "bool"), x, y))


def convert(x: Scalar, dtype: Any) -> Expr:
    """`x` as `dtype`. Integers wrap; a float goes to an integer towards zero and saturates there,
    with NaN giving 0; anything but zero is true."""
    x, dtype = as_expr(x), dtype_name(dtype, "convert")
    if x.dtype == dtype:
        return x
    if computing_dtype(x.dtype) != x.dtype:
        return convert(Expr("convert", "float32", (x,)), dtype)
    if computing_dtype(dtype) != dtype:
        wide = x.dtype in ("float64", "int32", "int64")
        single = _round_to_odd(convert(x, "float64")) if wide else convert(x, "float32")
        return Expr("convert", dtype, (single,))
    if x.op == "constant" and fits(x.data, dtype):
        return constant(x.data, dtype)
    if dtype == "bool":
        return x != 0
    if x.is_float and dtype not in FLOATS:
        return _saturated(x, dtype)
    return Expr("convert", dtype, (x,))


def _saturated(x: Expr, dtype: str) -> Expr:
    lowest, highest = INTEGER_RANGE[dtype].start, INTEGER_RANGE[dtype].stop - 1
    number = select(x == x, x, 0) if lowest else x
    raised = select(number > lowest, number, lowest)
    if constant(highest, x.dtype).data == highest:
        return Expr("convert", dtype, (select(raised < highest, raised, highest),))
    # As a float, the highest integer has rounded up to one that does not fit.
    return select(x >= highest, highest, Expr("convert", dtype, (select(x >= highest, 0, raised),)))


def _round_to_odd(x: Expr) -> Expr:
    """A float32 that rounds to a 16-bit float just as the float64 `x` would."""
    bits, dropped = bitcast(x, "int64"), 2**40 - 1
    return convert(bitcast((bits | ((bits & dropped) + dropped)) & ~dropped, "float64"), "float32")


def bitcast(x: Expr, dtype: str) -> Expr:
    """The bits of `x` read as `dtype`. The bits of a 16-bit float are the low half of an int32."""
    return Expr("bitcast", dtype, (x,))


def eager_arguments(expr: Expr) -> tuple[Expr, ...]:
    """Those that are always computed: all but the lazy one of a `branch`."""
    return expr.args[::2] if expr.op == "branch" else expr.args


def walk(
    roots: Iterable[Expr],
    known: Container[Expr] = (),
    children: Callable[[Expr], tuple[Expr, ...]] = operator.attrgetter("args"),
) -> Iterator[Expr]:
    """Each expression under `roots` that is not `known`, once, after those that it uses."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, is_ready = stack.pop()
        if is_ready:
            yield expr
        elif expr not in seen and expr not in known:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((arg, False) for arg in reversed(children(expr)))


def substitute(root: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    """`root` with `replace` applied to each leaf."""
    done: dict[Expr, Expr] = {}
    for expr in walk([root]):
        args = tuple(done[arg] for arg in expr.args)
        done[expr] = Expr(expr.op, expr.dtype, args, expr.data) if args else replace(expr)
    return done[root]
