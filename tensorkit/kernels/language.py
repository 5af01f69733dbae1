"""The kernel language: Python that builds the loop nest of one task.

A kernel is a series of phases. Each phase is a grid of independent tasks, and each task is a group
of lanes: SIMD lanes on the CPU, and threads on the GPU. A value is the same in all lanes unless it
comes from a lane's own index.

The body of each `for` over a `Builder` method is not repeated: it records what the loop does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tensorkit.core.dtypes import ITEMSIZE, DTypeLike, computing_dtype, dtype_name
from tensorkit.core.errors import DTypeError
from tensorkit.core.shape import Shape
from tensorkit.functional.basic import at_most, quotient
from tensorkit.functional.expression import Expr, Scalar, as_expr, constant, convert, unify
from tensorkit.kernels import statements as st
from tensorkit.kernels.mistakes import require_same_round
from tensorkit.kernels.target import Target

__all__ = ["MAX_SCRATCH_BYTES", "Builder", "Tensor", "Variable", "as_index", "pieces"]

# Scratch lives on a thread's stack.
MAX_SCRATCH_BYTES = 256 * 1024
_ZERO = constant(0, "int64")


def as_index(value: Scalar) -> Expr:
    expr = as_expr(value)
    if expr.is_float:
        raise DTypeError(f"kernel: an index or a loop bound must be an integer, not {expr.dtype}")
    return convert(expr, "int64")


def pieces(extent: Expr, length: Scalar) -> Expr:
    """How many pieces of `length` cover `extent`."""
    return quotient(extent + length - 1, length)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor inside a kernel. Indexing all axes loads or stores; fewer select a part.

    16-bit floats load as float32, and a store converts to `dtype`. Indices are not checked.
    A tensor without `memory` holds the offsets that its strides give.
    """

    builder: Builder
    memory: st.Memory | None
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr = _ZERO
    is_writable: bool = True
    stream: Expr | None = None

    @property
    def dtype(self) -> str:
        return "int64" if self.memory is None else self.memory.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Tensor:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def at(self, *starts: Scalar) -> Tensor:
        """The tensor with its origin moved to these indices of its leading axes."""
        if len(starts) > self.ndim:
            raise IndexError(f"kernel: {len(starts)} indices for a tensor of rank {self.ndim}")
        offset = self.offset
        for start, stride in zip(starts, self.strides, strict=False):
            offset = offset + as_index(start) * stride
        return replace(self, offset=offset)

    def row(self, *indices: Scalar) -> Tensor:
        """The part at these indices of the leading axes, without those axes."""
        if any(type(each) is int and each < 0 for each in indices):
            raise IndexError("kernel: an index cannot be negative; count back from x.shape")
        taken = len(indices)
        return replace(self.at(*indices), shape=self.shape[taken:], strides=self.strides[taken:])

    def streaming(self, condition: Scalar) -> Tensor:
        """The tensor, with stores that bypass the caches if `condition` holds."""
        return replace(self, stream=convert(condition, "bool"))

    def __getitem__(self, indices: Any) -> Any:
        indices = indices if isinstance(indices, tuple) else (indices,)
        part = self.row(*indices)
        if part.ndim:
            return part
        if self.memory is None:
            return part.offset
        result = Expr("load", self.dtype, varying=part.offset.varying)
        self.builder.emit(st.Load(result, self.memory, part.offset))
        return convert(result, computing_dtype(self.dtype))

    def __setitem__(self, indices: Any, value: Scalar) -> None:
        indices = indices if isinstance(indices, tuple) else (indices,)
        if self.memory is None or not self.is_writable:
            raise ValueError("kernel: cannot store to an input; write to an output or to scratch")
        if len(indices) != self.ndim:
            raise IndexError(f"kernel: a store needs {self.ndim} indices, not {len(indices)}")
        offset, stored = self.row(*indices).offset, convert(value, self.dtype)
        if stored.varying and not offset.varying:
            raise ValueError(
                "kernel: the lanes would all store to one element; use k.reduce_lanes first"
            )
        self.builder.emit(st.Store(self.memory, offset, stored, self.stream))

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("kernel: a tensor cannot be iterated; loop with k.range or k.lanes")


