"""Renders a kernel as CUDA C that needs no header.

Each phase is one `__global__` function. A task's lanes are threads, laid out as `Grid` says.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from tensorkit.core.alignment import align_up
from tensorkit.core.dtypes import ITEMSIZE
from tensorkit.functional.basic import at_least
from tensorkit.functional.expression import Expr, convert
from tensorkit.kernels import statements as st
from tensorkit.kernels.analysis import contiguous_start
from tensorkit.kernels.c.writer import TYPES, Writer, stored_type
from tensorkit.kernels.cuda.batching import PACK_HELPERS, Batch, plan_batch
from tensorkit.kernels.cuda.grid import Grid, shared_array
from tensorkit.kernels.language import as_index
from tensorkit.kernels.target import CUDA, WARP

__all__ = ["Entry", "Rendered", "render_cuda"]

# NVIDIA's header for float16 is slow to read.
_HELPERS = {
    "from_half": """\
__device__ inline float from_half(unsigned short x) {
  float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
}""",
    "to_half": """\
__device__ inline unsigned short to_half(float x) {
  unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}""",
    **PACK_HELPERS,
}
# NVRTC can hang while it unrolls a loop that holds others.
_ROLLED = "unroll 1"


@dataclass(frozen=True)
class Entry:
    """The function of a phase. It takes the kernel's parameters at `positions`; then, if it
    `refuses`, an int that it sets to refuse; then, if its grid spills, scratch for each block."""

    name: str
    grid: Grid
    positions: tuple[int, ...]
    refuses: bool


@dataclass(frozen=True)
class Rendered:
    source: str
    entries: tuple[Entry, ...]


def render_cuda(code: st.KernelCode) -> Rendered:
    phases = [_Renderer(code, number) for number in range(len(code.phases))]
    body = "\n\n".join(each.text for each in phases)
    helpers = [text for name, text in _HELPERS.items() if name in body]
    source = "\n\n".join([f"// {code.name}", *helpers, body]) + "\n"
    return Rendered(source, tuple(each.entry for each in phases))


class _Renderer(Writer):
    target, prefix = CUDA, "__"
    functions: ClassVar[dict[str, str]] = {"mul_add": "fma"}

    def __init__(self, code: st.KernelCode, number: int) -> None:
        super().__init__()
        phase = code.phases[number]
        self._grid, self._width = Grid.of(phase), phase.width
        self._is_divergent, self._spilled = False, 0
        self._deferred: dict[st.Statement, str] = {}
        for position, each in enumerate(code.parameters):
            self.names[each] = f"p{position}"
            if isinstance(each, st.Memory) and each.is_number:
                self.names[each.address] = f"p{position}"
        inner = list(st.nested(phase.body))
        refuses = any(isinstance(each, st.Refuse) for each in inner)
        self._stored = stored = {each.memory for each in inner if isinstance(each, st.Store)}
        self._tasks(phase, refuses)

        body = "\n".join(self.lines)
        positions = tuple(sorted({int(each) for each in re.findall(r"\bp(\d+)\b", body)}))
        parameters = [f"{_parameter_type(code.parameters[i], stored)} p{i}" for i in positions]
        parameters += ["int* stop"] * refuses + ["unsigned char* spill"] * self._grid.spills
        self.entry = Entry(f"phase{number}", self._grid, positions, refuses)
        # Without the 1, the assembler saves registers by spilling and by taking loads in turn.
        head = f'extern "C" __global__ void __launch_bounds__({self._width * self._grid.tasks}, 1)'
        self.text = f"{head} {self.entry.name}({', '.join(parameters)}) {{\n{body}\n}}"

    def _tasks(self, phase: st.Phase, refuses: bool) -> None:
        self.names[st.LANE] = "lane"
        # The remainder changes nothing, but tells the compiler the range.
        self.line(f"const long long lane = threadIdx.x % {self._width};")
        members = f"{2 ** min(self._width, WARP) - 1:#x}u"
        shift = f" << threadIdx.y * {self._width} % {WARP}" * (self._width < WARP)
        self.line(f"const unsigned members = {members}{shift};")
        if refuses:
            self.line("bool refused = false;")
        extents = [at_least(extent, 0) for extent in phase.extents]
        count, tasks = self.value(math.prod(extents, start=as_index(1))), self._grid.tasks
        first, step = f"blockIdx.x * {tasks}LL + threadIdx.y", f"gridDim.x * {tasks}LL"
        with self.block(f"for (long long task = {first}; task < {count}; task += {step})"):
            rest = "task"
            for index, extent in reversed(list(zip(phase.indices, extents, strict=True))[1:]):
                above = self.let("int64", f"{rest} / {self.value(extent)}")
                self.names[index] = self.let("int64", f"{rest} - {above} * {self.value(extent)}")
                rest = above
            self.names.update(dict.fromkeys(phase.indices[:1], rest))
            self.statements(phase.body)
            if self._grid.scratch_bytes:
                self._barrier()
        if refuses:
            self.line("if (refused) *stop = 1;")

    def _barrier(self) -> None:
        if self._width > 1:
            self.line("__syncthreads();" if self._width > WARP else "__syncwarp(members);")

    def _shared(self, statement: st.Statement) -> str:
        """A pointer to the array that this task's lanes share for `statement`."""
        needed = shared_array(statement, self._width)
        assert needed is not None
        (dtype, size), name = needed, self.new_name("s")
        kind = stored_type(dtype)
        if self._grid.spills:
            start = f"blockIdx.x * {self._grid.scratch_bytes}LL + {self._spilled}"
            self.line(f"{kind}* {name} = ({kind}*)(spill + {start});")
            self._spilled += align_up(size * ITEMSIZE[dtype], 16)
        else:
            self.line(f"__shared__ {kind} {name}_all[{self._grid.tasks}][{size}];")
            self.line(f"{kind}* {name} = {name}_all[threadIdx.y];")
        return name

    def _element(self, access: st.Load | st.Store) -> str:
        if access.memory.is_number:
            return self.value(convert(access.memory.address, access.memory.dtype))
        return f"{self.names[access.memory]}[{self.value(access.offset)}]"

    def _on_Load(self, statement: st.Load) -> None:
        element = self._deferred.get(statement) or self._element(statement)
        self.names[statement.result] = self.let(statement.result.dtype, element)
        # All lanes must read an element that they share before any goes on to change it.
        if statement.memory in self._stored and not (
            statement.offset.varying or self._is_divergent
        ):
            self._barrier()

    def _on_Store(self, statement: st.Store) -> None:
        element = self._deferred.get(statement) or self._element(statement)
        text = f"{element} = {self.value(statement.value)};"
        if statement.offset.varying or self._is_divergent:
            self.line(text)
            return
        # All lanes must see an element that they share change at the same point.
        self._barrier()
        self.line(f"if (lane == 0) {text}")
        self._barrier()

    def _on_Scratch(self, statement: st.Scratch) -> None:
        self.names[statement.memory] = self._shared(statement)

    def _on_Declare(self, statement: st.Declare) -> None:
        self.names[statement.cell] = self.let(statement.cell.dtype, self.value(statement.value))

    def _on_Assign(self, statement: st.Assign) -> None:
        self.line(f"{self.names[statement.cell]} = {self.value(statement.value)};")

    def _on_Read(self, statement: st.Read) -> None:
        self.names[statement.result] = self.let(statement.cell.dtype, self.names[statement.cell])

    def _on_Loop(self, loop: st.Loop) -> None:
        is_outer = any(hasattr(each, "body") for each in loop.body)
        with self.counting(loop.index, loop.start, loop.stop, loop.step, _ROLLED * is_outer):
            self.statements(loop.body)

    def _on_LaneLoop(self, loop: st.LaneLoop) -> None:
        batch = plan_batch(loop, self._width)
        # Packs hand a thread other lanes' elements.
        if batch.pack > 1:
            self._barrier()
        self._is_divergent = True
        if batch.size > 1:
            self._batched(loop, batch)
        else:
            with self.counting(loop.base, loop.start, loop.stop - st.LANE, as_index(self._width)):
                self.statements(loop.body)
        self._is_divergent = False
        if batch.pack > 1:
            self._barrier()

    def _batched(self, loop: st.LaneLoop, batch: Batch) -> None:
        """A batch is `whole` if it needs no mask and, where it has packs, is aligned for them."""
        width, span = self._width, self._width * batch.size
        accesses: list[st.Load | st.Store] = [*batch.loads, *batch.stores]
        is_aligned = "true"
        if batch.pack > 1:
            is_aligned = self.let("bool", "true")
            with self.block():
                self.names[loop.base] = self.value(loop.start)
                for each in accesses:
                    nbytes = batch.pack * ITEMSIZE[each.memory.dtype]
                    address = f"(unsigned long long)({self._first_address(each)})"
                    self.line(f"{is_aligned} &= {address} % {nbytes} == 0;")
        stop = self.value(loop.stop)
        bounds = loop.start, loop.stop, as_index(span)
        with self.counting(Expr("batch", "int64"), *bounds, _ROLLED) as base:
            self.line(
                f"const int left = ({stop} - {base} < {span} ? {stop} - {base} : {span}) - lane;"
            )
            self.line(f"const bool whole = {is_aligned} && {stop} - {base} >= {span};")
            arrays = {each: self.new_name("a") for each in accesses}
            for each, array in arrays.items():
                self.line(f"{stored_type(each.memory.dtype)} {array}[{batch.size}];")
            self._deferred = {each: f"{array}[u]" for each, array in arrays.items()}

            self._move(loop, batch, base, {each: arrays[each] for each in batch.loads})
            shift = f"u * {width}"
            if batch.pack > 1:
                packed = f"u / {batch.pack} * {batch.pack * width} + u % {batch.pack}"
                shift = f"(whole ? {packed} + lane * {batch.pack - 1} : {shift})"
            # What only fills the arrays may as well run past the end, without a branch.
            is_harmless = all(each in arrays for each in loop.body)
            with (
                self._iterations(loop, batch, f"{base} + {shift}"),
                self.block("" if is_harmless else f"if (whole || u * {width} < left)"),
            ):
                self.statements(loop.body)
            self._move(loop, batch, base, {each: arrays[each] for each in batch.stores})
            self._deferred = {}

    @contextmanager
    def _iterations(self, loop: st.LaneLoop, batch: Batch, base: str) -> Iterator[None]:
        self.line("#pragma unroll")
        with self.block(f"for (int u = 0; u < {batch.size}; ++u)"):
            self.names[loop.base] = self.let("int64", base)
            yield

    def _first_address(self, access: st.Load | st.Store) -> str:
        start = contiguous_start(access.offset)
        assert start is not None
        return f"{self.names[access.memory]} + {self.value(start)}"

    def _move(
        self, loop: st.LaneLoop, batch: Batch, base: str, arrays: dict[st.Load | st.Store, str]
    ) -> None:
        """Fills the arrays of a batch's loads, or empties those of its stores."""
        if not arrays:
            return
        # The branch also keeps the loads together: the assembler would move each to its first use.
        with self.block("if (whole)"):
            self.names[loop.base] = base
            for each, array in arrays.items():
                if batch.pack > 1:
                    verb = "load" if isinstance(each, st.Load) else "store"
                    address = self._first_address(each)
                    self.line(f"{verb}_packs<{self._width}, {batch.pack}>({array}, {address});")
                else:
                    self._move_each(loop, batch, base, each, "true")
        with self.block("else"):
            for each in arrays:
                self._move_each(loop, batch, base, each, f"u * {self._width} < left")

    def _move_each(
        self, loop: st.LaneLoop, batch: Batch, base: str, access: st.Load | st.Store, mask: str
    ) -> None:
        with self._iterations(loop, batch, f"{base} + u * {self._width}"):
            # An offset may come from an earlier load.
            self.names.update({load.result: self._deferred[load] for load in batch.loads})
            held, element = self._deferred[access], self._element(access)
            if isinstance(access, st.Load):
                self.line(f"{held} = {mask} ? {element} : 0;")
            else:
                self.line(f"if ({mask}) {element} = {held};")

    def _fold_by_shuffles(self, statement: st.ReduceLanes, total: str, count: int) -> None:
        """Leaves each run of `count` threads holding the fold of their values of `total`."""
        dtype = statement.value.dtype
        while count := count // 2:
            with self.block():
                other = self.let(dtype, f"__shfl_xor_sync(members, {total}, {count})")
                # Both lanes of a pair combine in the same order, so all end with the same bits.
                for leaf, first in ((statement.left, "!="), (statement.right, "==")):
                    choice = f"(lane & {count}) {first} 0 ? {other} : {total}"
                    self.names[leaf] = self.let(dtype, choice)
                self.line(f"{total} = {self.value(statement.combined)};")

    def _on_ReduceLanes(self, statement: st.ReduceLanes) -> None:
        total = self.let(statement.value.dtype, self.value(statement.value))
        self._fold_by_shuffles(statement, total, min(self._width, WARP))
        if (warps := self._width // WARP) > 1:
            totals = self._shared(statement)
            self._barrier()
            self.line(f"if (lane % {WARP} == 0) {totals}[lane / {WARP}] = {total};")
            self._barrier()
            self.line(f"{total} = {totals}[lane % {warps}];")
            self._fold_by_shuffles(statement, total, warps)
        self.names[statement.result] = total

    def _on_TransposeLanes(self, statement: st.TransposeLanes) -> None:
        tile, pitch = self._shared(statement), self._width + 1
        self._barrier()
        for row, value in enumerate(statement.rows):
            self.line(f"{tile}[{row * pitch} + lane] = {self.value(value)};")
        self._barrier()
        for column, result in enumerate(statement.results):
            self.names[result] = self.let(result.dtype, f"{tile}[lane * {pitch} + {column}]")

    def _on_Barrier(self, statement: st.Barrier) -> None:
        self._barrier()

    def _on_Refuse(self, statement: st.Refuse) -> None:
        self.line(f"refused |= {self.value(statement.condition)};")


def _parameter_type(parameter: Expr | st.Memory, stored: set[st.Memory]) -> str:
    if isinstance(parameter, Expr):
        return TYPES[parameter.dtype]
    if parameter.is_number:
        return TYPES[parameter.address.dtype]
    return f"{'const ' * (parameter not in stored)}{stored_type(parameter.dtype)}*"
