"""Renders functions of statements as a module of LLVM IR."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorkit.core.dtypes import ITEMSIZE
from tensorkit.functional.basic import at_most
from tensorkit.functional.expression import Expr, constant, select, substitute, walk
from tensorkit.kernels import statements as st
from tensorkit.kernels.analysis import contiguous_start, lanes_are_independent, with_effects_last
from tensorkit.kernels.cpu import access, host
from tensorkit.kernels.cpu.frame import Frame
from tensorkit.kernels.cpu.writer import METADATA, Writer, llvm_type
from tensorkit.kernels.target import Target

__all__ = ["render_module"]

# A lane loop shorter than this does not gain enough from aligned stores to pay for the head.
_ALIGN_FROM = 512


def render_module(functions: Sequence[host.Function], target: Target) -> str:
    declarations: dict[str, str] = {}
    bodies = [_Renderer(function, target, declarations).text() for function in functions]
    own = {function.name for function in functions}
    bits = 8 * target.vector_bytes
    attributes = (
        f'nounwind alignstack=64 "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    )
    return "\n".join(
        [
            f'target triple = "{target.triple}"',
            *bodies,
            *(text for name, text in declarations.items() if name not in own),
            f'attributes #0 = {{ {attributes} "no-builtins" }}',
            METADATA,
        ]
    )


class _Renderer(Writer):
    """One method for each kind of statement, named after it."""

    def __init__(
        self, function: host.Function, target: Target, declarations: dict[str, str]
    ) -> None:
        super().__init__(target, declarations)
        self.function = function
        self.width = function.lanes * function.unroll
        self._cells: dict[st.Cell, tuple[str, str | None]] = {}
        self._exits: list[str] = []
        self._aligned: st.Store | None = None

    def text(self) -> str:
        arguments = {each: f"%a{index}" for index, each in enumerate(self.function.arguments)}
        self.names.update(arguments)
        self._statements(self.function.body)
        signature = ", ".join(f"i64 {name}" for name in arguments.values())
        head = [f"define i64 @{self.function.name}({signature}) #0 {{", "entry:"]
        return "\n".join([*head, *self.allocations, *self.lines, "  ret i64 0", "}"])

    def _statements(self, block: st.Block) -> None:
        for statement in block:
            getattr(self, f"_on_{type(statement).__name__}")(statement)

    def _leaf(self, name: str, dtype: str = "int64") -> Expr:
        """An expression that stands for a register."""
        self.names[leaf := Expr("register", dtype)] = name
        return leaf

    def _on_Bind(self, statement: st.Bind) -> None:
        self.names[statement.result] = self.value(statement.value)

    def _on_Load(self, statement: st.Load) -> None:
        self.names[statement.result] = access.load(self, statement)

    def _on_Store(self, statement: st.Store) -> None:
        access.store(self, statement, is_aligned=statement is self._aligned)

    def _on_Scratch(self, statement: st.Scratch) -> None:
        pointer = self.allocate("i8", max(2, statement.size * ITEMSIZE[statement.memory.dtype]))
        self.names[statement.memory.address] = self.let(f"ptrtoint ptr {pointer} to i64")

    def _cell(self, cell: st.Cell) -> tuple[str, str]:
        if cell not in self._cells:
            raise ValueError("kernel: a variable is used outside the phase that made it")
        return llvm_type(cell.dtype, self.width * cell.varying), self._cells[cell][0]

    def _on_Declare(self, statement: st.Declare) -> None:
        cell = statement.cell
        pointer = self.allocate(llvm_type(cell.dtype, self.width * cell.varying))
        self._cells[cell] = pointer, self.mask
        self._on_Assign(st.Assign(cell, statement.value))

    def _on_Assign(self, statement: st.Assign) -> None:
        kind, pointer = self._cell(statement.cell)
        value = self.value(statement.value, as_vector=statement.cell.varying)
        if self.mask and self.mask != self._cells[statement.cell][1]:
            old, mask = self.let(f"load {kind}, ptr {pointer}"), llvm_type("bool", self.width)
            value = self.let(f"select {mask} {self.mask}, {kind} {value}, {kind} {old}")
        self.do(f"store {kind} {value}, ptr {pointer}")

    def _on_Read(self, statement: st.Read) -> None:
        self.names[statement.result] = self.let(
            "load {}, ptr {}".format(*self._cell(statement.cell))
        )

    def _on_When(self, statement: st.When) -> None:
        with self.only_if(self.value(statement.condition)):
            self._statements(statement.body)

    def _counter(self, start: Expr) -> str:
        pointer = self.allocate("i64")
        self._set(pointer, start)
        return pointer

    def _set(self, counter: str, value: Expr) -> None:
        self.do(f"store i64 {self.value(value)}, ptr {counter}")

    def _get(self, counter: str) -> Expr:
        return self._leaf(self.let(f"load i64, ptr {counter}"))

    @contextmanager
    def _while_below(self, counter: str, stop: Expr, rounds: int = 32) -> Iterator[Expr]:
        """A loop that tests at its end, behind one test in front. The body moves the counter.

        LLVM gives registers to the loops that it expects to make the most `rounds`.
        """
        with self.only_if(self.value(self._get(counter) < stop)):
            again, after = self.label(), self.label()
            self.jump(again)
            yield self._get(counter)
            goes_on = self.value(self._get(counter) < stop)
            weights = f'!{{!"branch_weights", i32 {rounds - 1}, i32 1}}'
            self.do(f"br i1 {goes_on}, label %{again}, label %{after}, !prof {weights}")
            self.begin(after)

    def _on_Loop(self, loop: st.Loop) -> None:
        counter = self._counter(loop.start)
        accumulators = sum(isinstance(each, st.Assign) for each in loop.body)
        with self._while_below(counter, loop.stop, 32 * max(1, accumulators) ** 2) as index:
            self.names[loop.index] = self.names[index]
            self._statements(loop.body)
            self._set(counter, index + loop.step)

    def _on_LaneLoop(self, loop: st.LaneLoop) -> None:
        """Masked steps up to an edge, then whole steps, then masked steps up to the end.

        The first edge is where the stores become aligned. Both runs of masked steps are the same
        code, and are one register wide if no lane carries a value through the loop.
        """
        is_free = lanes_are_independent(loop)
        length = loop.stop - loop.start
        counter = self._counter(loop.start)
        if is_free and length.op == "constant":
            rest = max(length.data, 0) % self.width
            if length.data >= self.width:
                with self._while_below(counter, loop.stop - rest) as base:
                    self._lane_step(loop, base, self.width, None)
                    self._set(counter, base + self.width)
            if rest:
                self._lane_step(loop, loop.stop - rest, rest, None)
            return
        aligned = self._first_contiguous_store(loop) if is_free else None
        edge = self._counter(loop.start + self._head(loop, aligned) if aligned else loop.start)
        width = self.function.lanes if is_free else self.width
        with self._while_below(counter, loop.stop, rounds=2):
            end = self._get(edge)
            with self._while_below(counter, end, rounds=2) as base:
                count = at_most(end - base, width)
                self._lane_step(loop, base, width, count)
                self._set(counter, base + count)
            self._set(edge, loop.stop)
            self._whole_steps(loop, counter, aligned, edge)

    def _whole_steps(
        self, loop: st.LaneLoop, counter: str, aligned: st.Store | None, edge: str
    ) -> None:
        """A step that meets a rare value moves `edge` past itself and leaves, for the masked steps
        to do it again. That keeps rare code, and the registers it needs, out of this loop."""
        retreat, after = self.label(), self.label()
        body = with_effects_last(loop.body)
        self._aligned, self.retreat = aligned, None if body is None else retreat
        # Fetching ahead speeds a loop that only reads by a third, and slows one that also writes.
        self.prefetches = not any(isinstance(each, st.Store) for each in st.nested(loop.body))
        with self._while_below(counter, loop.stop - (self.width - 1)) as base:
            self._lane_step(
                dataclasses.replace(loop, body=body or loop.body), base, self.width, None
            )
            self._set(counter, base + self.width)
        self._aligned, self.retreat, self.prefetches = None, None, False
        self.jump(after, then=retreat)
        with self.scope():
            self._set(edge, self._get(counter) + self.width)
        self.jump(after)

    def _lane_step(self, loop: st.LaneLoop, base: Expr, width: int, count: Expr | None) -> None:
        first = self.value(base)
        with self.lanes(width, count):
            self.names[loop.base] = first
            self._statements(loop.body)

    def _first_contiguous_store(self, loop: st.LaneLoop) -> st.Store | None:
        """The first store that moves along with the loop and whose start is known before it."""
        for each in loop.body:
            if not isinstance(each, st.Store):
                continue
            first = contiguous_start(each.offset)
            if first is not None and contiguous_start(first, loop.base) is not None:
                needed = [first, each.memory.address] + (
                    [] if each.stream is None else [each.stream]
                )
                leaves = [e for e in walk(needed, self.names) if not e.args]
                if all(leaf is loop.base or leaf.op == "constant" for leaf in leaves):
                    return each
        return None

    def _head(self, loop: st.LaneLoop, store: st.Store) -> Expr:
        """How many elements come before the first one that `store` writes aligned."""
        first, itemsize = contiguous_start(store.offset), ITEMSIZE[store.memory.dtype]
        assert first is not None
        offset = substitute(first, lambda leaf: loop.start if leaf is loop.base else leaf)
        address = store.memory.address + offset * itemsize
        length = loop.stop - loop.start
        is_worthwhile = length >= _ALIGN_FROM
        if store.stream is not None:
            is_worthwhile = is_worthwhile | store.stream
        head = -address % min(64, self.width * itemsize) // itemsize
        return select(is_worthwhile, at_most(head, length), constant(0, "int64"))

    def _on_ReduceLanes(self, statement: st.ReduceLanes) -> None:
        value, width = self.value(statement.value, as_vector=True), self.width
        dtype = statement.value.dtype
        while width > 1:
            halves, width = self.halves(value, dtype, width), width // 2
            with self.lanes(width):
                self.names[statement.left], self.names[statement.right] = halves
                value = self.value(statement.combined, as_vector=True)
        self.names[statement.result] = self.let(
            f"extractelement {llvm_type(dtype, 1)} {value}, i32 0"
        )

    def _on_TransposeLanes(self, statement: st.TransposeLanes) -> None:
        """Swaps the off-diagonal blocks of every square of side 2, then of side 4, and so on."""
        rows = [self.value(row, as_vector=True) for row in statement.rows]
        width, kind, side = self.width, self.type_of(statement.results[0]), 1
        while side < width:
            upper = [width + lane - side if lane & side else lane for lane in range(width)]
            lower = [width + lane if lane & side else lane + side for lane in range(width)]
            rows = [
                self.shuffle(
                    kind, rows[row & ~side], rows[row | side], lower if row & side else upper
                )
                for row in range(width)
            ]
            side *= 2
        self.names.update(zip(statement.results, rows, strict=True))

    def _on_Barrier(self, statement: st.Barrier) -> None:
        """The lanes of a vector are always in step."""

    def _on_Refuse(self, statement: st.Refuse) -> None:
        with self.only_if(self.any_lane(statement.condition), rarely=True):
            # The flag is the first word of the frame, which is a phase's first argument.
            flag = self.let("inttoptr i64 %a0 to ptr")
            self.do(f"store atomic i64 1, ptr {flag} monotonic, align 8")

    def _on_Poll(self, statement: st.Poll) -> None:
        h, frame = host.HostBuilder(self.target), self.function.arguments[0]
        block: st.Block = []
        h.open_blocks.append(block)
        h.return_if(h.call(h.words(frame)[Frame.SHOULD_STOP], frame))
        self._statements(block)

    def _on_Instruction(self, statement: host.Instruction) -> None:
        arguments, last = list(map(self.value, statement.arguments)), ""
        for template in statement.templates[:-1]:
            last = self.let(template.format(*arguments, last=last))
        self._finish(statement.result, statement.templates[-1].format(*arguments, last=last))

    def _on_Call(self, statement: host.Call) -> None:
        result = "void" if statement.result is None else self.type_of(statement.result)
        arguments = [(self.type_of(each), self.value(each)) for each in statement.arguments]
        if isinstance(statement.function, str):
            returned = self.call(statement.function, result, arguments)
            if statement.result is not None:
                self.names[statement.result] = returned
            return
        pointer = self.let(f"inttoptr i64 {self.value(statement.function)} to ptr")
        listed = ", ".join(" ".join(each) for each in arguments)
        self._finish(statement.result, f"call {result} {pointer}({listed})")

    def _finish(self, result: Expr | None, instruction: str) -> None:
        if result is None:
            self.do(instruction)
        else:
            self.names[result] = self.let(instruction)

    def _on_Repeat(self, loop: host.Repeat) -> None:
        again = self.label()
        self._exits.append(self.label())
        self.jump(again)
        with self.scope():
            self._statements(loop.body)
        self.jump(again, then=self._exits.pop())

    def _on_Leave(self, statement: host.Leave) -> None:
        self.jump(self._exits[-1], then=self.label())

    def _on_Return(self, statement: host.Return) -> None:
        self.do(f"ret i64 {self.value(statement.value)}")
        self.begin(self.label())
