"""Renders one launch as a function of C99, with its sizes and numbers written in.

Where a task has several lanes, each run of statements is a loop over them, which the C compiler
may vectorise. What differs between them is kept in arrays from one loop to the next.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tensorkit.core.dtypes import ITEMSIZE
from tensorkit.functional.expression import Expr, constant
from tensorkit.kernels import statements as st
from tensorkit.kernels.analysis import folded
from tensorkit.kernels.c.runs import Run, in_runs
from tensorkit.kernels.c.writer import TYPES, Writer, stored_type
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.language import as_index
from tensorkit.kernels.operand import Operand
from tensorkit.kernels.target import C99

__all__ = ["PRELUDE", "Rendered", "render_c"]

# What the functions need before them. Several files may be included in one.
PRELUDE = """\
#include <math.h>
#include <stdbool.h>
#include <string.h>

#ifndef TENSORKIT_PRELUDE
#define TENSORKIT_PRELUDE
#if defined __FAST_MATH__ || __FINITE_MATH_ONLY__
#error "this file needs IEEE arithmetic; compile it without -ffast-math"
#endif
typedef char tk_needs_int32_and_float64[sizeof(int) == 4 && sizeof(double) == 8 ? 1 : -1];

#define TK_BITCAST(name, from, to) \\
  static inline to name(from x) { to y; memcpy(&y, &x, sizeof y); return y; }
TK_BITCAST(tk_float_as_int, float, int)
TK_BITCAST(tk_int_as_float, int, float)
TK_BITCAST(tk_double_as_longlong, double, long long)
TK_BITCAST(tk_longlong_as_double, long long, double)

#if defined __GNUC__ && __GNUC__ >= 8
#define TK_UNROLL _Pragma("GCC unroll 8")
#else
#define TK_UNROLL
#endif

