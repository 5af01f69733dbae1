"""`Recurrence`: the graph of one step, run as a loop. Its gradient is a loop the other way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorkit.core.dtypes import FLOATS
from tensorkit.core.spec import TensorSpec
from tensorkit.functional.table import FORMULAS
from tensorkit.graph import primitives
from tensorkit.graph.gradient import gradients, zeros_like
from tensorkit.graph.node import SUM, Call, Map, Node, Positions, Product, Reduce, View
from tensorkit.graph.stepping import Step, leading_swapped
from tensorkit.graph.trace import Value, windowed
from tensorkit.graph.vectorize import stacked_view

__all__ = ["Recurrence", "swap_leading"]

_ADD = FORMULAS["add"]


class Recurrence:
    """Runs `count` steps. The keys of `initial` stand for the state, which each step replaces by
    `news`, and those of `sequences` for the entries along the first axis of their values.

    `finals` are the last state. `stack` serves `outputs`, `news` and what they are computed from.
    """

    def __init__(
        self,
        count: int,
        initial: Mapping[Node, Value],
        sequences: Mapping[Node, Value],
        news: Sequence[Node],
        outputs: Sequence[Node],
        is_reversed: bool,
    ) -> None:
        self._count, self._is_reversed = count, is_reversed
        self._sequences = {key: value.node for key, value in sequences.items()}
        self._step = step = Step.of(list(initial), list(sequences), news, outputs)
        inputs = [*initial.values(), *(sequences[key] for key in step.entries)]
        inputs += map(Value, step.fixed)
        # A position is not in memory, where a loop could move over it.
        inputs = [primitives.copied(x) if isinstance(x.node.base, Positions) else x for x in inputs]
        specs = [TensorSpec(x.shape, x.dtype) for x in step.state]
        specs += [_stack_spec(x, count + 1) for x in step.state]
        specs += [_stack_spec(x, count) for x in step.stackable]
        schedule = step.schedule(count, is_reversed)
        results = primitives.call("scan", inputs, specs, schedule, self._backward, is_lazy=True)
        self.finals, histories, stacks = self._by_role(results)
        self._stacks = {key: x.node for key, x in zip(step.stackable, stacks, strict=True)}
        for keys, is_after in ((step.state, False), (step.news, True)):
            for key, history in zip(keys, histories, strict=True):
                if is_after == (key in step.inner):
                    self._stacks[key] = self._around(history, is_after).node

    def _by_role(self, results: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """The last state, the state before and after all steps, and the stacks of the rest."""
        size = len(self._step.state)
        stacks = [None if x is None else swap_leading(x) for x in results[size:]]
        return results[:size], stacks[:size], stacks[size:]

    def _around(self, history: Value, is_after: bool) -> Value:
        part: Value = history[1:] if is_after != self._is_reversed else history[:-1]
        return part

    def stack(self, node: Node) -> Value:
        """The value of `node` at each step."""
        if found := self._sequences.get(node) or self._stacks.get(node):
            return Value(found)
        if node in self._step.inner and isinstance(node, View):
            return Value(stacked_view(node, self.stack(node.inputs[0]).node))
        return primitives.broadcast(Value(node), (self._count, *node.shape))

    def total(self, node: Node) -> Value:
        """The sum of `node` over the steps. That of products is one long product."""
        if node in self._step.inner:
            if isinstance(node, Product) and len(node.shape) == 2:
                a, b = map(self.stack, node.inputs)
                a, b = (swap_leading(x).as_flat_matrix() for x in (primitives.swapped(a), b))
                return primitives.multiply(primitives.swapped(a), b, node.dtype)
            if isinstance(node, Reduce) and node.reducer.adds:
                axes = 1, *(axis + (axis > 0) for axis in node.axes)
                stack = swap_leading(self.stack(node.inputs[0]))
                summed = primitives.fold(SUM, stack, axes, node.dtype, keepdims=False)
                return summed.reshape(node.shape)  # type: ignore[no-any-return]
            if isinstance(node, Map) and node.formula is _ADD:
                return primitives.apply(_ADD, *map(self.total, node.inputs))
        return primitives.fold(SUM, self.stack(node), [0], node.dtype, keepdims=False)

    def _backward(self, grads: Sequence[Value | None], *values: Any) -> list[Value | None]:
        step, anchor = self._step, values[0]
        finals, histories, stacks = self._by_role(grads)
        floats = [i for i, each in enumerate(step.state) if each.dtype in FLOATS]
        initial = {
            _stand_in(step.state[i]): zeros_like(step.state[i], anchor)
            if finals[i] is None
            else finals[i]
            for i in floats
        }
        seeds = list(zip((step.news[i] for i in floats), initial, strict=True))
        sequences = {}
        afters = [None if each is None else self._around(each, True) for each in histories]
        for node, grad in zip([*step.news, *step.stackable], [*afters, *stacks], strict=True):
            if grad is not None:
                seeds.append((node, seed := _stand_in(node)))
                sequences[seed] = grad
        wanted = [x for x in (*step.state, *step.entries, *step.fixed) if x.dtype in FLOATS]
        results, given = ([Value(pair[side]) for pair in seeds] for side in (0, 1))
        found = gradients("scan", results, given, list(map(Value, wanted)))
        slopes = {key: slope.node for key, slope in zip(wanted, found, strict=True)}

        known = (*step.state, *step.entries, *(x for x in step.inner if not isinstance(x, Call)))
        sequences |= {node: self.stack(node) for node in known}
        news = [slopes[step.state[i]] for i in floats]
        back = Recurrence(
            self._count, initial, sequences, news, list(slopes.values()), not self._is_reversed
        )
        shares: list[Value | None] = [None] * len(step.state)
        for i, final in zip(floats, back.finals, strict=True):
            history = histories[i]
            shares[i] = final if history is None else final + history[-self._is_reversed]
        shares += [back.stack(slopes[x]) if x in slopes else None for x in step.entries]
        return shares + [back.total(slopes[x]) if x in slopes else None for x in step.fixed]


def swap_leading(x: Value) -> Value:
    """`x` with its first two axes swapped."""
    return windowed(x, leading_swapped)


def _stack_spec(node: Node, count: int) -> TensorSpec:
    """The steps of a row lie together, and so apart from the rows that other threads write."""
    return TensorSpec((*node.shape[:1], count, *node.shape[1:]), node.dtype)


def _stand_in(node: Node) -> Node:
    return primitives.placeholder(node.shape, node.dtype).node