class Variable:
    """A mutable scalar. Read and assign its `value`."""

    def __init__(self, builder: Builder, cell: st.Cell) -> None:
        self._builder, self._cell = builder, cell

    @property
    def value(self) -> Expr:
        result = Expr("variable", self._cell.dtype, varying=self._cell.varying)
        self._builder.emit(st.Read(result, self._cell))
        return result

    @value.setter
    def value(self, value: Scalar) -> None:
        assigned = convert(value, self._cell.dtype)
        if not self._cell.varying and (assigned.varying or self._builder.in_lane_loop):
            raise ValueError(
                "kernel: each lane would assign a variable that they all share; "
                "make it with per_lane=True"
            )
        self._builder.emit(st.Assign(self._cell, assigned))


class Builder:
    """The `k` that a kernel function receives. One that `is_wary` records each loop twice, to
    see that the rounds are alike."""

    lane = st.LANE

    def __init__(self, target: Target, *, is_wary: bool = False) -> None:
        self.target, self._is_wary, self.is_repeating = target, is_wary, False
        self.phases: list[st.Phase] = []
        self.default_lanes = target.lanes()
        self.in_lane_loop = False
        self.open_blocks: list[st.Block] = []
        self._scratch_bytes = 0

    @property
    def width(self) -> int:
        """The number of lanes in each task of the current phase."""
        return self.phases[-1].width

    def emit(self, statement: st.Statement) -> None:
        if not self.open_blocks:
            raise ValueError("kernel: loads, stores and loops belong inside `for ... in k.tasks()`")
        self.open_blocks[-1].append(statement)

    def tasks(
        self, *extents: Scalar, lanes: int | None = None, unroll: int = 1
    ) -> Iterator[tuple[Expr, ...]]:
        """A phase of independent tasks, one for each tuple of indices below `extents`.

        `lanes` defaults to the machine's width for the kernel's widest dtype. A task has `unroll`
        times as many, which gives the processor independent work to overlap.
        """
        if self.open_blocks:
            raise ValueError("kernel: k.tasks() cannot be nested; loop with k.range() inside it")
        indices = tuple(Expr("task", "int64") for _ in extents)
        phase = st.Phase(
            indices, tuple(map(as_index, extents)), lanes or self.default_lanes, unroll
        )
        if phase.width.bit_count() != 1 or not 0 < phase.width <= 256:
            raise ValueError(f"kernel: {phase.width} lanes is not a power of two up to 256")
        self.phases.append(phase)
        self._scratch_bytes = 0
        yield from self._rounds(phase.body, indices)

    def elements(self, *extents: Scalar) -> Iterator[tuple[Expr, ...]]:
        """A phase that gives each tuple of indices to one lane. The lanes lie along the last."""
        *outer, last = map(as_index, extents or (1,))
        piece = 4 * self.default_lanes
        for *indices, part in self.tasks(*outer, pieces(last, piece)):
            for i in self.lanes(part * piece, at_most((part + 1) * piece, last)):
                yield (*indices, i)[: len(extents)]

    def range(self, first: Scalar, stop: Scalar | None = None, step: Scalar = 1) -> Iterator[Expr]:
        """A serial loop, as Python's `range`. A step that is not a Python int must be positive."""
        if isinstance(step, int) and step < 0:
            start, end = _bounds(first, stop)
            yield from (start - done for done in self.range(0, start - end, -step))
            return
        loop = st.Loop(Expr("index", "int64"), *_bounds(first, stop), _shared(as_index(step)))
        if loop.step.op == "constant" and loop.step.data < 1:
            raise ValueError(f"kernel: the step of k.range cannot be {step}")
        self.emit(loop)
        yield from self._rounds(loop.body, loop.index)

    def lanes(self, first: Scalar, stop: Scalar | None = None) -> Iterator[Expr]:
        """A loop whose iterations are dealt out to the lanes. None runs past `stop`."""
        self._require_all_lanes("k.lanes")
        loop = st.LaneLoop(Expr("base", "int64"), *_bounds(first, stop))
        self.emit(loop)
        self.in_lane_loop = True
        yield from self._rounds(loop.body, loop.base + self.lane)
        self.in_lane_loop = False

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        """A block that runs only if `condition`, which all lanes share, is not zero."""
        statement = st.When(_shared(convert(condition, "bool")))
        self.emit(statement)
        yield from self._inside(statement.body, None)

    def _rounds(self, body: st.Block, value: Any) -> Iterator[Any]:
        scratch_before = self._scratch_bytes
        yield from self._inside(body, value)
        if self._is_wary and not self.is_repeating:
            self.is_repeating, self._scratch_bytes = True, scratch_before
            again: st.Block = []
            yield from self._inside(again, value)
            self.is_repeating = False
            require_same_round(body, again)

    def _inside(self, body: st.Block, value: Any) -> Iterator[Any]:
        self.open_blocks.append(body)
        yield value
        self.open_blocks.pop()

    def variable(
        self, value: Scalar, dtype: DTypeLike = None, *, per_lane: bool = False
    ) -> Variable:
        """A variable. Each lane has its own if asked, and if it is made in a lane loop."""
        name = as_expr(value).dtype if dtype is None else dtype_name(dtype, "k.variable")
        initial = convert(value, computing_dtype(name))
        cell = st.Cell(initial.dtype, per_lane or initial.varying or self.in_lane_loop)
        self.emit(st.Declare(cell, initial))
        return Variable(self, cell)

    def scratch(self, shape: Any, dtype: DTypeLike) -> Tensor:
        """A C-ordered tile of constant shape that the lanes of a task share, uninitialised."""
        extents, name = Shape(shape), dtype_name(dtype, "k.scratch")
        self._scratch_bytes += extents.size * ITEMSIZE[name]
        if self._scratch_bytes > MAX_SCRATCH_BYTES:
            raise ValueError(
                f"k.scratch: {self._scratch_bytes} bytes is above the limit of {MAX_SCRATCH_BYTES}"
            )
        memory = st.Memory(Expr("scratch", "int64"), name)
        self.emit(st.Scratch(memory, extents.size))
        strides = [Shape(extents[axis + 1 :]).size for axis in range(extents.rank)]
        return Tensor(self, memory, tuple(map(as_index, extents)), tuple(map(as_index, strides)))

    def reduce_lanes(self, combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
        """`value` folded across the lanes, in a fixed order, by a commutative `combine`."""
        self._require_all_lanes("k.reduce_lanes")
        left, right = (Expr(side, value.dtype, varying=True) for side in ("left", "right"))
        result = Expr("reduced", value.dtype)
        combined = convert(combine(left, right), value.dtype)
        self.emit(st.ReduceLanes(result, value, left, right, combined))
        return result

    def transpose_lanes(self, rows: Sequence[Expr]) -> list[Expr]:
        """Transposes a square of one value per lane: lane j of result i is lane i of row j."""
        self._require_all_lanes("k.transpose_lanes")
        if len(rows) != self.width:
            raise ValueError(f"k.transpose_lanes: needs {self.width} rows, not {len(rows)}")
        unified = list(unify(*rows))
        results = [Expr("column", row.dtype, varying=True) for row in unified]
        self.emit(st.TransposeLanes(results, unified))
        return results

    def barrier(self) -> None:
        """Needed between one lane's store and another's use of that element, in either order."""
        self._require_all_lanes("k.barrier")
        self.emit(st.Barrier())

    def refuse(self, condition: Scalar, message: str = "") -> None:
        """Stops the program after this phase if `condition` holds in any lane."""
        self.emit(st.Refuse(convert(condition, "bool"), message))

    def poll(self) -> None:
        """Lets Ctrl-C end the task here. Tasks that may run long need this now and then."""
        self._require_all_lanes("k.poll")
        self.emit(st.Poll())

    def _require_all_lanes(self, operation: str) -> None:
        if self.in_lane_loop:
            raise ValueError(f"{operation}: needs all lanes, so it cannot be inside k.lanes()")


def _bounds(first: Scalar, stop: Scalar | None) -> tuple[Expr, Expr]:
    start, end = (0, first) if stop is None else (first, stop)
    return _shared(as_index(start)), _shared(as_index(end))


def _shared(value: Expr) -> Expr:
    if value.varying:
        raise ValueError(
            "kernel: a loop bound or a condition must be the same in all lanes; "
            "choose between values with Ops.if_then_else"
        )
    return value
