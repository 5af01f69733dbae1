"""`Writer`: the lines of one C function, and how every dialect spells expressions and loops."""

from __future__ import annotations

import itertools
import math
import struct
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from tensorkit.core.dtypes import HALVES, ITEMSIZE
from tensorkit.functional.expression import Expr, eager_arguments, walk
from tensorkit.kernels import statements as st
from tensorkit.kernels.emulation import emulate
from tensorkit.kernels.target import Target

__all__ = ["TYPES", "Writer", "stored_type"]

TYPES = {
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "bool": "bool",
    **dict.fromkeys(HALVES, "unsigned short"),
}
_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_BITCASTS = {
    ("float32", "int32"): "float_as_int",
    ("int32", "float32"): "int_as_float",
    ("float64", "int64"): "double_as_longlong",
    ("int64", "float64"): "longlong_as_double",
}


def stored_type(dtype: str) -> str:
    """A stored bool may be any byte, which C's bool may not."""
    return TYPES["uint8" if dtype == "bool" else dtype]


def _literal(expr: Expr, prefix: str) -> str:
    if not expr.is_float:
        return f"({TYPES[expr.dtype]}){expr.data % 2**64}ULL" if expr.data < 0 else f"{expr.data}"
    if math.isfinite(expr.data):
        return f"{expr.data!r}{'f' * (expr.dtype == 'float32')}"
    (bits,) = struct.unpack("q", struct.pack("d", expr.data))
    return f"{prefix}longlong_as_double({bits}LL)"


class Writer:
    """`names` holds the C text of each expression, variable and memory that is in scope.

    A dialect has a method for each kind of statement, named after it. Its functions that read
    bits as another type begin with `prefix`, and `functions` names those that C's library lacks.
    """

    target: ClassVar[Target]
    prefix: ClassVar[str]
    functions: ClassVar[dict[str, str]]

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: ChainMap[Any, str] = ChainMap()
        self._numbers = itertools.count()
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def let(self, dtype: str, text: str) -> str:
        self.line(f"{TYPES[dtype]} {(name := self.new_name('v'))} = {text};")
        return name

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth, self.names = self._depth + 1, self.names.new_child()
        yield
        self._depth, self.names = self._depth - 1, self.names.parents
        self.line("}")

    def value(self, root: Expr) -> str:
        for expr in walk([root], self.names, eager_arguments):
            if expr not in self.names:
                self.names[expr] = self._compute(expr)
        return self.names[root]

    def _compute(self, expr: Expr) -> str:
        if (replacement := emulate(expr, self.target)) is not None:
            return self.value(replacement)
        if expr.op != "branch":
            return self.let(expr.dtype, self._spell(expr))
        condition, lazy, usual = expr.args
        result = self.let(expr.dtype, self.value(usual))
        with self.block(f"if ({self.value(condition)})"):
            self.line(f"{result} = {self.value(lazy)};")
        return result

    def _spell(self, expr: Expr) -> str:
        op, kind, args = expr.op, TYPES[expr.dtype], [self.names[arg] for arg in expr.args]
        if op == "constant":
            return _literal(expr, self.prefix)
        if not args:
            raise st.out_of_scope(expr)
        if op in ("shl", "shr"):
            args[1] = f"({args[1]} & {8 * ITEMSIZE[expr.dtype] - 1})"
        if op in ("add", "sub", "mul", "shl") and expr.dtype in ("int32", "int64"):
            # Only unsigned arithmetic wraps in C.
            return f"({kind})((unsigned {kind}){args[0]} {_OPERATORS[op]} {args[1]})"
        if op in _OPERATORS:
            return f"{args[0]} {_OPERATORS[op]} {args[1]}"
        if op in ("select", "neg"):
            return "{} ? {} : {}".format(*args) if op == "select" else f"-{args[0]}"
        dtypes = expr.args[0].dtype, expr.dtype
        if op == "bitcast" and dtypes in _BITCASTS:
            return f"{self.prefix}{_BITCASTS[dtypes]}({args[0]})"
        if op == "convert" and "float16" in dtypes:
            return f"{'to' if expr.dtype == 'float16' else 'from'}_half({args[0]})"
        if op in ("convert", "bitcast"):
            return f"({kind})({args[0]})"
        name = (
            expr.data if op == "library" else "fabs" if op == "abs" else self.functions.get(op, op)
        )
        return f"{name}{'f' * (expr.dtype == 'float32')}({', '.join(args)})"

    def statements(self, block: Sequence[st.Statement]) -> None:
        for statement in block:
            getattr(self, f"_on_{type(statement).__name__}")(statement)

    @contextmanager
    def counting(
        self, index: Expr, start: Expr, stop: Expr, step: Expr, pragma: str = ""
    ) -> Iterator[str]:
        i, (first, end, stride) = self.new_name("i"), map(self.value, (start, stop, step))
        if pragma:
            self.line(f"#pragma {pragma}")
        with self.block(f"for (long long {i} = {first}; {i} < {end}; {i} += {stride})"):
            self.names[index] = i
            yield i

    def _on_When(self, statement: st.When) -> None:
        with self.block(f"if ({self.value(statement.condition)})"):
            self.statements(statement.body)

    def _on_Poll(self, statement: st.Poll) -> None:
        """Only code that runs in the interpreter's process can be interrupted."""