#ifdef FP_FAST_FMAF
#define tk_mul_addf fmaf
#else
#define tk_mul_addf(a, b, c) ((a) * (b) + (c))
#endif
#ifdef FP_FAST_FMA
#define tk_mul_add fma
#else
#define tk_mul_add(a, b, c) ((a) * (b) + (c))
#endif
#endif
"""


@dataclass(frozen=True)
class Rendered:
    """A function that takes the addresses of `operands`, and gives 1 if it refuses, else 0."""

    name: str
    parameters: str
    body: str
    operands: list[Operand]
    stack_bytes: int


def render_c(launch: Launch) -> Rendered:
    code, writer = launch.code(C99), _Renderer()
    memories = writer.bind(dict(zip(code.parameters, launch.values(), strict=True)))
    for phase in code.phases:
        writer.phase(phase)
    body = "\n".join([*writer.lines, "  return 0;"])
    inner = [each for phase in code.phases for each in st.nested(phase.body)]
    stored = {each.memory for each in inner if isinstance(each, st.Store)}
    mentioned = set(re.findall(r"\bp\d+\b", body))
    used = [each for each in memories if writer.names[each] in mentioned]
    parameters = [
        f"{'const ' * (each not in stored)}{stored_type(each.dtype)} *{writer.names[each]}"
        for each in used
    ]
    operands = [memories[each] for each in used]
    return Rendered(code.name, ", ".join(parameters) or "void", body, operands, writer.stack_bytes)


class _Known(str):
    """The text of an integer whose value is known."""

    number: int

    @classmethod
    def of(cls, number: int, dtype: str = "int64") -> _Known:
        suffix = "LL" * (dtype == "int64")
        # C has no negative literals, so the least number needs two steps.
        known = cls(f"{number}{suffix}" if number >= 0 else f"(-{-number - 1}{suffix} - 1)")
        known.number = number
        return known


def _number(text: str) -> int | None:
    return text.number if isinstance(text, _Known) else None


class _Renderer(Writer):
    target, prefix = C99, "tk_"
    functions: ClassVar[dict[str, str]] = {"mul_add": "tk_mul_add"}

    def __init__(self) -> None:
        super().__init__()
        self.stack_bytes = 0
        # The lanes of a task, and how many of them are at work.
        self._width, self._count = 1, "1"
        # In a loop over the lanes, the flags that note a rare value and a refusal.
        self._rare: str | None = None
        self._refused: str | None = None

    def bind(self, values: dict[Any, Any]) -> dict[st.Memory, Operand]:
        """Names the parameters, and gives those that are not written in."""
        memories = {x: value for x, value in values.items() if isinstance(x, st.Memory)}
        for each, value in values.items():
            is_memory = each in memories
            text = self.new_name("p") if is_memory else self.value(constant(value, each.dtype))
            self.names[each] = text
        return memories

    def _compute(self, expr: Expr) -> str:
        """Works out what is known of integers, which removes the code that these sizes skip."""
        if expr.op == "constant" and not expr.is_float:
            return _Known.of(expr.data, expr.dtype)
        if expr.op == "branch" and self._rare:
            self.line(f"{self._rare} |= {self.value(expr.args[0])};")
            return self.value(expr.args[2])
        if expr.op == "branch" or not expr.args:
            return super()._compute(expr)
        texts = [self.names[each] for each in expr.args]
        numbers: list[Any] = list(map(_number, texts))
        if None not in numbers and (found := folded(expr, numbers)) is not None:
            return _Known.of(found, expr.dtype)
        if expr.op == "select" and numbers[0] is not None:
            return texts[1 if numbers[0] else 2]
        if expr.op in ("mul", "and") and 0 in numbers:
            return _Known.of(0, expr.dtype)
        if expr.op in ("add", "mul") and (neutral := int(expr.op == "mul")) in numbers:
            return texts[1 - numbers.index(neutral)]
        return super()._compute(expr)

    def phase(self, phase: st.Phase) -> None:
        self._width, self._count = phase.width, _Known.of(phase.width)
        self.names[st.LANE] = "lane" if phase.width > 1 else _Known.of(0)
        body = phase.body
        for index, extent in reversed(list(zip(phase.indices, phase.extents, strict=True))):
            body = [st.Loop(index, as_index(0), extent, as_index(1), body)]
        self.statements(body)

    def _on_Loop(self, loop: st.Loop) -> None:
        bounds = loop.start, loop.stop, loop.step
        numbers: list[Any] = [_number(self.value(each)) for each in bounds]
        if None in numbers or numbers[0] + numbers[2] < numbers[1]:
            with self.counting(loop.index, *bounds):
                self.statements(loop.body)
        elif numbers[0] < numbers[1]:
            with self.block():
                self.names[loop.index] = self.value(loop.start)
                self.statements(loop.body)

    def _on_When(self, statement: st.When) -> None:
        if _number(self.value(statement.condition)) != 0:
            super()._on_When(statement)

    def _on_LaneLoop(self, loop: st.LaneLoop) -> None:
        """The whole steps come apart from the last, so that the compiler knows their length."""
        width = self._width
        end = loop.stop - (width - 1) if width > 1 else loop.stop
        self._on_Loop(st.Loop(loop.base, loop.start, end, as_index(width), loop.body))
        rest = (loop.stop - loop.start) & (width - 1)
        if _number(count := self.value(rest)) != 0:
            self._count = count
            has_rest = (loop.start < loop.stop) & (rest != 0)
            last = st.Loop(loop.base, loop.stop - rest, loop.stop, as_index(width), loop.body)
            self._on_When(st.When(has_rest, [last]))
            self._count = _Known.of(width)

    def statements(self, block: Sequence[st.Statement]) -> None:
        super().statements(in_runs(list(block)) if self._width > 1 else block)

    def _lane_loops(self, count: str, *, is_hot: bool = True) -> Iterator[None]:
        """Blocks that go through `count` lanes between them. At -O2, a compiler vectorises only
        loops that leave no lane over."""
        spans: list[tuple[Any, Any]] = [(0, count)]
        if is_hot and (number := _number(count)) is not None:
            ends = sorted({0, number & -8, number & -4, number})
            spans = list(itertools.pairwise(ends))
        for first, end in spans:
            if is_hot and isinstance(end, int) and end - first > 8:
                self.line("TK_UNROLL")
            with self.block(f"for (long long lane = {first}; lane < {end}; ++lane)"):
                yield

    def _on_Run(self, run: Run) -> None:
        kept = {each: self._per_lane(each.dtype) for each in run.kept}
        for each in run.body:
            if isinstance(each, st.Declare):
                self.names[each.cell] = self._per_lane(each.cell.dtype)

        def compute(is_hot: bool) -> None:
            for _ in self._lane_loops(self._count, is_hot=is_hot):
                Writer.statements(self, run.body)
                for result, own in kept.items():
                    self.line(f"{own} = {self.names[result]};")

        refuses = bool(run.body) and isinstance(run.body[-1], st.Refuse)
        flag = self.let("int32", "0") if refuses or run.has_branches else None
        self._refused, self._rare = flag if refuses else None, None if refuses else flag
        if run.body:
            compute(is_hot=True)
        self._refused = self._rare = None
        if refuses:
            self.line(f"if ({flag}) return 1;")
        elif run.has_branches:
            with self.block(f"if ({flag})"):
                compute(is_hot=False)
        self.names.update(kept)
        for store in run.stores:
            for _ in self._lane_loops(self._count):
                self._on_Store(store)

    def _array(self, kind: str, dtype: str, size: int) -> str:
        self.line(f"{kind} {(name := self.new_name('a'))}[{max(size, 1)}];")
        self.stack_bytes += size * ITEMSIZE[dtype]
        return name

    def _per_lane(self, dtype: str) -> str:
        """A new variable, of which each lane has its own."""
        return f"{self._array(TYPES[dtype], dtype, self._width)}[{self.names[st.LANE]}]"

    def _on_Bind(self, statement: st.Bind) -> None:
        self.names[statement.result] = self.value(statement.value)

    def _on_Load(self, load: st.Load) -> None:
        element = f"{self.names[load.memory]}[{self.value(load.offset)}]"
        self.names[load.result] = self.let(load.result.dtype, element)

    def _on_Store(self, store: st.Store) -> None:
        offset, value = self.value(store.offset), self.value(store.value)
        self.line(f"{self.names[store.memory]}[{offset}] = {value};")

    def _on_Scratch(self, scratch: st.Scratch) -> None:
        dtype = scratch.memory.dtype
        self.names[scratch.memory] = self._array(stored_type(dtype), dtype, scratch.size)

    def _on_Declare(self, statement: st.Declare) -> None:
        cell = statement.cell
        if cell.varying and self._width > 1:
            self._on_Assign(statement)
        else:
            self.names[cell] = self.let(cell.dtype, self.value(statement.value))

    def _on_Assign(self, statement: st.Assign | st.Declare) -> None:
        self.line(f"{self.names[statement.cell]} = {self.value(statement.value)};")

    def _on_Read(self, statement: st.Read) -> None:
        self.names[statement.result] = self.let(statement.cell.dtype, self.names[statement.cell])

    def _on_ReduceLanes(self, statement: st.ReduceLanes) -> None:
        if (half := self._width) == 1:
            self.names[statement.result] = self.value(statement.value)
            return
        own = self._per_lane(statement.value.dtype)
        for _ in self._lane_loops(self._count):
            self.line(f"{own} = {self.value(statement.value)};")
        while half := half // 2:
            for _ in self._lane_loops(_Known.of(half)):
                self.names[statement.left] = own
                self.names[statement.right] = own.replace("lane", f"lane + {half}")
                self.line(f"{own} = {self.value(statement.combined)};")
        self.names[statement.result] = own.replace("lane", "0")

    def _on_TransposeLanes(self, statement: st.TransposeLanes) -> None:
        dtype, width, lane = statement.rows[0].dtype, self._width, self.names[st.LANE]
        square = self._array(TYPES[dtype], dtype, width * width)
        for _ in self._lane_loops(self._count):
            for row, value in enumerate(statement.rows):
                self.line(f"{square}[{row * width} + {lane}] = {self.value(value)};")
        for column, result in enumerate(statement.results):
            self.names[result] = f"{square}[{lane} * {width} + {column}]"

    def _on_Barrier(self, statement: st.Barrier) -> None:
        """All lanes finish each statement before any begins the next."""

    def _on_Refuse(self, statement: st.Refuse) -> None:
        condition = self.value(statement.condition)
        self.line(
            f"{self._refused} |= {condition};" if self._refused else f"if ({condition}) return 1;"
        )
