"""`Step`: the graph of one step of a recurrence, and how it becomes the body of a `Loop`.

If a step keeps the rows of its tensors apart, a CPU gives each thread a block of them to take
through all steps, and the threads never wait for each other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensorkit.core.alignment import align_up
from tensorkit.core.spec import TensorSpec
from tensorkit.graph.axes import keeps_apart, rows_stay_apart
from tensorkit.graph.lowering import Lowering
from tensorkit.graph.node import Argument, Call, Constant, Node, Product, Result, View, dependents
from tensorkit.graph.schedules.elementwise import copy
from tensorkit.graph.schedules.product import packed
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.loop import Loop, Window, add_window
from tensorkit.kernels.operand import Operand
from tensorkit.kernels.target import scheduled_target

__all__ = ["Step", "leading_swapped"]

# A product's tile has this many rows, and more than four tiles would leave the nearest cache.
_FEWEST_ROWS, _MOST_ROWS = 8, 32
# How many blocks to aim at. A plan outlives a change in the number of threads.
_BLOCKS = 8
_ELEMENTS_PER_NANOSECOND = 16


def leading_swapped(x: Operand) -> Operand:
    return x.permute([1, 0, *range(2, x.ndim)]) if x.ndim > 1 else x


@dataclass(eq=False)
class Step:
    """From the `state`, the `entries` of sequences and `fixed` tensors come the `inner` nodes,
    and among them or those the `news` that replace the state."""

    state: Sequence[Node]
    entries: Sequence[Node]
    fixed: Sequence[Node]
    inner: dict[Node, None]
    news: Sequence[Node]

    @classmethod
    def of(
        cls, state: list[Node], entries: list[Node], news: Sequence[Node], outputs: Sequence[Node]
    ) -> Step:
        """Leaves out the entries that nothing reads."""
        inner = dependents(keys := {*state, *entries}, [*news, *outputs])
        used = dict.fromkeys([*(each for node in inner for each in node.inputs), *news])
        fixed = [x for x in used if not (x in keys or x in inner or isinstance(x, Constant))]
        return cls(state, [x for x in entries if x in used], fixed, inner, news)

    @property
    def stackable(self) -> list[Node]:
        """The nodes whose values at all steps need memory of their own."""
        news = set(self.news)
        return [x for x in self.inner if not (isinstance(x, View | Call) or x in news)]

    def schedule(self, count: int, is_reversed: bool) -> Callable[..., Iterator[Launch]]:
        """For the operands of the state, entries and fixed tensors, and then those of the last
        state, of its history and of the stackable nodes, which are `None` if not wanted."""

        def launches(*operands: Any) -> Iterator[Launch]:
            given = iter(operands)
            roles = self.state, self.entries, self.fixed, self.state, self.state, self.stackable
            initial, entries, fixed, finals, histories, stacks = (
                dict(zip(role, given, strict=False)) for role in roles
            )
            wanted = {node: leading_swapped(x) for node, x in stacks.items() if x}
            body = _Body(self, [*self.news, *wanted], fixed, is_reversed)
            states = {
                x: body.ordered(
                    leading_swapped(
                        histories[x] or Operand.temporary((x.shape[0], 2, *x.shape[1:]), x.dtype)
                    )
                )
                for x in self.state
            }
            yield from (copy(initial[x], states[x][0]) for x in self.state if states[x].size)
            if count:
                for x, history in states.items():
                    body.sources[x] = body.moving(history, alternates=not histories[x])
                    following = history[1:] if histories[x] else history[::-1]
                    body.targets.append(body.moving(following, alternates=not histories[x]))
                body.sources |= {x: body.moving(body.ordered(entries[x])) for x in entries}
                body.targets += [body.moving(body.ordered(each)) for each in wanted.values()]
                yield from body.launches(count)
            for x, history in states.items():
                if finals[x] and history.size:
                    yield copy(history[count if histories[x] else count % 2], finals[x])

        return launches


@dataclass(eq=False)
class _Body:
    """What computes `roots` into `targets`. Operands have the rows of all blocks."""

    step: Step
    roots: list[Node]
    fixed: dict[Node, Operand]
    is_reversed: bool
    sources: dict[Any, Operand] = field(default_factory=dict)
    targets: list[Operand] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._windows: list[Window] = []
        self._preparations: list[Launch] = []
        self._keys = {*self.step.state, *self.step.entries}
        self._inner = dependents(self._keys, self.roots)
        self._batch = self._rows = self._independent_rows()
        if scheduled_target().is_native:
            share = align_up(-(-self._batch // _BLOCKS), _FEWEST_ROWS)
            self._rows = min(self._batch, share, _MOST_ROWS)
        self._is_split = self._rows < self._batch

    def _independent_rows(self) -> int:
        """How many rows all moving tensors have, if each is computed apart from the others."""
        extents = {x.shape[:1] for x in (*self._keys, *self.roots)}
        is_apart = rows_stay_apart(self._keys, self.roots)
        return math.prod(extents.pop()) if is_apart and len(extents) == 1 else 1

    def ordered(self, stack: Operand) -> Operand:
        return stack[::-1] if self.is_reversed else stack

    def moving(self, stack: Operand, *, alternates: bool = False) -> Operand:
        """The body's window on the entries of `stack`, in turn."""
        block = self._rows * stack.strides[1] if self._is_split else 0
        return add_window(self._windows, Window(stack[0], stack.strides[0], block, alternates))

    def _source(self, node: Node, reader: Node | None, index: int) -> tuple[Any, bool]:
        """The key in `sources` of an input from outside the step, and whether it has the rows."""
        if node in self._keys:
            return node, self._is_split
        operand, has_rows = self.fixed[node], reader is None or keeps_apart(reader, index, 1)
        is_factor = isinstance(reader, Product) and index == 1 and len(reader.shape) == 2
        # A row or two go faster through the matrix as it lies.
        rows = max((self._batch, *(reader.shape[:1] if reader else ())))
        is_flat = rows <= 2 and operand.strides[-1:] == (1,)
        is_packed = is_factor and not is_flat and scheduled_target().is_native and operand.size > 0
        has_rows &= self._is_split
        key = node, has_rows, reader and is_packed and reader.dtype
        if key not in self.sources and reader and is_packed:
            launch, panels = packed(operand, reader.dtype)
            self._preparations.append(launch)
            self.sources[key] = add_window(self._windows, Window(panels))
        elif key not in self.sources:
            block = self._rows * operand.strides[0] if has_rows else 0
            self.sources[key] = add_window(self._windows, Window(operand, block=block))
        return key, has_rows

    def launches(self, count: int) -> list[Launch]:
        blocks = -(-self._batch // self._rows) if self._is_split else 1
        sizes = dict.fromkeys([self._rows, self._batch - (blocks - 1) * self._rows])
        bodies = [self._lowered(rows) for rows in sizes]
        work = sum(
            math.prod(x.shape) * (x.inputs[0].shape[-1] // 4 + 1 if isinstance(x, Product) else 1)
            for x in self._inner
        )
        nanoseconds = count * (work // _ELEMENTS_PER_NANOSECOND + 100)
        return [*self._preparations, Loop(bodies, self._windows, count, blocks, nanoseconds)]

    def _lowered(self, rows: int) -> list[Launch]:
        """The launches of a block, from a copy of the graph with so many `rows`."""
        made: dict[Any, Node] = {}
        arguments: list[Operand] = []

        def cut(shape: Sequence[int]) -> tuple[int, ...]:
            return (rows, *shape[1:]) if self._is_split else tuple(shape)

        def copy_of(node: Node, reader: Node | None = None, index: int = 0) -> Node:
            if node in self._inner or isinstance(node, Constant):
                return made.get(node, node)
            key, has_rows = self._source(node, reader, index)
            if key not in made:
                shape = cut(node.shape) if has_rows else node.shape
                made[key] = Argument((), shape, node.dtype, len(arguments))
                arguments.append(self.sources[key][:rows] if has_rows else self.sources[key])
            return made[key]

        for node in self._inner:
            inputs = tuple(copy_of(each, node, i) for i, each in enumerate(node.inputs))
            if isinstance(node, Call):
                specs = tuple(TensorSpec(cut(x.shape), x.dtype_name) for x in node.specs)
                made[node] = call = replace(node, inputs=inputs, specs=specs).with_results()
                made.update(zip(node.results, call.results, strict=True))
            elif isinstance(node, View) and self._is_split:
                made[node] = View(inputs, cut(node.shape), node.dtype, _of_some_rows(node))
            elif not isinstance(node, Result):
                made[node] = replace(node, inputs=inputs, shape=cut(node.shape))
        results = list(map(copy_of, self.roots))
        targets = [each[:rows] if self._is_split else each for each in self.targets]
        return Lowering(results, (), arguments, targets).launches


def _of_some_rows(view: View) -> Callable[[Operand], Operand | None]:
    def window(some: Operand) -> Operand | None:
        seen = view.window(some.with_layout(view.inputs[0].shape, some.strides))
        return seen and seen[: some.shape[0]]

    return window
